"""The pipeline's last step: a sweep's windows, a row per branch."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tl_window.core.arguments import checked
from tl_window.core.checks import check_share
from tl_window.core.geometry import nominal_cosine
from tl_window.core.settings import Settings
from tl_window.core.stats import wilson
from tl_window.measure.edge_columns import EdgeColumns
from tl_window.measure.evidence import evidence_of
from tl_window.measure.responses import DoseResponse, dose_responses
from tl_window.measure.sweeps import Coordinate, Sweep
from tl_window.measure.tables import controlled, gated
from tl_window.measure.verdicts import UNMEASURED, Verdict, baseline_fault, fault_reason, peak_dose, verdict_of
from tl_window.storage.result import Result


class Windows(Result, kind="Windows"):
    """A row per target and sign. `trigger`, `control_end` and `ceiling` are cosines, and `peak` is the highest
    share of prompts both hit and coherent, at the dose `g`. An edge that was not reached is NaN, and then lies
    above its `_above` column. `_low` and `_high` bound an interval. `sweep` has the replies."""

    how_to_get = "Get one from tw.find_windows, or from tw.windows(sweep)."
    shown = ("target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak", "g", "controls_open", "sample")

    @property
    def sweep(self) -> Sweep:
        """The replies that these windows were read from."""
        tables = self.tables
        return Sweep(tables["replies"], self.settings, baseline=tables["baseline"], targets=tables["targets"])

    @property
    def controllers(self) -> list[str]:
        """The targets with an open window, in the table's order."""
        return list(dict.fromkeys(self._table.target[self._table.verdict == Verdict.OPEN]))

    @property
    def why_unmeasured(self) -> str:
        """Why no branch could be measured; empty if some could."""
        verdicts = self._table.verdict
        is_unmeasured = verdicts.nunique() == 1 and verdicts[0] in UNMEASURED
        return fault_reason(Verdict(verdicts[0]), self.tables["baseline"]) if is_unmeasured else ""

    def summary(self) -> str:
        if self.why_unmeasured:
            return f"nothing to measure. {self.why_unmeasured}"
        verdicts = self._table.verdict
        text = f"{(verdicts == Verdict.OPEN).sum()} of {len(self)} branches open"
        if undetermined := (verdicts == Verdict.UNDETERMINED).sum():
            text += f", {undetermined} undetermined"
        if len(self) and undetermined == len(self):
            text += f". {Verdict.UNDETERMINED.reason}"
        details = self.settings.details
        if "scanned" in details:
            text = f"{details['scanned']:,} neurons scanned, {details['scored']:,} scored; {text}"
        return text

    def edge_in(self, edge: str, coordinate: Coordinate) -> pd.Series:
        """An edge of every branch in one coordinate. A measured edge becomes that of the injection that reaches it."""
        table = self._table
        if coordinate == "measured":
            return table[f"{edge}_measured"]
        return table[edge].where(table.coordinate == "nominal", nominal_cosine(table[edge], table.sign * table.c0))

    def best(self) -> pd.DataFrame:
        """Each target's better branch, indexed by target."""
        return self.ranked().to_frame().drop_duplicates("target").set_index("target")

    def ranked(self) -> "Windows":
        """Open windows first, by peak and then by width; the others by peak."""
        table = self._table.assign(closed=self._table.verdict != Verdict.OPEN)
        order = table.sort_values(["closed", "peak", "width"], ascending=[True, False, False], kind="stable").index
        return Windows(self._table.loc[order], self.settings, **self.tables)


@checked
def windows(sweep: Sweep, level: float | None = None) -> Windows:
    """Each target's window on each sign, with edges in cosine. `level` overrides the behaviour's own."""
    settings = sweep.settings
    if level is not None:
        check_share("level", level)
        settings = settings.with_behavior(replace(settings.behavior, level=level))
    if settings.behavior.detect is None:
        raise ValueError("This sweep has no detector. Score it first: tw.windows(sweep.rescore(detect)).")
    if len(sweep) and not sweep.to_frame().g.any():
        raise ValueError("This sweep has only dose 0. Read its .rates(), or sweep other doses too for a window.")
    fault = fault_of(sweep.tables["baseline"], settings)
    rows = [window_row(response, fault, settings) for response in dose_responses(sweep)]
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*Windows.shown, "width"])
    return Windows(table, settings, replies=sweep.to_frame(), **sweep.tables)


def fault_of(baseline: pd.DataFrame, settings: Settings) -> Verdict | None:
    """The verdict that these undosed replies force on every branch, if any."""
    baseline = gated(baseline)
    lacks_some = baseline.prompt_index.nunique() < len(settings.behavior.prompts or [])
    return Verdict.UNDETERMINED if lacks_some else baseline_fault(baseline, settings)


def window_row(response: DoseResponse, fault: Verdict | None, settings: Settings) -> dict[str, object]:
    """One branch's row of a `Windows`."""
    outcomes, criteria = response.outcomes, settings.criteria
    evidence = evidence_of(response, settings)
    verdict = fault or verdict_of(response, evidence, settings)
    columns = EdgeColumns(response, evidence, verdict, settings)
    edges, bounds = columns.edges(), columns.bounds()
    if fault or verdict in UNMEASURED:
        edges, bounds = dict.fromkeys(edges, np.nan), dict.fromkeys(bounds, np.nan)

    peak, control = peak_dose(response, criteria), outcomes.rate(outcomes.controlled)
    hits = round(outcomes.count(outcomes.controlled)[peak])
    peak_low, peak_high = wilson(hits, outcomes.prompts_run[peak], criteria.confidence)
    g = response.g[peak] if peak > 0 else np.nan
    samples = response.rows[(response.rows.g == g) & controlled(response.rows)]
    return {
        "target": response.target,
        "sign": response.sign,
        "verdict": str(verdict),
        **edges,
        "peak": control[peak],
        "g": g,
        "sample": next(iter(samples.reply), ""),
        "sample_prompt": next(iter(samples.prompt), ""),
        **bounds,
        "peak_low": float(peak_low),
        "peak_high": float(peak_high),
        "baseline": control[0],
        "budget": response.budget,
        "c0": response.c0,
        "reach": response.drive_limit,
        "coordinate": response.coordinate,
    }
