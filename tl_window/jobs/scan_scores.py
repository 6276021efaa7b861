"""The cheap try that a scan gives each neuron: a probe, or a few short replies."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tl_window.core.geometry import signed_dose
from tl_window.core.stats import Floats
from tl_window.core.targets import Target, both_signs
from tl_window.measure.experiments import Experiment
from tl_window.measure.policy import prompt_order
from tl_window.measure.requests import Request
from tl_window.model.subject import Subject
from tl_window.ranking.examples import Example, contrast_replies, examples_of
from tl_window.ranking.margins import MarginRows, finite_gains, margin_rows, on_better_sign
from tl_window.ranking.probes import PROBE_VERSION, best_shares
from tl_window.storage.keys import digest
from tl_window.storage.store import Store


class ScanDose(NamedTuple):
    """A dose that every neuron gets on both signs, and the prompts that it gets it on."""

    g: float
    prompts: list[int]


def scan_doses_for(experiment: Experiment, undosed_hits: set[int], prompts_per_dose: int) -> list[ScanDose]:
    """Each dose takes the next few prompts. Those that hit undosed tell the least, and come last."""
    criteria = experiment.subject.criteria
    shuffled = prompt_order(len(experiment.prompt_ids), 1, criteria)
    order = sorted(shuffled, key=lambda prompt: prompt in undosed_hits)
    scan_doses = []
    for i, multiple in enumerate(criteria.scan_multiples):
        cosine = min(experiment.behavior.expected_trigger * multiple, criteria.scan_max_cosine)
        places = range(i * prompts_per_dose, (i + 1) * prompts_per_dose)
        scan_doses.append(ScanDose(signed_dose(cosine, 1), sorted({order[place % len(order)] for place in places})))
    return scan_doses


def scorer_for(
    experiment: Experiment, scan_doses: Sequence[ScanDose], undosed_hits: set[int], probe: bool | None
) -> Callable[[Sequence[Target]], list[float]]:
    """What gives each target's score on its better sign, negative for −v."""
    subject, behavior = experiment.subject, experiment.behavior
    if probe is not False and behavior.contrast is not None:
        replies = contrast_replies(experiment)
        if replies.is_shown and (examples := examples_of(subject, behavior, replies)[:1]):
            margins = margin_rows(subject, behavior)[:1] if behavior.margin else []
            asked = [(own.prompt, own.tokens) for own in examples], [own.key for own in margins], scan_doses
            return partial(_remembered, experiment, asked, partial(_shares, subject, examples, margins, scan_doses))
    if probe or (probe is None and behavior.margin is not None and behavior.margin.first_token):
        margins = margin_rows(subject, behavior, first_token=True)
        asked = [], [own.key for own in margins], scan_doses
        return partial(_remembered, experiment, asked, partial(_margin_gains, subject, margins, scan_doses))
    return partial(_coherent_hits, experiment, scan_doses, undosed_hits)


def _remembered(
    experiment: Experiment, asked: object, gains: Callable[[Sequence[Target]], Floats], targets: Sequence[Target]
) -> list[float]:
    """A probe's `gains` `[target sign]` on the better sign. The store keeps them under what was `asked`."""
    store, probe_key = experiment.store, digest("probe", PROBE_VERSION, experiment.keys.hooks, asked)
    keys = [digest(probe_key, target.key, experiment.subject.mode_for(target)) for target in targets]

    def scores(numbers: Sequence[int]) -> list[float]:
        return on_better_sign(gains([targets[i] for i in numbers]))

    return store.scores(keys, lambda missing: store.processes.in_shares(scores, missing))


def _shares(
    subject: Subject,
    examples: Sequence[Example],
    margins: Sequence[MarginRows],
    scan_doses: Sequence[ScanDose],
    targets: Sequence[Target],
) -> Floats:
    return np.max([best_shares(subject, examples, margins, targets, dose.g) for dose in scan_doses], axis=0)


def _margin_gains(
    subject: Subject, margins: Sequence[MarginRows], scan_doses: Sequence[ScanDose], targets: Sequence[Target]
) -> Floats:
    by_dose = [finite_gains(subject, [margins[i] for i in dose.prompts], targets, dose.g) for dose in scan_doses]
    return np.mean(by_dose, axis=0)


def _coherent_hits(
    experiment: Experiment, scan_doses: Sequence[ScanDose], undosed_hits: set[int], targets: Sequence[Target]
) -> list[float]:
    """Each target's coherent hits on its better sign, negative for −v. Only hits are sent to the gate."""
    if not experiment.store.lasts:  # no later call could use these replies, and a whole model's would fill the memory
        experiment = replace(experiment, store=Store(experiment.store.processes))
    branch_of = {
        Request(prompt, (experiment.dose(branch.target, branch.sign * dose.g),)): branch
        for branch in both_signs(targets)
        for dose in scan_doses
        for prompt in dose.prompts
    }
    passed = experiment.controlled(list(branch_of), "trying neurons")
    new_hits = (request for request, is_hit in zip(branch_of, passed, strict=True) if is_hit)
    counts = Counter(branch_of[request] for request in new_hits if request.prompt not in undosed_hits)
    return on_better_sign(np.array([[counts[branch] for branch in both_signs([target])] for target in targets], float))
