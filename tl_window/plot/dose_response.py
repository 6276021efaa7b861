"""Figures of windows: one to a panel, or several on one."""

from collections.abc import Iterable
from functools import partial
from pathlib import PurePath

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_window.core.arguments import checked
from tl_window.core.geometry import drive
from tl_window.core.settings import Settings
from tl_window.core.stats import Floats
from tl_window.core.targets import Targets, listed
from tl_window.measure.sweeps import Sweep, coordinate_of
from tl_window.measure.tables import with_interval
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows, windows
from tl_window.plot.dose_tables import dose_table
from tl_window.plot.style import (
    BLUE,
    COLOURS,
    COSINE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    SHARE,
    branch_name,
    caption,
    curve,
    explain_curves,
    legend,
    literal,
    name,
    panels,
    series,
    sign_name,
)

SQUEEZE = 4  # how many times narrower the sign is drawn on which nothing opens


def chosen(available: Iterable[str], targets: Targets | None) -> list[str]:
    """The names of the `targets` asked for; by default all that a result has."""
    names = list(dict.fromkeys(available))
    if targets is None:
        return names
    wanted = [str(target) for target in listed(targets)]
    if missing := [target for target in wanted if target not in names]:
        raise ValueError(f"This result has no target {missing[0]}. It has {', '.join(names[:10]) or 'none'}.")
    return wanted


def what_was_measured(settings: Settings) -> str:
    """The behaviour, the model and n."""
    prompts, samples = len(settings.behavior.prompts or []), settings.sampling.samples
    draws = f" × {samples} draws" if samples > 1 else ""
    return f"{settings.behavior.name} · {PurePath(settings.model.name).name} · n = {prompts} prompts{draws}"


@checked
def window(result: Sweep | Windows, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """Control and coherence against the signed dose, with 95% intervals and the window shaded; a panel per target.

    If only one sign is open, the other is drawn narrower.
    """
    sweep = result if isinstance(result, Sweep) else result.sweep
    settings = result.settings
    is_scored = settings.behavior.detect is not None
    edges = _branches(result) if is_scored else pd.DataFrame(columns=["target", "sign", "verdict"])
    names = chosen(edges.target if is_scored else sweep.tables["targets"].target, targets)
    figure, axes = panels(len(names), ax, columns=3, size=(4.6, 3.3))
    doses = dose_table(sweep.only(names))
    for target, axis in zip(names, axes, strict=True):
        own, branches = doses[doses.target == target], edges[edges.target == target]
        _curves(axis, own, settings, is_scored)
        for _, branch in branches.iterrows():
            _edges(axis, branch, highest=(branch["sign"] * own.cosine).max())
        squeezed = _share_out_signs(axis, own, branches)
        axis.set_ylim(-0.03, 1.05)

        verdicts = [f"{sign_name(row.sign)} {row.verdict}" for row in branches.sort_values("sign").itertuples()]
        coordinate = coordinate_of(target, sweep.dose_mode(target), settings)
        scale = f"; {sign_name(squeezed)} at 1/{SQUEEZE} scale" if squeezed else ""
        title = f"{target}:  {', '.join(verdicts)}" if verdicts else target
        name(axis, title, f"{COSINE} ({coordinate}){scale}", SHARE)
    explain_curves(axes[0], settings.criteria.confidence, has_partial=doses.n.nunique() > 1)
    caption(axes, what_was_measured(settings), ax is None)
    legend(axes, ax is None)
    return figure


@checked
def overlay(result: Sweep | Windows, targets: Targets | None = None, *, ax: Axes | None = None) -> Figure:
    """Several targets' control against the size of the dose, on one panel: each on its better sign, up to its ceiling.

    By default it has the first seven targets, which in a discovery are the best.
    """
    found = windows(result) if isinstance(result, Sweep) else result
    names = chosen(found.to_frame().target, targets)[: len(COLOURS) if targets is None else None]
    if not names:
        raise ValueError("These windows have no rows, so there is nothing to overlay.")
    figure, (axis,) = panels(1, ax, size=(4.6, 3.9))
    settings, doses = found.settings, dose_table(found.sweep.only(names))
    for i, (target, row) in enumerate(found.best().loc[names].iterrows()):
        own = doses[(doses.target == target) & (doses.g * row.sign >= 0)].sort_values("g", key=abs)
        nominal = pd.Series(drive(own.g.abs()), own.index)
        collapsed = nominal[own.coherent < settings.criteria.coherent_share]
        shown = own[~(nominal > collapsed.min())]
        label = literal(branch_name(target, row.sign))
        curve(axis, nominal[shown.index], shown, line=shown.rate_line, label=label, **series(i))
        if not np.isnan(row.ceiling):
            ceiling = np.interp(row.ceiling, np.maximum.accumulate(row.sign * own.cosine), nominal)
            axis.axvline(ceiling, color=series(i)["color"], linestyle="-.", linewidth=1)
    axis.plot([], [], color=GREY, linestyle="-.", linewidth=1, label="ceiling")
    _level(axis, settings)
    axis.set(xlim=(0, None), ylim=(-0.03, 1.05))
    name(axis, "", "size of the dose, as nominal cos θ", f"{SHARE}, hit and coherent")
    explain_curves(axis, settings.criteria.confidence, has_partial=doses.n.nunique() > 1)
    caption([axis], what_was_measured(settings), ax is None)
    legend([axis], ax is None)
    return figure


def _branches(result: Sweep | Windows) -> pd.DataFrame:
    return (windows(result) if isinstance(result, Sweep) else result).to_frame()


def _curves(ax: Axes, doses: pd.DataFrame, settings: Settings, is_scored: bool) -> None:
    coherent = with_interval(doses.assign(count=doses.coherent * doses.n), settings.criteria.confidence)
    curve(ax, doses.cosine, coherent, line=doses.coherent_line, color=BLUE, marker="s", label="coherent")
    if is_scored:
        curve(ax, doses.cosine, doses, line=doses.rate_line, color=ORANGE, marker="o", label="hit and coherent")
        hits = np.maximum(doses.hit_line, doses.rate_line)
        ax.plot(doses.cosine, hits, color=ORANGE, linestyle="--", linewidth=1, label="hit, even if collapsed")
        _level(ax, settings)


def _level(ax: Axes, settings: Settings) -> None:
    ax.axhline(settings.behavior.level, color=GREY, linewidth=0.7, linestyle=":", label="level that opens")


def _edges(ax: Axes, branch: pd.Series, highest: float) -> None:
    """An interval that has no upper end runs to the `highest` cosine that was dosed."""
    sign = branch["sign"]
    if branch.verdict == Verdict.OPEN:
        start, end = sign * branch.trigger, sign * (branch.trigger + branch.width)
        ax.axvspan(start, end, color=GREEN, alpha=0.16, linewidth=0, label="window of control")
    for edge, colour, dashes in (("trigger", GREEN, "-"), ("ceiling", RED, "-.")):
        if not np.isnan(branch[edge]):
            ax.axvline(sign * branch[edge], color=colour, linestyle=dashes, linewidth=1.2, label=edge)
            ax.plot(
                [sign * branch[f"{edge}_low"], sign * np.fmin(branch[f"{edge}_high"], highest)],
                [1.0, 1.0],
                color=colour,
                linewidth=3,
                solid_capstyle="butt",
                clip_on=False,
                transform=ax.get_xaxis_transform(),
                label=f"{edge}'s interval",
            )


def _share_out_signs(ax: Axes, doses: pd.DataFrame, branches: pd.DataFrame) -> int:
    """Fit the axis to the doses that ran. It gives the sign that was squeezed, or 0."""
    ax.set_xlim(doses.cosine.min() - 0.03, doses.cosine.max() + 0.03)
    has_both_signs = doses.g.min() < 0 < doses.g.max()
    if has_both_signs:
        ax.axvline(0, color=GREY, linewidth=0.7)
    opened = branches[branches.verdict.isin([Verdict.OPEN, Verdict.NONSPECIFIC])]["sign"].tolist()
    if not has_both_signs or len(opened) != 1:
        return 0

    (sign,) = opened
    limits = ax.get_xlim()

    def stretch_other_sign(factor: float, x: Floats) -> Floats:
        return np.where(x * sign < 0, x * factor, x)

    there_and_back = partial(stretch_other_sign, 1 / SQUEEZE), partial(stretch_other_sign, SQUEEZE)
    ax.set_xscale("function", functions=there_and_back)
    ax.set_xticks(sign * np.array([-0.5, 0, 0.2, 0.4, 0.6, 0.8]) + 0.0)
    ax.set_xlim(limits)
    return -sign
