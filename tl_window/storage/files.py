"""The file format: Parquet with JSON metadata, written atomically."""

import base64
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tl_window.core.settings import Json

FORMAT = 2
KEY = "tl_window"
PathLike = str | os.PathLike[str]


class DamagedFile(ValueError):
    """A file that is cut short, corrupt, or not ours."""


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A name beside `path`, for a file or folder that takes its place if all goes well, and is removed otherwise."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or choose another place, then run the same call again.",
        ) from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


def write_atomically(path: PathLike, data: bytes) -> None:
    """Leave at `path` either what was there or all of `data`, whatever happens on the way."""
    with _draft_of(Path(path).expanduser()) as draft, draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole. Nothing is ever written over."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} exists and is not an empty folder. Choose a new name, or remove it.")
    with _draft_of(path.resolve()) as draft:
        draft.mkdir()
        yield draft
        for written in filter(Path.is_file, draft.rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if path.exists():
            path.resolve().rmdir()


class Contents(NamedTuple):
    """A file's main table, its JSON header, and its supporting tables."""

    table: pd.DataFrame
    header: Json
    tables: dict[str, pd.DataFrame]


def encode(table: pd.DataFrame, header: Json | None = None, tables: Mapping[str, pd.DataFrame] | None = None) -> bytes:
    """`table` as a Parquet file whose metadata holds the `header` and the other `tables`."""
    json_columns = [name for name in table if _needs_json(table[name])]
    as_text = table.assign(**{name: table[name].map(json.dumps) for name in json_columns})
    arrow = pa.Table.from_pandas(as_text, preserve_index=False)
    others = {name: base64.b64encode(encode(other)).decode() for name, other in (tables or {}).items()}
    metadata = {"format": FORMAT, **(header or {}), "json_columns": json_columns, "tables": others}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, arrow.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(arrow)
        writer.add_key_value_metadata({KEY: json.dumps(metadata)})
    return sink.getvalue().to_pybytes()


def _needs_json(column: pd.Series) -> bool:
    return column.dtype == object and pd.api.types.infer_dtype(column, skipna=False) != "string"


def read_file(path: Path) -> Contents:
    """What `encode` wrote to a file."""
    return _decode(path.read_bytes(), str(path))


def newer_format(version: int, name: str) -> ValueError:
    return ValueError(f"{name} has format {version}; this tl_window reads up to {FORMAT}. Upgrade tl_window.")


def _decode(data: bytes, name: str) -> Contents:
    try:
        file = pq.ParquetFile(
            pa.BufferReader(data), page_checksum_verification=True, thrift_string_size_limit=2**31 - 1
        )
        header = json.loads((file.metadata.metadata or {})[KEY.encode()])
        table = file.read().to_pandas()
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DamagedFile(
            f"{name} is cut short, damaged, or was not written by result.save. Copy or save it again."
        ) from error
    if header["format"] > FORMAT:
        raise newer_format(header["format"], name)
    for column in header["json_columns"]:
        table[column] = pd.Series([json.loads(cell) for cell in table[column]], dtype=object)
    tables = {key: _decode(base64.b64decode(text), name).table for key, text in header["tables"].items()}
    return Contents(table, header, tables)
