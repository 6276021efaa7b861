"""Figures of control against time."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tl_window.core.arguments import checked
from tl_window.core.targets import Targets
from tl_window.measure.sweeps import Sweep
from tl_window.plot.dose_response import chosen
from tl_window.plot.style import COSINE, SHARE, name, panels, whiskers
from tl_window.studies import onset
from tl_window.studies.schedules import Durations

HORIZON = "reply length τ (tokens)"


def heatmap(ax: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """A table's `rate` over two of its columns."""
    grid = table.pivot_table(index=y, columns=x, values="rate")
    mesh = ax.pcolormesh(grid.columns, grid.index, grid, cmap="cividis", vmin=0, vmax=1, shading="nearest")
    for axis, column in ((ax.xaxis, x), (ax.yaxis, y)):
        if pd.api.types.is_integer_dtype(table[column]):
            axis.set_major_locator(MaxNLocator(8, integer=True))
    ax.figure.colorbar(mesh, ax=ax).set_label(f"control C: {SHARE}", fontsize=9)


@checked
def surface(result: onset.Surface | Sweep, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """C(cos θ, τ) with the onset τ* and its 95% interval; a panel per target."""
    found = onset.surface(result) if isinstance(result, Sweep) else result
    table, onsets = (rows.assign(signed=rows.sign * rows.cosine) for rows in (found.to_frame(), found.onsets))
    names = chosen(table.target, targets)
    figure, axes = panels(len(names), ax, size=(4.8, 3.3))
    for target, axis in zip(names, axes, strict=True):
        heatmap(axis, table[table.target == target], "tau", "signed")
        own = onsets[onsets.target == target].dropna(subset="onset")
        own = own.fillna({"onset_high": table.tau.max()})
        axis.errorbar(
            own.onset,
            own.signed,
            xerr=whiskers(own, "onset"),
            fmt="o",
            color="white",
            markeredgecolor="black",
            markersize=5,
        )
        name(
            axis,
            f"{target}: the onset τ* and its interval, in white" if len(own) else f"{target}: no onset",
            HORIZON,
            COSINE,
        )
    return figure


def durations(result: Durations, *, ax: Axes | None = None) -> Figure:
    """Control against dosing duration and readout horizon, with the commitment point; a panel per dose."""
    table = result.to_frame()
    figure, axes = panels(len(result.commitment), ax, size=(4.8, 3.3))
    for (g, point), axis in zip(result.commitment[["g", "commitment"]].to_numpy(), axes, strict=True):
        heatmap(axis, table[table.g == g], "tau", "duration")
        if pd.notna(point):
            axis.axhline(point, color="white", linestyle="--")
        note = f"commits at {point:.1f}" if pd.notna(point) else "never commits"
        name(axis, f"{result.settings.details['target']} at g = {g:.2f}: {note}", HORIZON, "dose held for (tokens)")
    return figure
