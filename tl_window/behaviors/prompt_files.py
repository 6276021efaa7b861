"""Prompts from .txt, .jsonl and .csv files."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from tl_window.core.checks import MAX_FILE_BYTES, MAX_PROMPTS
from tl_window.core.prompts import Prompt, as_prompt
from tl_window.storage.files import PathLike


def read_text(path: Path) -> str:
    """A UTF-8 file's text, with or without a byte-order mark, and with `\\n` for every line end."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Use a sample of its prompts.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f'{path}, line {line}: the text is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: there is a NUL character, as in UTF-16. Save the file as UTF-8.")
    return text


def read_prompts(path: PathLike, column: str = "prompt") -> list[Prompt]:
    """The prompts in a file, without blank rows or the space around each prompt.

    `.txt` has one a line. `.jsonl` has on each line a string, a list of chat messages, or an object with
    `column` or `messages`. `.csv` and `.tsv` have a header that names `column`, in any case.
    """
    path = Path(path).expanduser()
    readers = {".txt": _lines, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}
    if path.suffix.lower() not in readers:
        raise ValueError(f"Cannot read prompts from {path}. Save them as {', '.join(readers)}.")
    text = read_text(path)
    prompts: list[Prompt] = []
    try:
        for line, found in readers[path.suffix.lower()](text, column.lower()):
            prompt = found.strip() if isinstance(found, str) else as_prompt(found, f"line {line}")
            if prompt:
                prompts.append(prompt)
            if len(prompts) > MAX_PROMPTS:
                raise ValueError(
                    f"line {line}: this passes the limit of {MAX_PROMPTS:,} prompts. Use a sample of them."
                )
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts. Add at least one.")
    return prompts


def _lines(text: str, column: str) -> Iterator[tuple[int, str]]:
    return enumerate(io.StringIO(text), 1)


def _json_lines(text: str, column: str) -> Iterator[tuple[int, object]]:
    for number, line in _lines(text, column):
        try:
            value = json.loads(line) if line.strip() else ""
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number}: this is not JSON ({error.msg}). Put one whole JSON value on each line."
            ) from None
        if isinstance(value, dict):
            fields = {key.strip().lower(): field for key, field in value.items()}
            if column not in fields and "messages" not in fields:
                raise ValueError(
                    f'line {number}: there is no "{column}" or "messages" among {list(value)}. Rename one.'
                )
            value = fields.get("messages", fields.get(column))
        yield number, value


def _table(text: str, column: str) -> Iterator[tuple[int, str]]:
    # The delimiter is the one under which the header has the column.
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            header = [name.strip().lower() for name in next((row for row in rows if "".join(row).strip()), [column])]
        except csv.Error:
            continue
        if column in header:
            break
    else:
        number, first = next((n, line.strip()) for n, line in _lines(text, column) if line.strip())
        raise ValueError(
            f'line {number}: the header {first[:60]!r} has no column "{column}". Make the first row a header with one.'
        )
    if header.count(column) > 1:
        raise ValueError(f'line {rows.line_num}: two columns are named "{column}". Rename one.')

    index, line = header.index(column), rows.line_num + 1
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise ValueError(
                    f"line {line}: there are {len(row)} cells under a header of {len(header)}. "
                    f'Put double quotes around a prompt that holds "{delimiter}".'
                )
            if "".join(row).strip() and not "".join(row[index : index + 1]).strip():
                raise ValueError(f'line {line}: the "{column}" cell is empty. Fill it or remove the row.')
            yield line, "".join(row[index : index + 1])
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: {error}. Close each quote and double any inside a cell, or use .jsonl."
        ) from None
