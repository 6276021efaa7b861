"""Tables as CSV that a spreadsheet shows and does not run."""

import json

import pandas as pd


def as_csv(table: pd.DataFrame) -> bytes:
    """CSV marked as UTF-8, with an apostrophe before text that a spreadsheet would run or convert."""
    text = {name: table[name].map(_inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**text).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def _inert(cell: object) -> object:
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    return f"'{cell}" if isinstance(cell, str) and _looks_active(cell) else cell


def _looks_active(text: str) -> bool:
    """A formula, or digits that would turn into a number or a date."""
    bare = text.strip()
    numeric = any(map(str.isdigit, bare)) and set(bare) <= set("0123456789.,:/-%eE ")
    return numeric or text[:1] in ("\t", "\r") or bare[:1] in ("=", "+", "-", "@")
