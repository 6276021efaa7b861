"""A behaviour's margin, from teacher-forced passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.core.doses import Dose
from tl_window.core.prompts import Prompt, text_of
from tl_window.core.stats import Floats
from tl_window.engine.rows import Row, Write
from tl_window.model.subject import Subject

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Question:
    """The rows that give one prompt's margin. Each read belongs to an answer: (token, side, answer, weight)."""

    rows: tuple[Row, ...]
    reads: tuple[tuple[int, int, int, float], ...]

    def under(self, writes: tuple[Write, ...]) -> "Question":
        return Question(tuple(replace(row, writes=writes) for row in self.rows), self.reads)


def _answers(subject: Subject, margin: Margin, prompt: Prompt) -> list[list[Tokens]]:
    """The target's answers and the default's, as tokens."""
    texts = margin.answers(prompt)
    sides = [
        {subject.engine.codec.encode(text)[: 1 if margin.first_token else None] for text in side} for side in texts
    ]
    if not all(sides) or any(() in side for side in sides):
        raise ValueError(
            f"The margin's strings {texts} tokenise to nothing. Give each side at least one non-empty string."
        )
    if margin.first_token:
        sides = [sides[0] - sides[1], sides[1] - sides[0]]
    if not all(sides) or sides[0] == sides[1]:
        raise ValueError(
            f"For {text_of(prompt)[:40]!r}, the margin's strings {texts} have the same "
            f"{'first token' if margin.first_token else 'tokens'}. Choose strings that differ there."
        )
    # An answer that continues another is already counted in that one's probability.
    return [sorted(a for a in side if not any(a[:n] in side for n in range(len(a)))) for side in sides]


def questions(
    subject: Subject, behavior: Behavior, *, first_token: bool = False, after: Sequence[Tokens] | None = None
) -> list[Question]:
    """A question for each prompt. `after` forces some reply tokens on each, and reads the margin after them."""
    margin: Margin = behavior.need("margin")
    margin = replace(margin, first_token=True) if first_token else margin
    found = []
    for prompt, before in zip(behavior.prompts, after or [()] * len(behavior.prompts), strict=True):
        answers = [
            (a, side, i) for side, group in enumerate(_answers(subject, margin, prompt)) for i, a in enumerate(group)
        ]
        (ids,) = subject.encode([prompt], len(before) + max(len(a) for a, _, _ in answers), behavior.system)
        hosts: dict[Tokens, list[tuple[Tokens, int, int]]] = {}  # one row serves every answer that it begins with
        for answer in sorted(answers, key=lambda answer: -len(answer[0])):
            fed = answer[0][:-1]
            hosts.setdefault(next((host for host in hosts if host[: len(fed)] == fed), fed), []).append(answer)
        rows = [
            Row(ids, (), before + host, tuple(len(before) + step for a, _, _ in served for step in range(len(a))))
            for host, served in hosts.items()
        ]
        reads = [
            (token, side, i, 1 / len(a) if margin.normalize else 1.0)
            for served in hosts.values()
            for a, side, i in served
            for token in a
        ]
        found.append(Question(tuple(rows), tuple(reads)))
    return found


def margins(subject: Subject, asked: Sequence[Question]) -> Float[Tensor, "question"]:
    """Each question's margin, in nats, from one batch."""
    table = [(q, *read) for q, question in enumerate(asked) for read in question.reads]
    number, tokens, side, answer, weight = zip(*table, strict=True)
    logp = subject.engine.forward([row for question in asked for row in question.rows]).log_probs(tokens)
    index = tuple(torch.tensor(x, device=logp.device) for x in (number, side, answer))
    totals = logp.new_full((len(asked), 2, max(answer) + 1), -1e9).index_put(index, logp.new_zeros(()))
    target, default = totals.index_put(index, logp * logp.new_tensor(weight), accumulate=True).logsumexp(-1).unbind(-1)
    return target - default


def dosed_margins(subject: Subject, asked: Sequence[Question], doses: Sequence[Sequence[Dose]]) -> Floats:
    """The mean margin over the questions, under each set of doses."""
    cases = [question.under(writes) for writes in map(subject.writes, doses) for question in asked]
    work = torch.no_grad()(lambda part: margins(subject, cases[part]).tolist())
    found = [
        m for batch in subject.engine.batches([case.rows for case in cases], work, "reading margins") for m in batch
    ]
    return np.reshape(found, (len(doses), len(asked))).mean(1)


def after_each_step(
    subject: Subject, behavior: Behavior, steps: int, doses: Sequence[Dose] = ()
) -> list[list[Question]]:
    """First-token questions after 0, 1, … tokens of the model's own reply under `doses`."""
    behavior.need("margin")
    rows = [Row(ids, subject.writes(doses)) for ids in subject.encode(behavior.prompts, steps, behavior.system)]
    replies = [tuple(rollout.tokens) for rollout in subject.engine.rollout(rows, steps)]
    return [
        questions(subject, behavior, first_token=True, after=[reply[:n] for reply in replies]) for n in range(steps)
    ]
