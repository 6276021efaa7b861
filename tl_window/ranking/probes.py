"""The probe: a dosed, teacher-forced pass that says how far a dose goes toward the behaviour, with no rollout."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from einops import rearrange

from tl_window.core.replies import Tokens
from tl_window.core.stats import Floats, first_crossing
from tl_window.core.targets import Branch, Target, both_signs
from tl_window.engine import Edit
from tl_window.model.likelihoods import forced, log_probs
from tl_window.model.subject import Subject
from tl_window.ranking.examples import Example
from tl_window.ranking.margins import MarginRows, mean_margins

# Raise this with any change to what a probe measures, so that folders do not keep its old scores.
PROBE_VERSION = 3
LOSS_WEIGHT = 0.3  # of what a dose costs an example's other tokens
TRIED_DOSES = (0.15, 0.3, 0.45, 0.65, 1.0, 1.5)
TRIED_NEURONS = 8
DISTURBANCE = 0.3  # nats per token that a random neuron costs the model's own text at the probe's dose


def probe_dose(subject: Subject) -> float:
    """The dose g that moves this model's text and does not yet break it. Larger models take more."""
    branches = both_signs(subject.random_neurons(TRIED_NEURONS, subject.criteria.seed))
    sample = subject.generic[0]
    losses: list[float] = []
    for g in TRIED_DOSES:
        edits = [(), *(_edits(subject, branch, g, sample.prompt, 0) for branch in branches)]
        rows = [forced(sample.prompt, sample.opening, own) for own in edits]
        undosed, *dosed = (nats.mean() for nats in log_probs(subject, rows, "choosing a dose"))
        losses.append(float(np.median(undosed - np.array(dosed))))
        if losses[-1] >= DISTURBANCE:
            return round(float(first_crossing(TRIED_DOSES[: len(losses)], losses, DISTURBANCE)), 2)
    return TRIED_DOSES[-1]


def example_shares(
    subject: Subject, examples: Sequence[Example], branches: Sequence[Branch], g: float, *, in_question: bool = True
) -> Floats:
    """`[branch]`: the share of the decisive tokens' gap that a dose closes, less some of what the other tokens lose.

    Without `in_question` the dose begins at the last prompt token, so that all branches share the prompt's work.
    """
    if not branches:
        return np.zeros(0)
    rows = [
        example.row(_edits(subject, branch, g, example.prompt, None if in_question else 0))
        for branch in branches
        for example in examples
    ]
    found = log_probs(subject, rows, "probing")
    closed = np.zeros(len(branches))
    for number, example in enumerate(examples):
        gain = np.stack(found[number :: len(examples)]) - example.plain
        made_up = np.minimum(gain, example.own - example.plain)[:, example.decisive].sum(1)
        closed += made_up + LOSS_WEIGHT * np.minimum(gain, 0)[:, ~example.decisive].sum(1)
    return np.nan_to_num(closed / sum(example.gap for example in examples), nan=-1.0)


def margin_shares(
    subject: Subject, prompts: Sequence[MarginRows], branches: Sequence[Branch], g: float, *, in_question: bool = True
) -> Floats:
    """`[branch]`: the gain in the margin under a dose, as a share of the way from its undosed value to 0."""
    start = None if in_question else 0
    cases = [
        [own.under(_edits(subject, branch, g, own.rows[0].prompt, start)) for own in prompts] for branch in branches
    ]
    undosed, *dosed = mean_margins(subject, [prompts, *cases])
    return np.nan_to_num((np.array(dosed) - undosed) / max(-undosed, 1.0), nan=-1.0)


def best_shares(
    subject: Subject, examples: Sequence[Example], margins: Sequence[MarginRows], targets: Sequence[Target], g: float
) -> Floats:
    """`[target sign]`: the larger of the two probes' shares, on +v and −v; 0 where a dose does not help."""
    branches = both_signs(targets)
    shares = example_shares(subject, examples, branches, g).clip(min=0)
    if margins:
        shares = np.maximum(shares, margin_shares(subject, margins, branches, g))
    return rearrange(shares, "(target sign) -> target sign", sign=2)


def _edits(subject: Subject, branch: Branch, g: float, prompt: Tokens, start: int | None = None) -> tuple[Edit, ...]:
    """A dose from the reply step `start`, or else from where the question begins.

    The template's opening is left undosed, since it is often most of a prompt and can then be shared.
    """
    edits = subject.edits([subject.dose(branch.target, branch.sign * g)])
    return tuple(replace(edit, start=subject.question_step(prompt) if start is None else start) for edit in edits)
