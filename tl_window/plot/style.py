"""The one look that every figure has."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from math import ceil
from typing import IO, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_window.core.stats import Floats
from tl_window.storage.files import PathLike

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, SKY, PINK = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"
GREY, INK = "#999999", "#333333"
COLOURS = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INK)
MARKERS = "osD^v"
COSINE = "dose, as alignment cos θ"
SHARE = "share of prompts"
MOST_PANELS = 60
PRINT_DPI, SCREEN_DPI = 300, 110
DOTS: dict[str, Any] = {"linestyle": "", "markersize": 3.5}


class NotebookFigure(Figure):
    """Shows itself once in a notebook, without joining pyplot's list of open figures, and saves at print resolution."""

    def savefig(self, fname: PathLike | IO[bytes], *, dpi: float = PRINT_DPI, **options: Any) -> None:
        super().savefig(fname, dpi=dpi, **options)

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png", dpi=SCREEN_DPI)
        return image.getvalue()


def panels(
    n: int, ax: Axes | None = None, columns: int = 4, size: tuple[float, float] = (4.2, 3.1)
) -> tuple[Figure, list[Axes]]:
    """A figure with `n` styled panels, or the caller's `ax` as the only one."""
    if not 0 < n <= MOST_PANELS:
        raise ValueError(
            f"This figure would have {n} panels; it can have 1 to {MOST_PANELS}. Choose some with targets=."
        )
    if ax is not None and n > 1:
        raise ValueError(
            f"This figure has {n} panels, so it cannot be drawn on one ax. Choose one target, or leave ax out."
        )
    if ax is not None:
        figure, axes = figure_of(ax), [ax]
    else:
        columns, rows = min(columns, n), ceil(n / columns)
        panel_width, panel_height = size
        width = panel_width * columns if n > 1 else panel_width + 1  # a lone panel needs room for its legend
        figure = NotebookFigure((width, panel_height * rows + 0.5), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(n)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=9)
    return figure, axes


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert isinstance(figure, Figure)
    return figure


def literal(text: object) -> str:
    """A user's text, safe from being typeset as mathematics."""
    return str(text).replace("$", r"\$")


def name(ax: Axes, title: object = "", x: str = "", y: str = "") -> None:
    ax.set_title(literal(title), loc="left", fontsize=10.5)
    ax.set_xlabel(x, fontsize=10)
    ax.set_ylabel(y, fontsize=10)


def caption(axes: Sequence[Axes], text: str, own_figure: bool = True) -> None:
    """Say what was measured: over the figure if it is ours, or else over the title of the caller's panel."""
    if own_figure:
        figure_of(axes[0]).suptitle(literal(text), x=0.01, ha="left", fontsize=10.5, fontweight="bold", wrap=True)
    else:
        title = axes[0].get_title(loc="left")
        axes[0].set_title(f"{literal(text)}\n{title}".strip(), loc="left", fontsize=9)


def legend(axes: Iterable[Axes], own_figure: bool = True) -> None:
    """One legend for these panels: under the figure if it is ours, or else inside the caller's panel."""
    axes = list(axes)
    entries = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    figure = figure_of(axes[0])
    if entries and own_figure:
        columns = max(2, int(figure.get_figwidth() / 1.8))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)
    elif entries:
        axes[0].legend(entries.values(), entries, fontsize=8, framealpha=0.8, edgecolor="none")


def series(i: int) -> dict[str, Any]:
    """The colour and marker of the i-th of many series."""
    return {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}


def curve(ax: Axes, x: pd.Series, table: pd.DataFrame, line: pd.Series | None = None, **style: Any) -> None:
    """A table's `rate` as points with their intervals, on a `line` that by default joins them.

    A point that ran on fewer prompts is hollow, and has no interval.
    """
    whole = table.n == table.n.max()
    ax.plot(x, table.rate if line is None else line, markevery=whole.tolist(), markersize=3.5, linewidth=1.6, **style)
    ax.vlines(x[whole], table.rate_low[whole], table.rate_high[whole], color=style["color"], alpha=0.3, linewidth=1.2)
    if not whole.all():
        ax.plot(x[~whole], table.rate[~whole], marker=style["marker"], color=style["color"], mfc="white", **DOTS)


def explain_curves(ax: Axes, confidence: float, has_partial: bool) -> None:
    """Give the legend the marks that `curve` draws."""
    ax.plot([], [], linestyle="", marker="|", markersize=10, color=GREY, label=f"{confidence:.0%} interval")
    if has_partial:
        ax.plot([], [], marker="o", color=GREY, mfc="white", label="run on fewer prompts", **DOTS)


def whiskers(table: pd.DataFrame, column: str) -> Floats:
    """A column's interval, as `errorbar` wants it."""
    return np.abs([table[f"{column}_{end}"].astype(float) - table[column].astype(float) for end in ("low", "high")])


def sign_name(sign: float) -> str:
    return "+v" if sign > 0 else "−v"


def branch_name(target: str, sign: float) -> str:
    return f"{target} on {sign_name(sign)}"
