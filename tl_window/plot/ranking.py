"""Figures for the race, the geometry of writes, and the margin."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tl_window.core.geometry import dose_at
from tl_window.core.targets import Targets
from tl_window.plot.dose_response import chosen
from tl_window.plot.style import (
    BLUE,
    COSINE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    RED,
    branch_name,
    legend,
    literal,
    name,
    panels,
    series,
    whiskers,
)
from tl_window.ranking.comparison import Comparison
from tl_window.studies.curves import MarginCurves
from tl_window.studies.offaxis import WriteGeometry


def rankers(comparison: Comparison) -> Figure:
    """Each ranker's yield; leverage against reach for every pick; and where each ranker puts the controllers."""
    table, picks, ranks = comparison.to_frame(), comparison.tables["picks"], comparison.tables["ranks"]
    table = table[table.picked.notna()].reset_index(drop=True)
    figure, (yields, scatter, places) = panels(3, size=(4.6, max(3.3, 0.3 * len(table) + 1)))
    labels = list(map(literal, table.ranker))

    yields.barh(
        table.index,
        table.controller_rate,
        xerr=whiskers(table, "controller_rate"),
        color=GREEN,
        ecolor=GREY,
        height=0.6,
    )
    counts = ["not tested" if row.reason else f"{row.controllers}/{row.picked}" for row in table.itertuples()]
    yields.set_yticks(table.index, [f"{label}  {count}" for label, count in zip(labels, counts, strict=True)])
    yields.set_xlim(0, 1.02)
    name(yields, "Picks that control", "share of picks with an open window")

    for label, (colour, marker, area) in (
        ("open", (GREEN, "*", 110)),
        ("collapse-prone", (RED, "x", 25)),
        ("otherwise closed", (GREY, "o", 18)),
    ):
        own = picks[picks.outcome.where(picks.outcome.isin(["open", "collapse-prone"]), "otherwise closed") == label]
        if len(own):
            scatter.scatter(own.leverage, own.peak, area, colour, marker=marker, label=label)
    scatter.set(xscale="log", ylim=(-0.05, 1.05))
    name(scatter, "Leverage against reach", "leverage 1/B", "reach: peak share of prompts")

    for i, (target, own) in enumerate(ranks.groupby("target", sort=False)):
        places.scatter(own["rank"], [list(table.ranker).index(r) for r in own.ranker], 35, label=target, **series(i))
    places.axvspan(0.7, comparison.k, color=GREEN, alpha=0.12, linewidth=0, label="top k, which were dosed")
    places.set(xscale="log", xlim=(0.7, 1.5 * max([10, *ranks.of])))
    places.set_yticks(table.index, labels)
    places.grid(axis="y", alpha=0.3)
    name(places, "Where the controllers rank", "rank (1 is best; no mark: not ranked)")
    for axis in (yields, places):
        axis.set_ylim(len(table) - 0.5, -0.5)
    legend([scatter, places])
    return figure


def geometry(result: WriteGeometry) -> Figure:
    """The first target's dose triangle; every write in the plane of the readout axis; the effect by layer."""
    table = result.to_frame()
    figure, (triangle, plane, growth) = panels(3, size=(4.2, 3.7))
    _triangle(triangle, table.iloc[0])

    arc = np.linspace(np.arccos(table.band_high.max()), np.arccos(table.band_low.min()), 30)
    plane.fill(
        [0, *np.cos(arc)], [0, *np.sin(arc)], color=GREY, alpha=0.3, linewidth=0, label="95% of the layers' neurons"
    )
    plane.annotate("", (1, 0), (0, 0), arrowprops={"arrowstyle": "->", "color": INK})
    plane.text(1, 0.04, "readout axis", ha="right", fontsize=9)
    for i, row in enumerate(table.itertuples()):
        plane.plot([0, row.on_axis], [0, row.off_axis], markevery=[1], linewidth=1.2, markersize=5, **series(i))
        own = result.tables["growth"].query("target == @row.target")
        growth.plot(own.layer, own.effect, markersize=3.5, label=literal(row.target), **series(i))
    plane.set(xlim=(-1.05, 1.05), ylim=(-0.1, 1.1), aspect="equal")
    name(plane, "Unit writes", "on the axis: cos(v, readout)", "off the axis")
    growth.axhline(0, color=GREY, linewidth=0.7)
    growth.xaxis.set_major_locator(MaxNLocator(integer=True))
    name(growth, "The dose's effect on the readout", "layer", "shift along the axis ÷ the contrast")
    legend([triangle, plane, growth])
    return figure


def _triangle(ax: Axes, row: pd.Series) -> None:
    g = abs(row.g)
    heights = {}
    for edge, colour, dashes in (("trigger", GREEN, "-"), ("control_end", GREEN, ":"), ("ceiling", RED, "-.")):
        if 0 < row.get(edge, np.nan) < 1:  # format 1 has no control_end
            heights[edge] = float(dose_at(row[edge]))
            label = f"{edge.replace('control_end', 'end of control')}, cos θ = {row[edge]:.2f}"
            ax.plot([0, 1], [0, heights[edge]], color=colour, linestyle=dashes, linewidth=1.2, label=label)
    if {"trigger", "control_end"} <= set(heights):
        corners = [0, heights["trigger"], heights["control_end"]]
        ax.fill([0, 1, 1], corners, color=GREEN, alpha=0.16, linewidth=0, label="window of control")
    for start, end, colour in (((0, 0), (1, 0), INK), ((1, 0), (1, g), ORANGE), ((0, 0), (1, g), BLUE)):
        ax.annotate(
            "",
            end,
            start,
            arrowprops={"arrowstyle": "->", "color": colour, "linewidth": 1.8, "shrinkA": 0, "shrinkB": 0},
        )
    ax.text(0.5, -0.03, "r", va="top", fontsize=10)
    ax.text(1.02, g / 2, "t·v", va="center", fontsize=10)
    ax.text(1.02, g, "r + t·v", va="center", color=BLUE, fontsize=10)
    ax.set(xlim=(-0.05, 1.25), ylim=(-0.15, 1.1 * max([0.6, g, *heights.values()])))
    name(ax, f"The dose triangle of {row.target}", "along the residual, in ‖r‖", "along the write: dose |g|")


def margin(result: MarginCurves, targets: Targets | None = None) -> Figure:
    """Per branch: the margin with its two fits and the measured trigger, and the dose's effect along the reply."""
    table = result.to_frame()
    table = table[table.target.isin(chosen(table.target, targets))]
    figure, axes = panels(2 * len(table), size=(3.5, 3))
    for row, left, right in zip(table.itertuples(), axes[::2], axes[1::2], strict=True):
        own, gains = (
            result.tables[key].query("target == @row.target and sign == @row.sign", local_dict={"row": row})
            for key in ("curves", "gains")
        )
        left.plot(own.cosine, own.margin, "o", color=INK, markersize=3.5, label="measured margin")
        left.axhline(0, color=GREY, linewidth=0.7)
        left.set_ylim(left.get_ylim())
        left.plot(own.cosine, own.quadratic, "--", color=BLUE, label="quadratic at the origin")
        left.plot(own.cosine, own.tanh, color=ORANGE, label="tanh")
        if not np.isnan(row.trigger):
            left.axvline(row.trigger, color=GREEN, label="trigger")
        branch = branch_name(row.target, row.sign)
        name(left, f"{branch}: margin", COSINE, "margin M (nats)")
        right.plot(gains.step, gains.free, "s-", color=RED, markersize=3.5, label="along the dosed reply")
        right.plot(gains.step, gains.forced, "^:", color=GREY, markersize=3.5, label="along the undosed reply")
        right.xaxis.set_major_locator(MaxNLocator(integer=True))
        name(right, f"{branch}: gain", "reply step τ", "first-token gain ΔM (nats)")
    legend(axes)
    return figure
