"""What every measurement returns."""

import html
import json
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from tl_window.storage.files import PathLike, as_csv, encode, write_atomically

SHOWN_ROWS = 20
KINDS: dict[str, type] = {}  # by the name that a saved file gives


def plain(data: Any) -> Any:
    """`data` as JSON would give it back."""

    def convert(value: object) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"A {type(value).__name__} cannot be saved with a result.")

    return json.loads(json.dumps(data, default=convert))


class Result:
    """A table, the settings that made it (`meta`), and any supporting `tables`. It holds no model."""

    shown: ClassVar[tuple[str, ...]] = ()  # the columns of the short display; all of them if empty

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    def __init__(self, table: pd.DataFrame, meta: dict[str, Any], /, **tables: pd.DataFrame) -> None:
        self._table = table.reset_index(drop=True).infer_objects()
        self.meta: dict[str, Any] = plain(meta)
        self.tables = {name: other.reset_index(drop=True).infer_objects() for name, other in tables.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, like a saved file, leaves out any model or function that a result refers to."""
        return {name: value for name, value in vars(self).items() if name not in ("subject", "detect")}

    def to_frame(self) -> pd.DataFrame:
        """The whole table, as a copy."""
        return self._table.copy()

    def save(self, path: PathLike) -> None:
        """Write everything to one Parquet file, atomically. `tw.read` gives it back."""
        write_atomically(path, encode(self._table, {"kind": type(self).__name__, "meta": self.meta}, self.tables))

    def to_csv(self, path: PathLike) -> None:
        """Write the table for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""
        write_atomically(path, as_csv(self._table))

    def __len__(self) -> int:
        return len(self._table)

    def summary(self) -> str:
        """The result in a line."""
        return f"{len(self):,} rows"

    def _heading(self) -> str:
        about = [self.meta[key]["name"] for key in ("behavior", "model") if key in self.meta]
        return f"{type(self).__name__} ({', '.join(map(str, about))}): {self.summary()}"

    def _brief(self, width: int) -> tuple[pd.DataFrame, str]:
        columns = [name for name in self.shown or self._table if name in self._table]
        hidden = len(self) - SHOWN_ROWS
        more = f"… {hidden:,} more rows in .to_frame()" if hidden > 0 else ""
        return readable(self._table[columns].head(SHOWN_ROWS), width), more

    def __repr__(self) -> str:
        table, more = self._brief(44)
        return "\n".join(filter(None, [self._heading(), table.to_string(index=False) if len(table) else "", more]))

    def _repr_html_(self) -> str:
        table, more = self._brief(90)
        with pd.option_context("display.max_colwidth", None):
            body = table.to_html(index=False, border=0)
        # The classes keep MathJax from typesetting a reply's dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self._heading())}</b></p>'
            f"{body}<p>{more}</p></div>"
        )


def readable(table: pd.DataFrame, width: int) -> pd.DataFrame:
    """A table as short strings. Control characters are spelled out, so a reply cannot drive a terminal."""

    def show(cell: Any) -> str:
        if not isinstance(cell, list) and pd.isna(cell):
            return "–"
        if isinstance(cell, float):
            return f"{cell:.2f}" if cell == 0 or 0.0095 < abs(cell) < 1e5 else f"{cell:.1e}"
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(cell)[: width + 1])
        return text if len(text) <= width else text[: width - 1] + "…"

    shown = table.astype(object).map(show)
    if "sign" in shown:
        shown["sign"] = shown["sign"].replace({"1": "+v", "-1": "-v"})
    return shown
