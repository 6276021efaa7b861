"""Dose every neuron of some layers: a cheap trial for each, then windows for the survivors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pandas as pd

from tl_window.behaviors.behavior import Behavior, GroupDetector, detect_all
from tl_window.core.checks import check_count, check_rows
from tl_window.core.doses import Dose, Neuron, as_target
from tl_window.core.geometry import dose_at
from tl_window.jobs.discovery import verify
from tl_window.measure.experiments import Lab, Trial, controlled
from tl_window.measure.search import prompt_order
from tl_window.measure.sweeps import sweeping
from tl_window.measure.verdicts import Windows, baseline_fault
from tl_window.model.subject import Subject
from tl_window.ranking.margins import Question, questions
from tl_window.ranking.rankers import finite_gains
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike
from tl_window.storage.store import Record

DOSES = (1.0, 1.5)  # as multiples of the expected trigger
PROMPTS_PER_DOSE = 2
Plan = list[tuple[float, list[int]]]  # doses, each with the prompts that try it


def scan(
    subject: Subject,
    behavior: Behavior,
    layers: int | Iterable[int] | None = None,
    neurons: Iterable[int] | None = None,
    *,
    keep: int = 24,
    probe: bool | None = None,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Windows:
    """Try every neuron of `layers` (or those numbered in `neurons`) on both signs; it needs no contrast prompts.

    With `probe`, which is the default for a first-token margin, a neuron's `score` is its gain in that margin, in
    nats. Otherwise it is its hits in a few short rollouts. The best `keep` per layer that score at all get their
    windows, and `tables["scanned"]` has every score. `controls` and `out` are as for `discover`.
    """
    behavior.need("detect")
    check_count("keep", keep)
    check_count("controls", controls, least=0)
    band, widths = subject.layers(layers), subject.engine.lens.widths
    if isinstance(neurons, range) and neurons:
        subject.target(Neuron(band[0], neurons[-1]))  # before a huge range is spelled out
    numbers = None if neurons is None else sorted({int(number) for number in neurons})
    if numbers == []:
        raise ValueError("The range of neurons is empty. Give some, such as range(64), or leave it out for all.")
    for layer in band:
        for number in (numbers[0], numbers[-1]) if numbers else ():
            subject.target(Neuron(layer, number))
    probe = bool(behavior.margin and behavior.margin.first_token) if probe is None else probe
    asked = questions(subject, behavior, first_token=True) if probe else []
    per_dose = len(behavior.prompts) if isinstance(behavior.detect, GroupDetector) else PROMPTS_PER_DOSE
    check_rows(2 * len(DOSES) * per_dose * sum(len(numbers or range(widths[layer])) for layer in band))

    everyone = [Neuron(layer, index) for layer in band for index in numbers or range(widths[layer])]
    writing = {layer: subject.budgets(layer).isfinite().tolist() for layer in band}
    jobs = {str(neuron): neuron for neuron in everyone if writing[neuron.layer][neuron.index]}
    lab = Lab(subject, behavior, gate, give_up=True)
    meta = lab.settings("scan", layers=band, neurons=numbers, keep=keep, probe=probe, controls=controls)
    with sweeping(lab, meta, out) as sweeper:
        baseline = sweeper.undosed()
        if baseline_fault(baseline, behavior.level, subject.criteria):  # no neuron need be tried: the verdict says why
            return verify(sweeper, list(jobs.values())[:1], meta)
        hit = set(baseline.prompt_index[controlled(baseline)])
        order = sorted(prompt_order(len(lab.ids), 0, subject.criteria.seed), key=hit.__contains__)
        cosines = [min(behavior.expected_trigger * multiple, 0.8) for multiple in DOSES]
        plan = [
            (float(dose_at(c)), sorted({order[(i * per_dose + j) % len(order)] for j in range(per_dose)}))
            for i, c in enumerate(cosines)
        ]
        work: Callable[[list[Neuron]], list[Record]] = (
            partial(_probe, subject, asked, plan) if probe else partial(_roll_out, lab, plan, hit)
        )

        size = max(subject.engine.batch_rows // (2 * len(DOSES) * per_dose), 1)
        sweeper.other_work["scanned"] = partial(_scores, jobs, sweeper.journal.done)
        sweeper.journal.complete(jobs, work, size, f"scanning {len(jobs):,} neurons")
        scanned = _scores(jobs, sweeper.journal.done)
        best = (
            scanned[scanned.score > 0].sort_values("score", ascending=False, kind="stable").groupby("layer").head(keep)
        )
        counts = {"scanned": len(jobs), "scored": int((scanned.score > 0).sum())}
        return verify(sweeper, [as_target(name) for name in best.target], meta | counts, scanned=scanned)


def _scores(jobs: dict[str, Neuron], done: dict[str, Record]) -> pd.DataFrame:
    rows = [{"target": name, "layer": neuron.layer, **done[name]} for name, neuron in jobs.items() if name in done]
    return pd.DataFrame(rows, columns=["target", "layer", "sign", "score"])


def _probe(subject: Subject, asked: Sequence[Question], plan: Plan, neurons: list[Neuron]) -> list[Record]:
    by_dose = [finite_gains(subject, [asked[i] for i in prompts], neurons, g) for g, prompts in plan]
    gains = [sum(own) / len(own) for own in zip(*by_dose, strict=True)]
    return [{"sign": 1 if gain >= 0 else -1, "score": abs(gain)} for gain in gains]


def _roll_out(lab: Lab, plan: Plan, undosed_hits: set[int], neurons: list[Neuron]) -> list[Record]:
    """Each neuron's coherent hits on its better sign. Only hits are sent to the gate."""
    groups = [
        ((neuron, sign), [Trial(i, (Dose(neuron, sign * g, lab.subject.mode_for(neuron)),)) for i in prompts])
        for neuron in neurons
        for sign in (1, -1)
        for g, prompts in plan
    ]
    records, leads = iter(lab.roll([trial for _, trials in groups for trial in trials])), []
    for branch, trials in groups:
        own = [next(records) for _ in trials]
        hits = detect_all(
            lab.behavior.detect, [lab.behavior.prompts[t.prompt] for t in trials], [r["reply"] for r in own]
        )
        leads += [
            (branch, t, r) for t, r, hit in zip(trials, own, hits, strict=True) if hit and t.prompt not in undosed_hits
        ]
    scores = {(neuron, sign): 0.0 for neuron in neurons for sign in (1, -1)}
    for (branch, _, _), record in zip(
        leads, lab.judge([t for _, t, _ in leads], [r for _, _, r in leads]), strict=True
    ):
        scores[branch] += bool(record["coherent"])
    signs = [1 if scores[neuron, 1] >= scores[neuron, -1] else -1 for neuron in neurons]
    return [{"sign": sign, "score": scores[neuron, sign]} for neuron, sign in zip(neurons, signs, strict=True)]
