"""The pipeline's last step: a sweep's windows, a row per branch."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tl_window.core.arguments import checked
from tl_window.core.checks import check_share
from tl_window.core.doses import Dose
from tl_window.core.geometry import nominal_cosine
from tl_window.core.settings import Settings
from tl_window.core.stats import wilson
from tl_window.core.targets import TargetLike, name_of
from tl_window.measure.edge_columns import EdgeColumns
from tl_window.measure.evidence import evidence_of
from tl_window.measure.peaks import at_peak
from tl_window.measure.responses import DoseResponse, dose_responses
from tl_window.measure.sweeps import CONTROL_REPLIES, Coordinate, Sweep
from tl_window.measure.tables import gated
from tl_window.measure.verdicts import UNMEASURED, Verdict, baseline_fault, fault_reason, peak_dose, verdict_of
from tl_window.storage.display import WholeTable
from tl_window.storage.result import Result

UNITS = "trigger to ceiling are doses, as cosines. peak is a share of the prompts, and g its dose in budgets."


class Windows(Result, kind="Windows"):
    """A row per target and sign. `trigger`, `peak_at`, `control_end` and `ceiling` are doses, as cosines. `peak` is
    the highest share of prompts both hit and coherent, and `g` its dose in budgets. An edge that was not reached is
    NaN, and then lies above its `_above` column. `_low` and `_high` bound an interval. `sweep` has the replies.

    At the peak, `control_rate` is how often matched random neurons hit, `on_topic` the share of hits that answer
    their own prompt, `distinct` the share of distinct replies, and `sample` a typical hit. Where an expert's
    activation was dosed, `routed` is the share of steps, up to the ceiling, that went to it.
    """

    how_to_get = "Get one from tw.find_windows, or from tw.windows(sweep)."
    shown = (
        "target",
        "sign",
        "verdict",
        "trigger",
        "peak_at",
        "control_end",
        "ceiling",
        "peak",
        "g",
        "control_rate",
        "on_topic",
        "routed",
        "sample",
    )

    @property
    def sweep(self) -> Sweep:
        """The replies that these windows were read from."""
        tables = {name: self.tables[name] for name in ("baseline", "targets", CONTROL_REPLIES) if name in self.tables}
        return Sweep(self.tables["replies"], self.settings, **tables)

    def replies(self, target: TargetLike, g: float | None = None) -> WholeTable:
        """One target's replies, whole, as a table; with `g`, those at the dose nearest to it."""
        rows = self.tables["replies"][self.tables["replies"].target == str(target)]
        if rows.empty:
            dosed = ", ".join(self.tables["replies"].target.unique()[:10]) or "none"
            raise ValueError(f"These windows have no replies of {target}. They have those of: {dosed}.")
        if g is not None:
            rows = rows[rows.g == rows.g[(rows.g - g).abs().idxmin()]]
        return WholeTable(rows.drop(columns="cuts").reset_index(drop=True))

    @property
    def controllers(self) -> list[str]:
        """The targets with an open window, in the table's order. Each name serves as a target in other calls."""
        names = dict.fromkeys(self._table.target[self._table.verdict == Verdict.OPEN])
        held = self.tables["targets"].reindex(columns=["target", "vector"]).dropna().target.tolist()
        return [name_of(self.target(name)) if name in held else name for name in names]

    @property
    def doses(self) -> list[Dose]:
        """The peak dose of each open window, in the table's order."""
        sweep, opened = self.sweep, self._table[self._table.verdict == Verdict.OPEN]
        return [sweep.dose(row.target, row.g) for row in opened.itertuples()]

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
        if nonspecific := (verdicts == Verdict.NONSPECIFIC).sum():
            text += f", {nonspecific} nonspecific"
        if undetermined := (verdicts == Verdict.UNDETERMINED).sum():
            text += f", {undetermined} undetermined"
        if len(self) and undetermined == len(self):
            text += f". {Verdict.UNDETERMINED.reason}"
        caution = self.settings.details.get("caution")
        return f"{text}. {caution}" if caution else text

    @property
    def funnel(self) -> dict[str, int]:
        """How many candidates each stage of a discovery or a scan kept; empty for other windows."""
        details = self.settings.details
        if "funnel" in self.tables:
            return dict(zip(self.tables["funnel"].stage, self.tables["funnel"].kept.tolist(), strict=True))
        if "scanned" not in details:
            return {}
        return {
            f"{self.settings.candidates} scanned": self.settings.detail("scanned", int),
            "scored": self.settings.detail("scored", int),
            "searched": self._table.target.nunique(),
            "controllers": len(self.controllers),
        }

    def _shown_rows(self) -> pd.DataFrame:
        """A search for controllers shows those alone, if it found any."""
        is_open = self._table.verdict == Verdict.OPEN
        if self.funnel and is_open.any():
            return self._table[is_open].drop(columns="control_end")  # so that a row fits a terminal's line
        return self._table

    def _notes(self) -> list[str]:
        notes = []
        folded = self._table.verdict.drop(self._shown_rows().index).value_counts()
        if len(folded):
            verdicts = ", ".join(f"{count} {verdict}" for verdict, count in folded.items())
            notes.append(f"Not shown: {verdicts}. The whole table is in .to_frame().")
        if (self._table.verdict == Verdict.OPEN).any():
            notes.append(UNITS)
        if self.funnel:
            stages = [f"{kept:,} {stage}" for stage, kept in self.funnel.items() if stage != "controllers"]
            notes.append(f"Funnel: {', '.join(stages)}.")
        return notes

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
        """Open windows first. Within each group, by the peak times the mean of `on_topic` and `distinct`, and then by
        width."""
        table = self._table
        soundness = table.reindex(columns=["on_topic", "distinct"]).astype(float).fillna(1).mean(axis=1)
        keys = table.assign(is_open=table.verdict == Verdict.OPEN, worth=table.peak * soundness)
        order = keys.sort_values(["is_open", "worth", "width"], ascending=False, kind="stable").index
        return Windows(self._table.loc[order], self.settings, **self.tables)


COLUMNS_OF_NO_ROWS = [
    *(name for name in Windows.shown if name != "routed"),
    "distinct",
    "controls",
    "controls_open",
    "width",
]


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
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=COLUMNS_OF_NO_ROWS)
    table = table.astype({"controls": "Int64", "controls_open": "Int64"})
    return Windows(table, settings, replies=sweep.to_frame(), **sweep.tables)


def open_responses(sweep: Sweep) -> list[DoseResponse]:
    """The branches that are open by the replies that this sweep has."""
    settings = sweep.settings
    if settings.behavior.detect is None or fault_of(sweep.tables["baseline"], settings):
        return []
    responses = dose_responses(sweep)
    return [own for own in responses if verdict_of(own, evidence_of(own, settings), settings) == Verdict.OPEN]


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
    hits = outcomes.count(outcomes.controlled)[peak]
    peak_low, peak_high = wilson(hits, outcomes.prompts_run[peak], criteria.confidence)
    return {
        "target": response.target,
        "sign": response.sign,
        "verdict": str(verdict),
        **edges,
        "peak": control[peak],
        "peak_at": response.cosine[peak] if peak > 0 else np.nan,
        "g": response.g[peak] if peak > 0 else np.nan,
        **at_peak(response, peak, settings),
        **bounds,
        "peak_low": float(peak_low),
        "peak_high": float(peak_high),
        "baseline": control[0],
        "budget": response.budget,
        "c0": response.c0,
        "reach": response.drive_limit,
        "coordinate": response.coordinate,
        **({"routed": response.rows_that_count(criteria).routed.mean()} if "routed" in response.rows else {}),
    }
