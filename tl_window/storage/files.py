"""The file format: Parquet with JSON metadata, written atomically."""

import base64
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FORMAT = 1
KEY = "tl_window"
PathLike = str | os.PathLike[str]


class DamagedFile(ValueError):
    """A file that is cut short, corrupt, or not ours."""


def write_atomically(path: PathLike, data: bytes) -> None:
    """Leave at `path` either what was there or all of `data`, whatever happens on the way."""
    path = Path(path).expanduser()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror}. What was saved before is intact. "
            "Free some space or choose another place, then run the same call again.",
        ) from error
    finally:
        if draft.exists():
            draft.unlink()


def encode(table: pd.DataFrame, header: Mapping[str, Any], others: Mapping[str, pd.DataFrame]) -> bytes:
    """`table` as a Parquet file whose metadata holds `header` and the `others`."""
    mixed = [
        name
        for name in table
        if table[name].dtype == object and pd.api.types.infer_dtype(table[name], skipna=False) != "string"
    ]
    arrow = pa.Table.from_pandas(
        table.assign(**{name: table[name].map(json.dumps) for name in mixed}), preserve_index=False
    )
    tables = {name: base64.b64encode(encode(other, {}, {})).decode() for name, other in others.items()}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, arrow.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(arrow)
        writer.add_key_value_metadata(
            {KEY: json.dumps({"format": FORMAT, **header, "json_columns": mixed, "tables": tables})}
        )
    return sink.getvalue().to_pybytes()


def decode(data: bytes, name: str) -> tuple[pd.DataFrame, dict[str, Any], dict[str, pd.DataFrame]]:
    """The inverse of `encode`. `name` is what errors call the file."""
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
        raise ValueError(
            f"{name} has format {header['format']}; this tl_window reads up to {FORMAT}. Upgrade tl_window."
        )
    for column in header["json_columns"]:
        table[column] = pd.Series([json.loads(cell) for cell in table[column]], dtype=object)
    return (table, header, {key: decode(base64.b64decode(text), name)[0] for key, text in header["tables"].items()})


def as_csv(table: pd.DataFrame) -> bytes:
    """CSV for spreadsheets: marked as UTF-8, with an apostrophe before text that they would run or convert."""

    def inert(cell: Any) -> Any:
        if isinstance(cell, list):
            return json.dumps(cell, ensure_ascii=False)
        return f"'{cell}" if isinstance(cell, str) and _looks_active(cell) else cell

    text = {name: table[name].map(inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**text).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def _looks_active(text: str) -> bool:
    """A formula, or digits that would turn into a number or a date."""
    bare = text.strip()
    numeric = any(map(str.isdigit, bare)) and set(bare) <= set("0123456789.,:/-%eE ")
    return numeric or text[:1] in ("\t", "\r") or bare[:1] in ("=", "+", "-", "@")
