"""Dose every neuron of some layers: a cheap try for each, then windows for the survivors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.functions import GroupDetector
from tl_window.core.arguments import checked
from tl_window.core.batching import even_batches
from tl_window.core.checks import check_count, check_rows, whole_numbers
from tl_window.core.geometry import signed_dose
from tl_window.core.progress import Progress
from tl_window.core.stats import Floats
from tl_window.core.targets import Neuron, Target, both_signs
from tl_window.jobs.verification import finished, verify
from tl_window.measure.experiments import Experiment
from tl_window.measure.policy import prompt_order
from tl_window.measure.recording import recorded
from tl_window.measure.requests import Request
from tl_window.measure.sweeps import undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows
from tl_window.model.features import neurons_of
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.examples import Example, contrast_replies, examples_of
from tl_window.ranking.margins import MarginRows, finite_gains, margin_rows, on_better_sign
from tl_window.ranking.probes import PROBE_VERSION, best_shares
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike
from tl_window.storage.keys import digest
from tl_window.storage.store import Store


class ScanDose(NamedTuple):
    """A dose that every neuron gets on both signs, and the prompts that it gets it on."""

    g: float
    prompts: list[int]


@checked
def scan(
    subject: Subject,
    behavior: Behavior,
    layers: Layers = None,
    neurons: Iterable[int] | None = None,
    *,
    keep: int = 24,
    probe: bool | None = None,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Windows:
    """Try every neuron of `layers` (or those numbered in `neurons`) on both signs; it needs no contrast prompts.

    With `probe`, a neuron's `score` comes from a dosed teacher-forced pass. If the model shows the behaviour on the
    first contrast list, that is `discover`'s probe; otherwise it is the gain in the first-token margin, in nats. It is
    the default where there are such examples or such a margin. Without it, the score is a neuron's hits in a few short
    replies. The best `keep` per layer that score at all get their windows, and `tables["scanned"]` has every score.
    `controls` and `out` are as for `discover`.
    """
    is_grouped = isinstance(behavior.need_detector(), GroupDetector)
    check_count("keep", keep)
    if probe and behavior.contrast is None:
        behavior.need_margin()
    check_count("controls", controls, least=0)
    band = subject.layers(layers)
    numbers = _checked_numbers(subject, band, neurons)
    prompts_per_dose = len(behavior.prompts) if is_grouped else subject.criteria.scan_prompts
    rows_per_neuron = 2 * len(subject.criteria.scan_multiples) * prompts_per_dose
    widths = [subject.engine.sizes.widths[layer] if numbers is None else len(numbers) for layer in band]
    check_rows(rows_per_neuron * sum(widths))

    features = neurons_of(subject, band)
    chosen = features.table[features.budgets().isfinite().numpy()]
    if numbers is not None:
        chosen = chosen[chosen["index"].isin(numbers)]
    everyone = features.targets(list(chosen.target))
    planned = Experiment.of(
        subject,
        behavior,
        "scan",
        gate,
        cut_loops=True,
        layers=band,
        neurons=numbers,
        keep=keep,
        probe=probe,
        controls=controls,
    )

    with recorded(planned, out) as experiment:
        baseline = experiment.baseline()
        if baseline_fault(undosed_table(baseline, experiment.settings), experiment.settings):
            # No neuron need be tried: the verdict says why.
            return finished(experiment, verify(experiment, baseline, both_signs(everyone[:1]), controls))
        undosed_hits = {each.request.prompt for each in baseline if each.controlled}
        scan_doses = _scan_doses(experiment, undosed_hits, prompts_per_dose)
        score_of = _scoring(experiment, scan_doses, undosed_hits, probe)

        tables = [_score_table([], [])]
        with Progress(f"scanning {len(everyone):,} neurons", len(everyone)) as progress:
            for batch in even_batches(everyone, max(experiment.batch_size // rows_per_neuron, 1)):
                with progress.part(len(batch)):
                    scores = score_of(batch)
                tables.append(_score_table(batch, scores))
                experiment.store.scanned.add(tables[-1])
        scanned = pd.concat(tables, ignore_index=True)

        scoring = scanned[scanned.score > 0]
        survivors = scoring.sort_values("score", ascending=False, kind="stable").groupby("layer").head(keep)
        counted = replace(
            experiment, settings=experiment.settings.with_details(scanned=len(scanned), scored=len(scoring))
        )
        found = verify(counted, baseline, both_signs(features.targets(list(survivors.target))), controls)
        return finished(counted, found, scanned=scanned)


def _checked_numbers(subject: Subject, band: Sequence[int], neurons: Iterable[int] | None) -> list[int] | None:
    if neurons is None:
        return None
    if isinstance(neurons, range) and neurons:
        subject.target(Neuron(band[0], neurons[-1]))  # before a huge range is spelled out
    numbers = whole_numbers("neurons", neurons)
    if not numbers:
        raise ValueError("The range of neurons is empty. Give some, such as range(64), or leave it out for all.")
    for layer in band:
        subject.target(Neuron(layer, numbers[0]))
        subject.target(Neuron(layer, numbers[-1]))
    return numbers


def _scan_doses(experiment: Experiment, undosed_hits: set[int], prompts_per_dose: int) -> list[ScanDose]:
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


def _score_table(targets: Sequence[Target], signed_scores: Sequence[float]) -> pd.DataFrame:
    scores = np.array(signed_scores, float)
    columns = {
        "target": pd.Series([str(target) for target in targets], dtype=str),
        "layer": np.array([target.layer for target in targets], int),
        "sign": np.where(scores >= 0, 1, -1),
        "score": np.abs(scores),
    }
    return pd.DataFrame(columns)


def _scoring(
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
