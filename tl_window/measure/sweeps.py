"""A sweep: the scored replies of single targets at signed doses, beside the undosed ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import pandas as pd

from tl_window.behaviors.functions import Detector, GroupDetector
from tl_window.core.directions import Direction
from tl_window.core.doses import Dose, Mode, check_dose
from tl_window.core.geometry import drive
from tl_window.core.settings import Settings
from tl_window.core.targets import Branch, Neuron, Target, TargetLike, Targets, both_signs, expert_of
from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import ScoredReply
from tl_window.measure.tables import rates, reply_table, scores_of
from tl_window.model.activations import drive_limits
from tl_window.model.subject import Subject
from tl_window.scoring.detectors import DetectorScorer
from tl_window.scoring.gates import Gate, gate_without_model
from tl_window.storage.result import Result
from tl_window.storage.vector_cells import as_cell

Coordinate = Literal["nominal", "measured"]
DOSE_COLUMNS = ["target", "g"]
CONTROL_REPLIES = "control_replies"  # a table with the replies of each target's random controls, if any were dosed
UNDOSED = ("", 0.0)  # in those columns
TARGET_COLUMNS = ["target", "layer", "mode", "budget", "c0", "reach_plus", "reach_minus"]


class Sweep(Result, kind="Sweep"):
    """A row per target, dose `g` (in budgets), prompt and `draw`: the `reply`, whether it is a `hit`, and whether it is
    `coherent`. Either is missing where it could not be read. `cosine` is the measured cos θ over the reply.
    Where an expert's activation is dosed, `routed` is the share of the reply's steps that went to that expert.

    `tables["baseline"]` holds the undosed replies, and `tables["targets"]` each target's budget and drive limits,
    and a direction's `vector`.
    """

    how_to_get = "Get one from tw.sweep, or take the .sweep of some windows."
    shown = ("target", "g", "prompt", "reply", "hit", "coherent", "routed")
    unsaved = ("detect",)
    detect: Detector | None = (
        None  # the function that scored it; code is never saved, so a sweep that was read has none
    )

    def scored_by(self, detect: Detector | None) -> "Sweep":
        self.detect = detect
        return self

    def with_tables(self, **tables: pd.DataFrame) -> "Sweep":
        return Sweep(self._table, self.settings, **self.tables | tables).scored_by(self.detect)

    def summary(self) -> str:
        table = self._table
        return f"{table.target.nunique()} target(s), {table.g.nunique()} doses, {len(table):,} replies"

    def rates(self) -> pd.DataFrame:
        """A row per target and dose: the shares of replies that are hit, coherent, and both (`rate`)."""
        return rates(self._table, DOSE_COLUMNS, self.settings.criteria.confidence)

    def cosines_of(self, doses: pd.DataFrame) -> pd.Series:
        """The signed cosine of each row's `target` and `g`, in the coordinate of that target's edges."""
        targets = self.tables["targets"]
        by_measure = [
            row.target
            for row in targets.itertuples()
            if coordinate_of(row.target, row.mode, self.settings) == "measured"
        ]
        measured = doses[DOSE_COLUMNS].join(self._table.groupby(DOSE_COLUMNS).cosine.mean(), on=DOSE_COLUMNS).cosine
        return measured.where(doses.target.isin(by_measure), drive(doses.g))

    def rescore(self, detect: Detector | None = None, *, gate: Gate | None = None) -> "Sweep":
        """The same replies under another detector, or another gate that needs no model: `"paper"` or a function."""
        settings, tables, others = self.settings, [self._table, self.tables["baseline"]], dict(self.tables)
        if detect is not None:
            detector = DetectorScorer(detect)
            tables = [rows.assign(hit=scores_of(rows, detector, DOSE_COLUMNS)) for rows in tables]
            if (controls := others.get(CONTROL_REPLIES)) is not None:
                others[CONTROL_REPLIES] = controls.assign(hit=scores_of(controls, detector, [*DOSE_COLUMNS, "control"]))
            behavior = replace(
                settings.behavior, detect=detector.name, group_detector=isinstance(detect, GroupDetector)
            )
            settings = settings.with_behavior(behavior)
        keeps_default_gate = gate == "default" and settings.gate == "default"
        if gate is not None and not keeps_default_gate:
            scorer = gate_without_model(gate, settings.criteria)
            tables = [rows.assign(coherent=scores_of(rows, scorer, DOSE_COLUMNS)) for rows in tables]
            settings = replace(settings, gate=scorer.name)
        table, others["baseline"] = tables
        return Sweep(table, settings, **others).scored_by(detect or self.detect)

    def dose(self, target: TargetLike, g: float) -> Dose:
        """A dose of one of the targets, given as this sweep gave it."""
        mode = self.dose_mode(target)
        return Dose(self.target(target), g, mode, self.settings.start, positions=self.settings.positions)

    def dose_mode(self, target: TargetLike) -> Mode:
        """How this sweep dosed one of its targets."""
        modes = self.tables["targets"].set_index("target")["mode"]
        if str(target) not in modes:
            raise ValueError(f"This result has no target {target}. It has: {', '.join(modes.index[:10]) or 'none'}.")
        return modes[str(target)]

    def only(self, targets: Sequence[TargetLike]) -> "Sweep":
        """The replies of some of the targets, in that order."""
        known = self.tables["targets"].set_index("target")
        chosen = known.loc[[str(target) for target in targets]].reset_index()
        rows = self._table[self._table.target.isin(chosen.target)]
        part = in_order(rows, self.tables["baseline"], chosen, self.settings).scored_by(self.detect)
        if (controls := self.tables.get(CONTROL_REPLIES)) is None:
            return part
        return part.with_tables(control_replies=controls[controls.target.isin(chosen.target)])


def coordinate_of(target: TargetLike, mode: Mode, settings: Settings) -> Coordinate:
    """A pin's dose varies by token, as does a routing weight, and a post-MLP norm bends the drive: there g says little
    of the cosine."""
    adds_its_write = not settings.calibration.post_norm and expert_of(target) is None
    return "nominal" if mode == "inject" or (mode == "neuron" and adds_its_write) else "measured"


def checked_targets(subject: Subject, targets: Targets, mode: Mode | None, start: int | None) -> list[Target]:
    """Targets that this model has, and that can take a dose of this mode and schedule."""
    found = subject.targets(targets)
    for target in found:
        check_dose(target, 1.0, mode or "inject", start)
    return found


def register_targets(experiment: Experiment, targets: Sequence[Target]) -> pd.DataFrame:
    """The rows of a sweep's `targets` table. The store notes them too, so that it can be read with no model."""
    subject = experiment.subject
    capped = both_signs(target for target in targets if _has_drive_limit(experiment, target))
    limits = dict(zip(capped, drive_limits(subject, capped), strict=True)) if capped else {}
    rows = [
        (
            str(target),
            target.layer,
            experiment.dose(target, 1.0).mode,
            subject.budget(target),
            subject.baseline_cosine(target),
            limits.get(Branch(target, 1), 1.0),
            limits.get(Branch(target, -1), 1.0),
        )
        for target in targets
    ]
    table = pd.DataFrame(rows, columns=TARGET_COLUMNS)
    if any(isinstance(target, Direction) for target in targets):
        table["vector"] = [as_cell(target) if isinstance(target, Direction) else None for target in targets]
    if targets:
        experiment.store.targets.add(table.assign(key=[target.key for target in targets]))
    return table


def _has_drive_limit(experiment: Experiment, target: Target) -> bool:
    """A norm after the MLP caps a neuron's drive, and an expert's activation acts only where it is routed."""
    is_routed = expert_of(target) is not None and experiment.dose(target, 1.0).mode != "inject"
    return is_routed or (experiment.subject.post_norm and isinstance(target, Neuron))


def sweep_table(scored: Sequence[ScoredReply], settings: Settings, labels: Sequence[tuple[str, float]]) -> pd.DataFrame:
    """A row per reply, under its target's name and its dose."""
    columns = pd.DataFrame(labels, columns=DOSE_COLUMNS).astype({"target": str, "g": float})
    return reply_table(scored, settings.behavior.prompts or [], columns)


def undosed_table(baseline: Sequence[ScoredReply], settings: Settings) -> pd.DataFrame:
    return sweep_table(baseline, settings, [UNDOSED] * len(baseline))


def assemble(
    experiment: Experiment,
    baseline: Sequence[ScoredReply],
    dosed: Sequence[ScoredReply],
    targets: pd.DataFrame,
    with_zero: bool = False,
) -> Sweep:
    """The sweep of these replies. `with_zero` repeats the undosed ones under each target."""
    settings = experiment.settings
    undosed = undosed_table(baseline, settings)
    tables = [sweep_table(dosed, settings, [_label(each) for each in dosed])]
    if with_zero:
        tables += [undosed.assign(target=row.target, cosine=row.c0) for row in targets.itertuples()]
    return in_order(pd.concat(tables), undosed, targets, settings).scored_by(experiment.behavior.detect)


def in_order(table: pd.DataFrame, baseline: pd.DataFrame, targets: pd.DataFrame, settings: Settings) -> Sweep:
    """A sweep whose rows go by target, as in `targets`, then by dose and prompt."""
    place = table.target.map({name: i for i, name in enumerate(targets.target)})
    rows = table.assign(place=place).sort_values(["place", "g", "prompt_index"], kind="stable").drop(columns="place")
    return Sweep(rows, settings, baseline=baseline.sort_values("prompt_index", kind="stable"), targets=targets)


def _label(scored: ScoredReply) -> tuple[str, float]:
    (dose,) = scored.request.doses
    assert isinstance(dose, Dose)
    return str(dose.target), dose.g
