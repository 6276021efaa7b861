"""The window figure."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_window.core.arguments import checked
from tl_window.core.stats import Flags
from tl_window.core.targets import Targets, listed
from tl_window.measure.outcomes import Outcomes
from tl_window.measure.responses import DoseResponse, dose_responses
from tl_window.measure.sweeps import Sweep
from tl_window.measure.tables import with_interval
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows, windows
from tl_window.plot.style import (
    BLUE,
    COSINE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    SHARE,
    branch_name,
    curve,
    legend,
    literal,
    name,
    panels,
    series,
    sign_name,
)


def chosen(available: Iterable[str], targets: Targets | None) -> list[str]:
    """The names of the `targets` asked for; by default all that a result has."""
    names = list(dict.fromkeys(available))
    if targets is None:
        return names
    wanted = [str(target) for target in listed(targets)]
    if missing := [target for target in wanted if target not in names]:
        raise ValueError(f"This result has no target {missing[0]}. It has {', '.join(names[:10])}.")
    return wanted


@checked
def window(result: Sweep | Windows, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """Control and coherence against the signed dose, with 95% intervals and the window shaded; a panel per target."""
    sweep = result if isinstance(result, Sweep) else result.sweep
    behavior = sweep.settings.behavior
    is_scored = behavior.detect is not None
    if isinstance(result, Windows):
        edges = result.to_frame()
    elif is_scored:
        edges = windows(sweep).to_frame()
    else:
        edges = pd.DataFrame(columns=["target", "sign", "verdict"])
    names = chosen(edges.target if is_scored else sweep.tables["targets"].target, targets)
    figure, axes = panels(len(names), ax)
    responses = list(dose_responses(sweep.only(names)))
    for target, axis in zip(names, axes, strict=True):
        own = [response for response in responses if response.target == target]
        _curves(axis, own, sweep.settings.criteria.confidence, is_scored)
        branches = edges[edges.target == target]
        for _, branch in branches.iterrows():
            _edges(axis, branch)
        axis.axhline(behavior.level, color=GREY, linewidth=0.7, linestyle=":")
        axis.set(xlim=(-1, 1), ylim=(-0.03, 1.05), xticks=[-1, -0.5, 0, 0.5, 1])
        verdicts = ", ".join(
            f"{sign_name(row.sign)} {row.verdict}" for row in branches.sort_values("sign").itertuples()
        )
        name(axis, f"{target}:  {verdicts}" if verdicts else target, f"{COSINE} ({own[0].coordinate})", SHARE)
    legend(axes, ax is None)
    return figure


@checked
def overlay(result: Windows, *, ax: Axes | None = None) -> Figure:
    """Each branch's control against the size of its dose, on one panel, up to its ceiling."""
    figure, (axis,) = panels(1, ax)
    criteria, behavior = result.settings.criteria, result.settings.behavior
    responses = {(own.target, own.sign): own for own in dose_responses(result.sweep)}
    for i, row in enumerate(result.to_frame().itertuples()):
        response, style = responses[row.target, row.sign], series(i)
        outcomes = response.outcomes
        counts = pd.DataFrame(
            {"x": np.abs(response.g), "n": outcomes.prompts_run, "count": outcomes.count(outcomes.controlled)}
        )
        table = with_interval(counts[: response.last_that_counts(criteria) + 1], criteria.confidence)
        curve(axis, table.x, table, label=literal(branch_name(row.target, row.sign)), **style)
        if not np.isnan(row.ceiling):
            at = np.interp(row.ceiling, np.maximum.accumulate(response.cosine), counts.x)
            axis.axvline(at, color=style["color"], linestyle="-.", linewidth=1)
    axis.plot([], [], color=GREY, linestyle="-.", linewidth=1, label="ceiling")
    axis.axhline(behavior.level, color=GREY, linewidth=0.7, linestyle=":", label="level")
    axis.set(xlim=(0, None), ylim=(-0.03, 1.05))
    name(axis, behavior.name, "dose |g|, in budgets", f"{SHARE}, hit and coherent")
    legend([axis], ax is None)
    return figure


def _curves(ax: Axes, responses: Sequence[DoseResponse], confidence: float, is_scored: bool) -> None:
    def shares(flags_of: Callable[[Outcomes], Flags]) -> pd.DataFrame:
        """A row per signed dose of either branch."""
        tables = []
        for response in responses:
            outcomes = response.outcomes
            counts = {"n": outcomes.prompts_run, "count": outcomes.count(flags_of(outcomes))}
            tables.append(pd.DataFrame({"g": response.g, "x": response.sign * response.cosine, **counts}))
        return with_interval(pd.concat(tables).drop_duplicates("g").sort_values("g"), confidence)

    coherent = shares(lambda outcomes: outcomes.coherent)
    curve(ax, coherent.x, coherent, color=BLUE, marker="s", label="coherent")
    if is_scored:
        hit = shares(lambda outcomes: outcomes.hit)
        control = shares(lambda outcomes: outcomes.controlled)
        ax.plot(hit.x, hit.rate, color=ORANGE, linestyle="--", linewidth=1, label="hit")
        curve(ax, control.x, control, color=ORANGE, marker="o", label="hit and coherent")


def _edges(ax: Axes, branch: pd.Series) -> None:
    sign = branch["sign"]
    if branch.verdict == Verdict.OPEN:
        start, end = sign * branch.trigger, sign * (branch.trigger + branch.width)
        ax.axvspan(start, end, color=GREEN, alpha=0.16, linewidth=0, label="window")
    for edge, colour, dashes in (("trigger", GREEN, "-"), ("ceiling", RED, "-.")):
        if not np.isnan(branch[edge]):
            ax.axvline(sign * branch[edge], color=colour, linestyle=dashes, linewidth=1.2, label=edge)
            interval = [sign * branch[f"{edge}_low"], sign * branch[f"{edge}_high"]]
            ax.plot(interval, [1.0, 1.0], color=colour, linewidth=3, clip_on=False, transform=ax.get_xaxis_transform())
