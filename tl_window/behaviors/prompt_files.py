"""Prompts from the files in which people keep them."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tl_window.behaviors.prompt_tables import Found, in_delimited_text, in_workbook
from tl_window.core.checks import MAX_FILE_BYTES, MAX_PROMPTS
from tl_window.core.prompts import FILE_SUFFIXES, Prompt, as_prompt
from tl_window.core.records import PROMPT_FIELDS, as_messages, as_records, field_name, prompt_in
from tl_window.core.wording import setting
from tl_window.storage.files import PathLike

WORKBOOKS = (".xlsx", ".xls", ".ods")


def read_prompts(path: PathLike, column: str | None = None, *, sheet: str | None = None) -> list[Prompt]:
    """The prompts in a text file, a table, a workbook, or a JSON or Parquet data set, without the blank ones.

    `column` names the column or key that holds them; by default it is `prompt`, `messages`, ShareGPT's
    `conversations`, or Alpaca's `instruction` with its `input`. `sheet` picks one of a workbook's.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise ValueError(f"Cannot read prompts from {path}. Save them as {', '.join(FILE_SUFFIXES)}.")
    data = read_bytes(path)
    prompts: list[Prompt] = []
    try:
        for where, found in _found_in(data, path.suffix.lower(), column, sheet):
            if not isinstance(found, str) or found.strip():
                prompts.append(as_prompt(found, where))
            if len(prompts) > MAX_PROMPTS:
                raise ValueError(f"{where}: this passes the limit of {MAX_PROMPTS:,} prompts. Use a sample of them.")
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts. Add at least one.")
    return prompts


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Use a sample of its prompts.")
    return path.read_bytes()


def as_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, as text with `\\n` for every line end."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f'line {line}: the text is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line}: there is a NUL character, so this is not plain text. Save it as UTF-8.")
    return text


def _found_in(data: bytes, suffix: str, column: str | None, sheet: str | None) -> Found:
    if suffix in WORKBOOKS:
        return in_workbook(data, column, sheet)
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and column):  # Excel's "Unicode Text" is a table
        return in_delimited_text(as_text(data), column, is_tsv=suffix != ".csv")
    if suffix == ".txt":
        return _numbered("line", map(str.strip, io.StringIO(as_text(data))))
    if suffix == ".parquet":
        items = _numbered("row", _parquet_rows(data))
    elif suffix == ".jsonl":
        items = _json_lines(as_text(data))
    else:
        array, column = _json_array(as_text(data), column)
        items = _numbered("item", array)
    return ((where, prompt_in(item, where, column) if isinstance(item, Mapping) else item) for where, item in items)


def _numbered(unit: str, items: Iterable[object]) -> Found:
    return ((f"{unit} {number}", item) for number, item in enumerate(items, 1))


def _json_lines(text: str) -> Found:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            yield f"line {number}", json.loads(line) if line.strip() else ""
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number}: this is not JSON ({error.msg}). Put one whole JSON value on each line, or name the "
                "file .json if it is one array."
            ) from None


def _json_array(text: str, column: str | None) -> tuple[list[object], str | None]:
    """The array, and the column for its records. An object may wrap it, under `column` or as its only array."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}: this is not JSON ({error.msg}). Mend it there, or name the file .jsonl if it has a "
            "value on each line."
        ) from None
    if not isinstance(whole, dict):
        return (whole if _is_array_of_prompts(whole) else [whole]), column
    fields = {field_name(key): value for key, value in whole.items()}
    named = fields.get(field_name(column)) if column else None
    if isinstance(named, list) and _holds_records(named):
        return named, None
    if records := as_records(whole, column):
        return records, column
    if not fields.keys().isdisjoint(PROMPT_FIELDS if column is None else [field_name(column)]):
        return (named if isinstance(named, list) and _is_array_of_prompts(named) else [whole]), column
    arrays = [value for value in fields.values() if _is_array_of_prompts(value)]
    if len(arrays) == 1 and (len(fields) == 1 or "prompts" in fields or _holds_records(arrays[0])):
        return arrays[0], column
    raise ValueError(
        f"which is one object, with the keys {list(whole)[:12]}. Name the key of its prompts with "
        f'{setting("column", "NAME")}, or save an array of records, as pandas does with orient="records".'
    )


def _is_array_of_prompts(value: object) -> bool:
    return isinstance(value, list) and not as_messages(value)


def _holds_records(array: list[object]) -> bool:
    return _is_array_of_prompts(array) and all(isinstance(item, dict) for item in array)


def _parquet_rows(data: bytes) -> Iterator[dict[str, object]]:
    try:
        for batch in pq.ParquetFile(pa.BufferReader(data)).iter_batches(1024):
            yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"which is not whole Parquet ({error}). Download or save it again.") from None
