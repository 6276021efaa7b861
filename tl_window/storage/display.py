"""Tables as a terminal or a notebook shows them. A reply stays text in either."""

import html
from itertools import chain

import pandas as pd

TERMINAL_WIDTH, NOTEBOOK_WIDTH = 40, 70  # characters of a cell, beyond which it is cut
WHOLE_STYLE = "white-space: pre-wrap; overflow-wrap: anywhere; text-align: left"


def readable(table: pd.DataFrame, width: int) -> pd.DataFrame:
    """A table as short strings. Control characters are spelled out, so a reply cannot drive a terminal."""
    shown = table.astype(object).map(lambda cell: _short(cell, width))
    if "sign" in shown:
        shown["sign"] = shown["sign"].replace({"1": "+v", "-1": "-v"})
    return shown


def as_text(table: pd.DataFrame) -> str:
    return readable(table, TERMINAL_WIDTH).to_string(index=False)


def as_html(table: pd.DataFrame) -> str:
    """A table in which a text that was cut opens to its whole at a click."""
    cells = readable(table, NOTEBOOK_WIDTH).map(html.escape)
    for name in table:
        cells[name] = list(map(_openable, cells[name], table[name]))
    with pd.option_context("display.max_colwidth", None):
        return cells.rename(columns=lambda name: html.escape(str(name))).to_html(index=False, border=0, escape=False)


def untypeset(body: str) -> str:
    """HTML in which MathJax leaves a reply's dollar signs alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


class WholeTable(pd.DataFrame):
    """A data frame that shows its texts uncut, as does any part of it."""

    @property
    def _constructor(self) -> type["WholeTable"]:
        return WholeTable

    def __repr__(self) -> str:
        uncut = {"display.max_colwidth": None, "display.max_columns": None, "display.expand_frame_repr": False}
        with pd.option_context(*chain(*uncut.items())):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.max_colwidth", None, "display.html.use_mathjax", False):
            return super()._repr_html_()


def _short(cell: object, width: int) -> str:
    if not isinstance(cell, list) and pd.isna(cell):
        return "–"
    if isinstance(cell, float):
        return f"{cell:.2f}" if cell == 0 or 0.0095 < abs(cell) < 1e5 else f"{cell:.1e}"
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(cell)[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def _openable(short: str, cell: object) -> str:
    if not short.endswith("…"):
        return short
    whole = html.escape(str(cell)).replace("\n", "<br>")
    return f'<details><summary>{short}</summary><div style="{WHOLE_STYLE}">{whole}</div></details>'
