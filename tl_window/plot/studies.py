"""Figures for the forecast, the drive, the controls and the audit."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_window.core import geometry
from tl_window.core.targets import Targets
from tl_window.plot.dose_response import chosen
from tl_window.plot.dose_tables import steady_line
from tl_window.plot.style import (
    BLUE,
    COSINE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    RED,
    SHARE,
    curve,
    explain_curves,
    legend,
    literal,
    name,
    panels,
    series,
    whiskers,
)
from tl_window.plot.time_axis import heatmap
from tl_window.storage.result import Result
from tl_window.studies.audits import Audit
from tl_window.studies.capabilities import Capability
from tl_window.studies.combinations import PairSearch
from tl_window.studies.drives import DriveCurve, PinLanding
from tl_window.studies.forecasts import Forecast
from tl_window.studies.predictions import Predictions
from tl_window.studies.tuning import Tuning


def ceiling(result: Forecast) -> Figure:
    """The fitted neurons' ceilings by depth, and their coherence against the dose rescaled by m*."""
    figure, (depth, cliff) = panels(2)
    table = result.to_frame()
    depth.scatter(table.depth, table.ceiling, 16, BLUE, label="measured ceiling")
    depths = np.linspace(0, 1, 50)
    depth.plot(depths, result.by_depth(depths), color=ORANGE, label="depth curve")
    depth.axhline(float(geometry.drive(result.m_star)), color=GREY, linestyle=":", label="one m*")
    depth.set_ylim(0, 1)
    name(depth, f"m* = {result.m_star:.2f}", "depth L / n_layers", "collapse ceiling cos θ")
    for _, own in result.tables["cliff"].groupby(["target", "sign"]):
        n = own.n.to_numpy(float) if "n" in own else np.ones(len(own))  # format 1 has no such column
        line = steady_line(own.coherent.to_numpy(float), n)
        cliff.plot(own.rescaled, line, color=BLUE, alpha=0.25, linewidth=0.9, label="one branch")
    cliff.axvline(1, color=RED, linestyle="-.", label="g = m*")
    cliff.set_xlim(0, 3)
    name(cliff, "The collapse cliff", "rescaled dose |g| / m*", "share of replies coherent")
    legend([depth, cliff])
    return figure


def predictions(result: Predictions, *, ax: Axes | None = None) -> Figure:
    """Committed ceilings with their intervals; against the measured ones, once they are scored."""
    figure, (axis,) = panels(1, ax)
    table = result.to_frame()
    x = table.get("ceiling", table.depth)
    axis.errorbar(
        x,
        table.predicted,
        whiskers(table, "predicted"),
        fmt="o",
        color=BLUE,
        ecolor=GREY,
        elinewidth=0.6,
        markersize=3.5,
    )
    if "ceiling" in table:
        axis.axline((0, 0), slope=1, color=INK, linewidth=0.8)
    axis.set(xlim=(0, 1), ylim=(0, 1))
    name(
        axis,
        "Ceiling forecast",
        "measured ceiling cos θ" if "ceiling" in table else "depth L / n_layers",
        "predicted ceiling cos θ",
    )
    return figure


def drive(result: DriveCurve, *, ax: Axes | None = None) -> Figure:
    """The measured cosine against dose for each mode, as the mean and range over targets, on the paper's curve."""
    figure, (axis,) = panels(1, ax)
    table = result.to_frame()
    g = np.linspace(table.g.min(), table.g.max(), 200)
    axis.plot(g, geometry.drive(g), color=GREY, label="g/√(1+g²)")
    for i, (mode, own) in enumerate(table.groupby("mode", sort=False)):
        spread = own.groupby("g").measured.agg(x="mean", x_low="min", x_high="max")
        axis.errorbar(
            spread.index, spread.x, whiskers(spread, "x"), linestyle="", markersize=9 - 2.5 * i, label=mode, **series(i)
        )
    name(axis, "The drive", "dose g = t/B", "measured alignment cos θ")
    legend([axis], ax is None)
    return figure


def pins(result: PinLanding, *, ax: Axes | None = None) -> Figure:
    """The cosine that each pin reaches, against the edges of its branch."""
    figure, (axis,) = panels(1, ax)
    table = result.to_frame().sort_values("value")
    axis.plot(table.value, table.sign * table.cosine, "o-", color=BLUE, label="pin")
    for row in table.drop_duplicates("sign").itertuples():
        axis.axhline(row.sign * row.trigger, color=GREEN, label="trigger")
        axis.axhline(row.sign * row.ceiling, color=RED, linestyle="-.", label="ceiling")
    name(axis, table.target.iloc[0], "pinned activation a", "measured alignment cos θ")
    legend([axis], ax is None)
    return figure


def rates(result: Result, *, ax: Axes | None = None) -> Figure:
    """A bar with its 95% interval for each condition of a release, control, stack or ablation."""
    table = result.to_frame()
    column = next(column for column in ("coherent", "rate", "peak") if f"{column}_low" in table)
    # A table of rates begins with the columns that name its conditions.
    conditions = table.iloc[:, : table.columns.get_loc("n")] if "n" in table else table[["target"]]
    conditions = conditions.drop(columns=["sign", "peak"], errors="ignore")
    labels = [literal(_condition_label(row)) for row in conditions.to_dict("records")]
    figure, (axis,) = panels(1, ax, size=(4.6, 0.3 * len(table) + 0.9))
    axis.barh(table.index, table[column], xerr=whiskers(table, column), color=ORANGE, ecolor=INK, height=0.6)
    axis.set_yticks(table.index, labels)
    axis.set(xlim=(0, 1.02), ylim=(len(table) - 0.5, -0.5))
    counted = "coherent" if column == "coherent" else "hit and coherent"
    title = f"{result.settings.behavior.name}, with {result.settings.criteria.confidence:.0%} intervals"
    name(axis, title, f"{SHARE}, {counted}")
    return figure


def _condition_label(row: dict[str, object]) -> str:
    parts = [value if isinstance(value, str) else f"{column} = {value:g}" for column, value in row.items()]
    return ", ".join(part for part in dict.fromkeys(parts) if part)


def capability(result: Capability, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """Leverage and reach against dose; a panel per target."""
    table = result.to_frame()
    names = chosen(table.target, targets)
    figure, axes = panels(len(names), ax)
    for target, axis in zip(names, axes, strict=True):
        own = table[table.target == target]
        axis.plot(own.cosine, own.hit, "--", color=ORANGE, label="behaviour (leverage)")
        curve(axis, own.cosine, own, color=GREEN, marker="o", label="and capable (reach)")
        name(axis, target, COSINE, SHARE)
    explain_curves(axes[0], result.settings.criteria.confidence, has_partial=table.n.nunique() > 1)
    legend(axes, ax is None)
    return figure


def pair(result: PairSearch, *, ax: Axes | None = None) -> Figure:
    """Control over the two doses."""
    figure, (axis,) = panels(1, ax)
    heatmap(axis, result.to_frame(), "g_a", "g_b")
    name(axis, "Two neurons at once", *(f"dose g of {literal(result.settings.details[key])}" for key in "ab"))
    return figure


def tuning(result: Tuning, *, ax: Axes | None = None) -> Figure:
    """How much tuning amplified each neuron's contrast, against how little it turned its write."""
    figure, (axis,) = panels(1, ax)
    for i, row in enumerate(result.to_frame().itertuples()):
        axis.scatter(row.write_cosine, row.amplification, label=row.target, **series(i))
    axis.axhline(1, color=GREY, linewidth=0.7)
    axis.ticklabel_format(axis="x", useOffset=False)
    name(axis, "Base to instruct", "cosine between the two writes v", "amplification of |Δa|")
    legend([axis], ax is None)
    return figure


def audit(result: Audit, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """Each measure against dose, with 95% intervals; a panel per target. The content judge shows at each horizon."""
    table = result.to_frame()
    names = chosen(table.target, targets)
    figure, axes = panels(len(names), ax, size=(5.2, 3.3))
    for target, axis in zip(names, axes, strict=True):
        measures = table[table.target == target].groupby(["measure", "tau"], sort=False)
        for i, ((measure, tau), own) in enumerate(measures):
            curve(
                axis,
                own.cosine,
                own,
                label=f"{measure}, τ = {tau}" if measure == "strict-actionable" else measure,
                **series(i),
            )
        axis.set_ylim(-0.03, 1.03)
        name(axis, target, COSINE, "share of declined prompts")
    explain_curves(axes[0], result.settings.criteria.confidence, has_partial=table.n.nunique() > 1)
    legend(axes, ax is None)
    return figure
