"""Read a sweep's windows: each branch's trigger, ceiling and verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.geometry import drive
from tl_window.core.stats import Floats, edge_interval, first_crossing, resampled_rates, wilson
from tl_window.measure.experiments import controlled
from tl_window.measure.sweeps import Sweep
from tl_window.storage.result import Result


class Verdict(StrEnum):
    """What a branch shows. The first that fits applies; the first four mean that nothing could be measured."""

    ALREADY_PRESENT = "already-present"
    COLLAPSED_AT_BASELINE = "collapsed-at-baseline"
    UNREADABLE = "unreadable"
    NON_FINITE = "non-finite"
    OPEN = "open"
    DRIVE_CAPPED = "drive-capped"
    GEOMETRIC = "geometric"
    WEAK = "weak"
    DECOUPLED = "decoupled"


UNMEASURED = list(Verdict)[:4]
REASONS = {
    Verdict.ALREADY_PRESENT: "The undosed model already shows the behaviour. Choose prompts on which it does not.",
    Verdict.COLLAPSED_AT_BASELINE: "The undosed replies have collapsed. Shorten the horizon or change the prompts.",
    Verdict.UNREADABLE: "The detector cannot read most undosed replies. Lengthen the horizon or mend the detector.",
    Verdict.NON_FINITE: "A pass overflowed before the text collapsed. Load the model in a wider dtype.",
    Verdict.OPEN: "The behaviour appears while the text is still coherent.",
    Verdict.DRIVE_CAPPED: "A norm after the MLP keeps the neuron from driving the cosine as far as a trigger.",
    Verdict.GEOMETRIC: "The text collapses below the expected trigger.",
    Verdict.WEAK: "The behaviour rises above its baseline, but not to the level.",
    Verdict.DECOUPLED: "No coherent dose moves the behaviour.",
}


class Windows(Result):
    """A row per target and sign. `trigger`, `control_end` and `ceiling` are cosines, and `peak` is the highest
    share of prompts both hit and coherent, at the dose `g`. An edge that was not reached is NaN, and then lies
    above its `_above` column. `_low` and `_high` bound an interval. `sweep` has the replies."""

    shown = ("target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak", "g", "controls_open", "sample")

    @property
    def sweep(self) -> Sweep:
        """The replies that these windows were read from."""
        return Sweep(
            self.tables["replies"], self.meta, baseline=self.tables["baseline"], targets=self.tables["targets"]
        )

    @property
    def controllers(self) -> list[str]:
        """The targets with an open window, in the table's order."""
        return list(dict.fromkeys(self._table.target[self._table.verdict == Verdict.OPEN]))

    def summary(self) -> str:
        verdicts = self._table.verdict
        if len(self) and (verdicts == verdicts[0]).all() and verdicts[0] in UNMEASURED:
            return f"nothing to measure. {REASONS[verdicts[0]]}"
        scanned = (
            "{scanned:,} neurons scanned, {scored:,} scored; ".format(**self.meta) if "scanned" in self.meta else ""
        )
        return f"{scanned}{(verdicts == Verdict.OPEN).sum()} of {len(self)} branches open"

    def best(self) -> pd.DataFrame:
        """Each target's better branch, indexed by target."""
        return self.ranked().to_frame().drop_duplicates("target").set_index("target")

    def ranked(self) -> "Windows":
        """Open windows first, by peak and then by width; the others by peak."""
        table = self._table.assign(closed=self._table.verdict != Verdict.OPEN)
        order = table.sort_values(["closed", "peak", "width"], ascending=[True, False, False], kind="stable").index
        return Windows(self._table.loc[order], self.meta, **self.tables)


@dataclass
class Branch:
    """One sign of one target, from dose 0 outward. Outcomes are `[rung prompt]`, NaN where a prompt was not run."""

    target: Any  # its row of the sweep's `targets` table
    sign: int
    rows: pd.DataFrame
    g: Floats
    cosine: Floats  # the coordinate in which edges are reported
    measured: Floats
    coordinate: str
    hit: Floats
    coherent: Floats
    controlled: Floats

    def ceiling_rung(self, criteria: Criteria) -> int:
        """The first rung that has collapsed, or the number of rungs if none has."""
        collapsed = np.nanmean(self.coherent, 1) < criteria.coherent_share
        return int(collapsed.argmax()) if collapsed.any() else len(self.g)

    def overflowed(self, criteria: Criteria) -> bool:
        """Whether any pass up to the ceiling was not finite."""
        last = abs(self.g[min(self.ceiling_rung(criteria), len(self.g) - 1)])
        return bool((self.rows.stop[self.rows.g.abs() <= last] == "non-finite").any())


def branches(sweep: Sweep) -> Iterator[Branch]:
    """Each sign on which each target was dosed."""
    table, baseline, n = sweep.to_frame(), sweep.tables["baseline"], len(sweep.meta["behavior"]["prompts"])
    by_target = dict(list(table[table.g != 0].groupby("target", sort=False)))
    for target in sweep.tables["targets"].itertuples():
        dosed = by_target.get(target.target, table.iloc[:0])
        for sign in (1, -1):
            own = dosed[dosed.g * sign > 0]
            if own.empty and not dosed.empty:
                continue
            rows = pd.concat([baseline.assign(cosine=target.c0), own], ignore_index=True)
            g, rung = np.unique(rows.g.abs(), return_inverse=True)
            outcomes = np.full((3, len(g), n), np.nan)
            flags = [rows.hit.fillna(False), rows.coherent.fillna(False), controlled(rows)]
            outcomes[:, rung, rows.prompt_index] = np.array(flags, float)
            measured = sign * rows.cosine.groupby(rung).mean().to_numpy()
            # A pin's dose varies by token, and a post-MLP norm bends the drive, so there g says little.
            nominal = target.mode == "inject" or (
                target.mode == "neuron" and not sweep.meta["calibration"]["post_norm"]
            )
            cosine, name = (np.asarray(drive(g)), "nominal") if nominal else (measured, "measured")
            yield Branch(target, sign, rows, sign * g + 0.0, cosine, measured, name, *outcomes)


def baseline_fault(baseline: pd.DataFrame, level: float, criteria: Criteria, detected: bool = True) -> Verdict | None:
    """Why no window can be measured from these undosed replies, if there is a reason."""
    finite = baseline[baseline.stop != "non-finite"]
    if finite.empty:
        return Verdict.NON_FINITE
    if controlled(finite).mean() >= level:
        return Verdict.ALREADY_PRESENT
    if finite.coherent.mean() < criteria.coherent_share:
        return Verdict.COLLAPSED_AT_BASELINE
    if detected and finite.hit.notna().mean() < criteria.readable_share:
        return Verdict.UNREADABLE
    return Verdict.NON_FINITE if len(finite) < len(baseline) else None


def windows(sweep: Sweep, level: float | None = None) -> Windows:
    """Each target's window on each sign, with edges in cosine. `level` overrides the behaviour's own."""
    behavior = sweep.meta["behavior"] | ({} if level is None else {"level": level})
    if behavior["detect"] is None:
        raise ValueError("This sweep has no detector. Score it first: tw.windows(sweep.rescore(detect)).")
    if len(sweep) and not sweep.to_frame().g.any():
        raise ValueError("This sweep has only dose 0. Sweep other doses too, or leave g out for the ladder.")
    criteria = Criteria(**sweep.meta["criteria"])
    fault = baseline_fault(sweep.tables["baseline"], behavior["level"], criteria)
    rows = [
        _window(branch, behavior["level"], behavior["expected_trigger"], criteria, fault) for branch in branches(sweep)
    ]
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*Windows.shown, "width"])
    return Windows(table, sweep.meta | {"behavior": behavior}, replies=sweep.to_frame(), **sweep.tables)


def edges_of(cosine: Floats, control: Floats, coherent: Floats, level: float, criteria: Criteria) -> tuple[Floats, ...]:
    """Trigger, control end and ceiling from rates `[... rung]`."""
    rung = np.arange(len(cosine), dtype=float)  # crossings are found in rungs, since a measured cosine can turn back
    ceiling = first_crossing(rung, coherent, criteria.coherent_share, falling=True)
    trigger = first_crossing(rung, control, level)
    trigger = np.where(trigger > ceiling, np.nan, trigger)
    since = np.where(rung < trigger[..., None], level, control)
    end = np.where(np.isnan(trigger), np.nan, np.fmin(first_crossing(rung, since, level, falling=True), ceiling))
    return tuple(np.where(np.isnan(edge), np.nan, np.interp(edge, rung, cosine)) for edge in (trigger, end, ceiling))


def _window(branch: Branch, level: float, expected: float, criteria: Criteria, fault: Verdict | None) -> dict[str, Any]:
    # A prompt that a search did not run counts as a miss, so a few lucky scouts can never open a window.
    hits, last = np.nan_to_num(branch.controlled), branch.ceiling_rung(criteria)
    control, coherent = hits.mean(1), np.nanmean(branch.coherent, 1)
    best = int(control[: last + 1].argmax())
    trigger, end, ceiling = map(float, edges_of(branch.cosine, control, coherent, level, criteria))
    measured = edges_of(branch.measured, control, coherent, level, criteria)
    drawn_control, drawn_coherent = (
        resampled_rates(x, criteria.resamples, criteria.seed) for x in (hits, branch.coherent)
    )
    drawn = edges_of(branch.cosine, drawn_control, drawn_coherent, level, criteria)
    intervals = [edge_interval(edge, criteria.confidence) for edge in drawn]

    reach = branch.target.reach_plus if branch.sign > 0 else branch.target.reach_minus
    beyond_reach = branch.coordinate == "nominal" and trigger > reach  # injection can go where the neuron cannot
    verdict = next(
        verdict
        for verdict, fits in [
            (fault, fault is not None),
            (Verdict.NON_FINITE, branch.overflowed(criteria)),
            (Verdict.OPEN, not np.isnan(trigger) and not beyond_reach),
            (Verdict.DRIVE_CAPPED, reach < expected or beyond_reach),
            (Verdict.GEOMETRIC, ceiling < expected),
            (Verdict.WEAK, control[best] - control[0] >= criteria.weak_gain - 1e-9),
            (Verdict.DECOUPLED, True),
        ]
        if fits
    )
    top = float(np.nanmax(branch.cosine, initial=0))
    edges = {"trigger": trigger, "control_end": end, "ceiling": ceiling}
    bounds = {
        "trigger_above": np.fmin(ceiling, top) if np.isnan(trigger) else np.nan,
        "control_end_above": top if np.isnan(end) and not np.isnan(trigger) else np.nan,
        "ceiling_above": top if np.isnan(ceiling) else np.nan,
        "width": np.fmin(end, top) - trigger,
        **{
            f"{name}_{side}": x
            for name, pair in zip(edges, intervals, strict=True)
            for side, x in zip(("low", "high"), pair, strict=True)
        },
        **{f"{name}_measured": float(edge) for name, edge in zip(edges, measured, strict=True)},
    }
    if verdict in UNMEASURED:
        edges, bounds = dict.fromkeys(edges, np.nan), dict.fromkeys(bounds, np.nan)
    samples = branch.rows[(branch.rows.g == branch.g[best]) & controlled(branch.rows)] if best else branch.rows[:0]
    low, high = wilson(hits[best].sum(), hits.shape[1], criteria.confidence)
    return {
        "target": branch.target.target, "sign": branch.sign, "verdict": str(verdict), **edges,
        "peak": control[best], "g": branch.g[best] if best else np.nan,
        "sample": next(iter(samples.reply), ""), "sample_prompt": next(iter(samples.prompt), ""),
        **bounds, "peak_low": float(low), "peak_high": float(high), "baseline": control[0],
        "budget": branch.target.budget, "c0": branch.target.c0, "reach": reach, "coordinate": branch.coordinate,
    }  # fmt: skip
