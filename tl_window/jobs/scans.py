"""Dose every neuron of some layers: a cheap try for each, then windows for the survivors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.functions import GroupDetector
from tl_window.core.arguments import checked
from tl_window.core.batching import even_batches
from tl_window.core.checks import check_count, check_rows, whole_numbers
from tl_window.core.progress import Progress
from tl_window.core.settings import Json
from tl_window.core.targets import Target, both_signs
from tl_window.jobs.scan_scores import scan_doses_for, scorer_for
from tl_window.jobs.verification import finished, verify
from tl_window.measure.experiments import Experiment
from tl_window.measure.recording import recorded
from tl_window.measure.sweeps import undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows
from tl_window.model.features import Among, FeatureSet, candidates
from tl_window.model.subject import Layers, Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

REPLIES_FOR_A_WINDOW = 60  # on one sign, roughly


@checked
def scan(
    subject: Subject,
    behavior: Behavior,
    layers: Layers = None,
    neurons: Iterable[int] | None = None,
    *,
    experts: Layers = None,
    among: Among = None,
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
    In a mixture, `experts` picks some of each layer, and `neurons` counts within each. `among`, `controls` and `out`
    are as for `discover`.
    """
    is_grouped = isinstance(behavior.need_detector(), GroupDetector)
    check_count("keep", keep)
    if probe and behavior.contrast is None:
        behavior.need_margin()
    check_count("controls", controls, least=0)
    features = candidates(subject, layers, among, experts)
    numbers = _checked_numbers(features, neurons)
    prompts_per_dose = len(behavior.prompts) if is_grouped else subject.criteria.scan_prompts
    rows_per_neuron = 2 * len(subject.criteria.scan_multiples) * prompts_per_dose
    check_rows(rows_per_neuron * (len(features) if numbers is None else len(numbers) * len(features.groups)))

    chosen = features.table[features.budgets().isfinite().numpy()]
    if numbers is not None:
        chosen = chosen[chosen["index"].isin(numbers)]
    everyone = features.targets(list(chosen.target))
    details: Json = {"layers": features.layers, "neurons": numbers, "keep": keep, "probe": probe, "controls": controls}
    if experts is not None:
        details["experts"] = whole_numbers("experts", experts)
    planned = Experiment.of(subject, behavior, "scan", gate, cut_loops=True, **details, **features.details)

    # A window costs the progress bar as much as this many tries.
    window_cost = 2 * REPLIES_FOR_A_WINDOW / rows_per_neuron
    most_survivors = min(keep * len(features.layers), len(everyone))
    description = f"scanning {len(everyone):,} {planned.settings.candidates}"
    with (
        recorded(planned, out) as experiment,
        Progress(description, len(everyone) + window_cost * most_survivors) as progress,
    ):
        with progress.part(0):
            baseline = experiment.baseline()
            if baseline_fault(undosed_table(baseline, experiment.settings), experiment.settings):
                # No neuron need be tried: the verdict says why.
                return finished(experiment, verify(experiment, both_signs(everyone[:1]), controls))
            undosed_hits = {each.request.prompt for each in baseline if each.controlled}
            scan_doses = scan_doses_for(experiment, undosed_hits, prompts_per_dose)
            score_of = scorer_for(experiment, scan_doses, undosed_hits, probe)

        tables = [_score_table([], [])]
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
        progress.expect(window_cost * len(survivors))
        with progress.part(window_cost * len(survivors), "finding windows"):
            found = verify(counted, both_signs(features.targets(list(survivors.target))), controls)
            return finished(counted, found, scanned=scanned)


def _checked_numbers(features: FeatureSet, neurons: Iterable[int] | None) -> list[int] | None:
    if neurons is None:
        return None
    if isinstance(neurons, range) and neurons:
        features.check_index(neurons[-1])  # before a huge range is spelled out
    numbers = whole_numbers("neurons", neurons)
    if not numbers:
        raise ValueError("The range of neurons is empty. Give some, such as range(64), or leave it out for all.")
    features.check_index(numbers[0])
    features.check_index(numbers[-1])
    return numbers


def _score_table(targets: Sequence[Target], signed_scores: Sequence[float]) -> pd.DataFrame:
    scores = np.array(signed_scores, float)
    columns = {
        "target": pd.Series([str(target) for target in targets], dtype=str),
        "layer": np.array([target.layer for target in targets], int),
        "sign": np.where(scores >= 0, 1, -1),
        "score": np.abs(scores),
    }
    return pd.DataFrame(columns)
