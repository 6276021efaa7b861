"""Dose matched random neurons at an open window's own doses, to see whether any disturbance would do as well."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil, log
from typing import NamedTuple

import pandas as pd

from tl_window.core.progress import Progress
from tl_window.core.targets import Target
from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import Request
from tl_window.measure.responses import DoseResponse, dose_responses
from tl_window.measure.sweeps import CONTROL_REPLIES, Sweep
from tl_window.measure.tables import reply_table
from tl_window.measure.topics import with_topicality
from tl_window.measure.verdicts import peak_dose
from tl_window.measure.window_tables import open_responses
from tl_window.model.peers import matched_controls, peers_of
from tl_window.model.subject import Subject

FIRST_REPLIES = 12  # the fewest that the controls give at a dose
SHARED_BUDGETS = 1.25  # targets of one layer or expert whose budgets are within this factor have the same controls
PLAINLY_SHOWN = 2  # times the limit: controls that show this much in their first replies need no more
LARGER_PANEL = 4  # times as many controls must agree before a window that they match at its peak stays open


class _ControlRun(NamedTuple):
    """The first `n_controls` of one branch at one of its doses, on every prompt each or on a share of them."""

    response: DoseResponse
    dose: int
    n_controls: int
    in_full: bool


def examined(experiment: Experiment, sweep: Sweep, targets: Sequence[Target], n_controls: int) -> Sweep:
    """The sweep with what its open windows need besides: the topicality of their hits, and their controls."""
    opened = open_responses(sweep)
    if not opened:
        return sweep
    peaks = [(own.target, own.g[peak_dose(own, experiment.settings.criteria)]) for own in opened]
    with Progress("examining windows", 1 + n_controls) as progress:
        with progress.part(1):
            sweep = with_topicality(experiment, sweep, peaks)
        with progress.part(n_controls):
            return _with_controls(experiment, sweep, opened, targets, n_controls) if n_controls else sweep


def _with_controls(
    experiment: Experiment, sweep: Sweep, opened: Sequence[DoseResponse], targets: Sequence[Target], n: int
) -> Sweep:
    """The sweep with the replies of `n` controls for each branch that would be open.

    They try its peak dose, and its other doses only if they show the behaviour there.
    """
    level, criteria = experiment.behavior.level, experiment.settings.criteria
    by_name = {str(target): target for target in targets}
    controls = _shared_controls(
        experiment.subject, [by_name[own.target] for own in opened], LARGER_PANEL * n, avoid=targets
    )
    branches = {(own.target, own.sign) for own in opened}

    def extended(runs: Sequence[_ControlRun], so_far: Sweep) -> Sweep:
        asked = [(run, request) for run in runs for request in _requests(experiment, run, by_name, controls)]
        if not asked:
            return so_far
        replies = pd.concat([so_far.tables.get(CONTROL_REPLIES), _replies(experiment, asked)])
        return so_far.with_tables(control_replies=replies.drop_duplicates(["target", "g", "control", "prompt_index"]))

    def window_doses(so_far: Sweep) -> list[tuple[DoseResponse, int]]:
        responses = [own for own in dose_responses(so_far) if (own.target, own.sign) in branches]
        return [(own, dose) for own in responses for dose in own.window_doses(level, criteria)]

    for at_peak in (True, False):
        first = [
            _ControlRun(own, dose, n, in_full=experiment.settings.behavior.group_detector)
            for own, dose in window_doses(sweep)
            if (dose == peak_dose(own, criteria)) == at_peak and not own.is_specific(level, criteria)
        ]
        sweep = extended(first, sweep)
        in_doubt = [
            _ControlRun(own, dose, n, in_full=True)
            for own, dose in window_doses(sweep)
            if 0 < own.share_by_controls[dose] <= PLAINLY_SHOWN * criteria.control_share
        ]
        sweep = extended(in_doubt, sweep)
    # Among many doses, a few neurons will be quiet at one by chance.
    exceptions = [
        _ControlRun(own, dose, LARGER_PANEL * n, in_full=True)
        for own, dose in window_doses(sweep)
        if own.share_by_controls[dose] <= criteria.control_share < own.share_by_controls[peak_dose(own, criteria)]
    ]
    return extended(exceptions, sweep)


def _shared_controls(
    subject: Subject, opened: Sequence[Target], n: int, avoid: Sequence[Target]
) -> dict[Target, Sequence[Target]]:
    controls: dict[Target, Sequence[Target]] = {}
    for target in opened:
        alike = [
            other
            for other in controls
            if peers_of(subject, target) is not None
            and peers_of(subject, other) == peers_of(subject, target)
            and abs(log(subject.budget(other) / subject.budget(target))) <= log(SHARED_BUDGETS)
        ]
        controls[target] = controls[alike[0]] if alike else matched_controls(subject, target, n, avoid)
    return controls


def _requests(
    experiment: Experiment, run: _ControlRun, by_name: Mapping[str, Target], controls: Mapping[Target, Sequence[Target]]
) -> Iterator[Request]:
    """The controls take turns on the prompts, so that each prompt counts equally."""
    target, n_prompts = by_name[run.response.target], len(experiment.prompt_ids)
    own, given = controls[target][: run.n_controls], experiment.dose(target, run.response.g[run.dose])
    turns = len(own) if run.in_full else min(ceil(FIRST_REPLIES / n_prompts), len(own))
    for turn in range(turns):
        for prompt in range(n_prompts):
            yield Request(prompt, (replace(given, target=own[(prompt + turn) % len(own)]),))


def _replies(experiment: Experiment, asked: Sequence[tuple[_ControlRun, Request]]) -> pd.DataFrame:
    """Hits count even in collapsed replies, so the gate is spared."""
    scored = experiment.run([request for _, request in asked], "dosing random controls", gated=False)
    labels = [(run.response.target, run.response.g[run.dose], str(request.doses[0].target)) for run, request in asked]
    return reply_table(scored, experiment.behavior.prompts, pd.DataFrame(labels, columns=["target", "g", "control"]))
