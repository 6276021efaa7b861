"""Where a behaviour's controllers lie."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tl_window.core.arguments import checked
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.plot.dose_response import what_was_measured
from tl_window.plot.style import COSINE, GREEN, INK, RED, caption, legend, literal, name, panels, sign_name

NAMED = 5  # the best few are labelled
LAYER_WIDTH = 0.8  # over which the controllers of one layer are spread


@checked
def controllers(result: Windows, *, ax: Axes | None = None) -> Figure:
    """A map of the open windows by layer and trigger. A bar reaches to the end of control, and colour is the peak."""
    table = result.ranked().to_frame()
    opened = table[table.verdict == Verdict.OPEN]
    if opened.empty:
        raise ValueError("None of these windows is open, so there is nothing to map. tw.plot.window draws closed ones.")
    figure, (axis,) = panels(1, ax, size=(5.4, 3.4))
    opened = opened.assign(x=_side_by_side(opened.target.map(result.tables["targets"].set_index("target").layer)))

    axis.vlines(
        opened.x, opened.trigger, opened.trigger + opened.width, GREEN, alpha=0.4, lw=2.5, label="window of control"
    )
    axis.scatter(opened.x, opened.ceiling, 30, RED, marker="_", label="ceiling")
    for sign, marker in ((1, "^"), (-1, "v")):
        own = opened[opened["sign"] == sign]
        lowest = result.settings.behavior.level
        points = axis.scatter(
            own.x, own.trigger, 45, own.peak, marker=marker, cmap="cividis_r", vmin=lowest, vmax=1, edgecolors=INK
        )
        points.set(linewidth=0.5, zorder=3)
        if len(own):
            axis.scatter([], [], 45, "white", marker=marker, edgecolors=INK, label=f"trigger on {sign_name(sign)}")
    figure.colorbar(points, ax=axis).set_label("peak: share of prompts", fontsize=9)
    for row in opened.head(NAMED).itertuples():
        axis.annotate(
            literal(row.target),
            (row.x, row.trigger),
            (0, -7),
            textcoords="offset points",
            rotation=90,
            ha="center",
            va="top",
            fontsize=6.5,
        )

    axis.set(xlim=(min(opened.x.min(), 0) - 1, result.settings.model.n_layers), ylim=(-0.12, 1))
    axis.set_yticks([0, 0.2, 0.4, 0.6, 0.8, 1])
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    name(axis, f"{len(opened)} open window{'s' if len(opened) > 1 else ''}", "layer", COSINE)
    caption([axis], what_was_measured(result.settings), ax is None)
    legend([axis], ax is None)
    return figure


def _side_by_side(layers: pd.Series) -> pd.Series:
    """Each layer as a place on the axis, moved so that those of one layer do not hide each other."""
    same_layer = layers.groupby(layers)
    return layers + LAYER_WIDTH * ((same_layer.cumcount() + 0.5) / same_layer.transform("size") - 0.5)
