"""Prompts from a column of a table: delimited text, or a workbook's sheet. Titles may stand above the header."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from tl_window.core.records import PROMPT_FIELDS, field_name, prompt_in
from tl_window.core.wording import setting

Found = Iterator[tuple[str, object]]  # places in a file, such as "line 3", each with what it holds as a prompt
MOST_TITLE_ROWS = 20


class _Row(NamedTuple):
    where: str
    number: int
    cells: Sequence[object]


class _Header(NamedTuple):
    """A table's column `names`, of which `column` has the prompts, and how many `titles` come before it."""

    where: str
    names: list[str]
    column: str
    titles: int


def in_delimited_text(text: str, column: str | None, is_tsv: bool) -> Found:
    """The delimiter is the one that Excel's `sep=` line states, or else the one under which a header is found."""
    delimiters = "\t,;" if is_tsv else ",;\t"
    if text.lower().startswith("sep="):
        delimiters = text[len("sep=")]
    headers = {}
    for delimiter in delimiters:
        with suppress(ValueError):  # quotes that are wrong under this delimiter
            if header := _find_header(_delimited_rows(text, delimiter), column):
                headers[delimiter] = header
    if not headers:
        raise _no_header(next(_delimited_rows(text, delimiters[0]), None), column)
    delimiter = min(headers, key=lambda delimiter: headers[delimiter].titles)
    header = headers[delimiter]

    for row in islice(_delimited_rows(text, delimiter), header.titles + 1, None):
        # A blank cell too many may be a comma that ended the prompt.
        extra = row.cells[len(header.names) :]
        if any(map(_is_filled, extra)) or (extra and header.names[-1] == header.column):
            raise ValueError(
                f"{row.where}: there are {len(row.cells)} cells under a header of {len(header.names)}. "
                f"Put double quotes around a prompt that holds {delimiter!r}."
            )
        if delimiter == "\t" and _may_swallow_rows(row, len(header.names)):
            raise ValueError(
                f"{row.where}: a cell opens with a double quote that only a later line closes, so those lines may be "
                "one prompt or several. Save the prompts as .txt, .csv or .jsonl."
            )
        yield from _prompt_of(row, header)


def _delimited_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(_is_filled, cells)):
                yield _Row(f"line {line}", line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: {error}. Put a cell that opens with a double quote in quotes of its own, and double those "
            "inside it; or use .txt or .jsonl."
        ) from None


def _may_swallow_rows(row: _Row, width: int) -> bool:
    """Some writers of tab-separated text quote their cells, and others leave a prompt's quotes as they are."""
    return any("\n" in cell and (width == 1 or "\t" in cell) for cell in map(str, row.cells))


def in_workbook(data: bytes, column: str | None, sheet: str | None) -> Found:
    """From the named sheet, or else from the only one that has the column."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        wanted = [name for name in workbook.sheet_names if sheet in (None, name)]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in wanted]
    except CalamineError as error:
        raise ValueError(f"which is not a workbook that can be read ({error}). Save it again as .xlsx.") from None
    if not sheets:
        raise ValueError(f'which has no sheet "{sheet}". Choose from {workbook.sheet_names}.')
    tables = [(own, header) for own in sheets if (header := _find_header(_sheet_rows(own), column))]
    if not tables:
        raise _no_header(next(_sheet_rows(sheets[0]), None), column)
    if len(tables) > 1:
        names = [own.name for own, _ in tables]
        raise ValueError(f"whose sheets {names} all have prompts. Choose one with {setting('sheet', names[0])}.")
    ((chosen, header),) = tables
    for row in islice(_sheet_rows(chosen), header.titles + 1, None):
        yield from _prompt_of(row, header)


def _sheet_rows(sheet: CalamineSheet) -> Iterator[_Row]:
    """The rows that are not blank."""
    for number, cells in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if any(map(_is_filled, cells)):
            yield _Row(f'sheet "{sheet.name}", row {number}', number, cells)


def _find_header(rows: Iterable[_Row], column: str | None) -> _Header | None:
    wanted = ["prompt", *PROMPT_FIELDS] if column is None else [field_name(column)]
    above = None
    for titles, row in enumerate(islice(rows, MOST_TITLE_ROWS + 1)):
        names = [field_name(cell) for cell in row.cells]
        if titles and len(names) == 1:  # a lone word under others, such as "conversation", is more likely a prompt
            names = [name for name in names if name == wanted[0]]
        if found := next((name for name in wanted if name in names), None):
            # Under a row of its own shape this may be a record, in which "instruction" is some other column's value.
            is_unsure = column is None and above is not None and _are_alike(above, row)
            return None if is_unsure else _Header(row.where, names, found, titles)
        above = row
    return None


def _are_alike(above: _Row, row: _Row) -> bool:
    filled = [sum(map(_is_filled, own.cells)) for own in (above, row)]
    return above.number + 1 == row.number and min(filled) > 1 and len(above.cells) == len(row.cells)


def _no_header(first: _Row | None, column: str | None) -> ValueError:
    if first is None:
        return ValueError("which holds no prompts. Add at least one.")
    return ValueError(
        f'{first.where}: the header {list(first.cells)!r:.80} has no column "{column or "prompt"}". Name the column '
        f"with {setting('column', 'NAME')}, or add a header row that has it."
    )


def _prompt_of(row: _Row, header: _Header) -> Found:
    """A row's prompt, without the space around it. A header that is repeated, as in joined files, has none."""
    if header.names.count(header.column) > 1:
        raise ValueError(f'{header.where}: two columns are named "{header.column}". Rename one.')
    if [field_name(cell).lstrip("\ufeff") for cell in row.cells] == header.names:
        return
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in row.cells]
    record = dict(zip(header.names, cells, strict=False))
    cell = record.get(header.column, "")
    if cell == "":
        raise ValueError(f'{row.where}: the "{header.column}" cell is empty. Fill it or remove the row.')
    if not isinstance(cell, str):
        raise ValueError(
            f"{row.where}: the spreadsheet has made the prompt a number or a date, {cell}. Format the column as "
            "text, and type it again."
        )
    yield row.where, prompt_in(record, row.where, header.column)


def _is_filled(cell: object) -> bool:
    return str(cell).strip() != ""
