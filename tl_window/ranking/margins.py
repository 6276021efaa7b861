"""A behaviour's margin, from teacher-forced passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.core.doses import Dose
from tl_window.core.prompts import Prompt, text_of
from tl_window.core.replies import Tokens
from tl_window.core.stats import Floats
from tl_window.core.targets import Target
from tl_window.engine import Edit, ForcedBatch, Readout, Row
from tl_window.model.subject import Subject


class Answer(NamedTuple):
    """The alternative numbered `number` on the target's `side` (0) or the default's (1)."""

    tokens: Tokens
    side: int
    number: int


class AnswerToken(NamedTuple):
    """What one read counts toward: `weight` times the log-probability of `token` is a term of an answer's."""

    token: int
    side: int
    number: int
    weight: float


@dataclass(frozen=True)
class MarginRows:
    """The rows that give one prompt's margin, and the token to look up at each of their reads."""

    rows: tuple[Row, ...]
    reads: tuple[AnswerToken, ...]

    @property
    def key(self) -> object:
        """What determines the margin, for a store."""
        return [row.tokens for row in self.rows], self.reads

    def under(self, edits: tuple[Edit, ...]) -> "MarginRows":
        return MarginRows(tuple(replace(row, edits=edits) for row in self.rows), self.reads)


def margin_rows(
    subject: Subject, behavior: Behavior, *, first_token: bool = False, after: Sequence[Tokens] | None = None
) -> list[MarginRows]:
    """The rows for each prompt. `after` forces some reply tokens on each, and reads the margin after them."""
    margin = behavior.need_margin()
    if first_token:
        margin = replace(margin, first_token=True)
    found = []
    for prompt, before in zip(behavior.prompts, after or [()] * len(behavior.prompts), strict=True):
        (ids,) = subject.encode([prompt], system=behavior.system)
        answers = _answers(subject, margin, prompt, ids)
        longest = max(len(answer.tokens) for answer in answers)
        subject.engine.tokenizer.check_room(prompt, ids, len(before) + longest)
        rows, reads = [], []
        for opening, served in _by_shared_opening(answers).items():
            steps = [len(before) + step for answer in served for step in range(len(answer.tokens))]
            rows.append(Row(ids, opening=before + opening, reads=tuple(steps)))
            for answer in served:
                weight = 1 / len(answer.tokens) if margin.normalize else 1.0
                reads += [AnswerToken(token, answer.side, answer.number, weight) for token in answer.tokens]
        found.append(MarginRows(tuple(rows), tuple(reads)))
    return found


def _answers(subject: Subject, margin: Margin, prompt: Prompt, ids: Tokens) -> list[Answer]:
    texts, tokenizer = margin.answers(prompt), subject.engine.tokenizer
    target, default = ({tokenizer.encode_reply(ids, text) for text in side} for side in texts)
    if not (target and default) or () in target | default:
        raise ValueError(
            f"The margin's strings {texts} tokenise to nothing. Give each side at least one non-empty string."
        )
    if margin.first_token:
        target, default = (set(map(tokenizer.first_token, side)) for side in (target, default))
        target, default = target - default, default - target
    if not (target and default) or target == default:
        raise ValueError(
            f"For {text_of(prompt)[:40]!r}, the margin's strings {texts} have the same "
            f"{'first token' if margin.first_token else 'tokens'}. Choose strings that differ there."
        )
    answers = []
    for side, alternatives in enumerate((target, default)):
        # An answer that continues another is already counted in that one's probability.
        shortest = [own for own in alternatives if not any(own[:n] in alternatives for n in range(len(own)))]
        answers += [Answer(tokens, side, number) for number, tokens in enumerate(sorted(shortest))]
    return answers


def _by_shared_opening(answers: Sequence[Answer]) -> dict[Tokens, list[Answer]]:
    """The tokens to force, each with the answers that it serves. An answer needs all but its last token forced."""
    served: dict[Tokens, list[Answer]] = {}
    for answer in sorted(answers, key=lambda answer: -len(answer.tokens)):
        needed = answer.tokens[:-1]
        opening = next((longer for longer in served if longer[: len(needed)] == needed), needed)
        served.setdefault(opening, []).append(answer)
    return served


def margins(readout: Readout, prompts: Sequence[MarginRows]) -> Float[Tensor, "prompt"]:
    """Each prompt's margin, in nats, from the pass over their rows."""
    reads = [read for prompt in prompts for read in prompt.reads]
    log_probs = readout.log_probs([read.token for read in reads])
    places = [(i, read.side, read.number) for i, prompt in enumerate(prompts) for read in prompt.reads]
    index = torch.tensor(places, device=log_probs.device).unbind(-1)
    terms = log_probs * log_probs.new_tensor([read.weight for read in reads])

    no_answers = log_probs.new_full((len(prompts), 2, max(read.number for read in reads) + 1), -1e9)
    by_answer = no_answers.index_put(index, log_probs.new_zeros(())).index_put(index, terms, accumulate=True)
    target, default = by_answer.logsumexp(-1).unbind(-1)
    return target - default


def dosed_margins(subject: Subject, prompts: Sequence[MarginRows], doses: Sequence[Sequence[Dose]]) -> Floats:
    """The mean margin over the prompts, under each set of doses."""
    return mean_margins(subject, [[prompt.under(edits) for prompt in prompts] for edits in map(subject.edits, doses)])


def mean_margins(subject: Subject, groups: Sequence[Sequence[MarginRows]]) -> Floats:
    """The mean margin of each of some groups of equally many prompts."""
    cases = [prompt for group in groups for prompt in group]

    def read(batch: ForcedBatch) -> list[float]:
        return margins(batch.run(), cases[batch.part]).tolist()

    batches = subject.engine.teacher_force([case.rows for case in cases], read, "reading margins")
    return np.reshape([margin for batch in batches for margin in batch], (len(groups), -1)).mean(1)


def finite_gains(subject: Subject, prompts: Sequence[MarginRows], targets: Sequence[Target], g: float) -> Floats:
    """`[target sign]`: by how many nats a dose of +g, and one of −g, raises the margin; 0 where it does not."""
    doses = [[subject.dose(target, sign * g)] for target in targets for sign in (1, -1)]
    found = dosed_margins(subject, prompts, [[], *doses])
    gains = np.nan_to_num(found[1:] - found[0]).clip(min=0)
    return rearrange(gains, "(target sign) -> target sign", sign=2)


def on_better_sign(gains: Floats) -> list[float]:
    """The larger of each target's gains `[target sign]`, negative if it is that of −v."""
    plus, minus = gains.T
    return np.where(plus >= minus, plus, -minus).tolist()


def after_each_step(
    subject: Subject, behavior: Behavior, steps: int, doses: Sequence[Dose] = ()
) -> list[list[MarginRows]]:
    """The rows for the first-token margin after 0, 1, … tokens of the model's own reply under `doses`."""
    behavior.need_margin()
    rows = [Row(ids, subject.edits(doses)) for ids in subject.encode(behavior.prompts, steps, behavior.system)]
    replies = subject.engine.generate(rows, steps)
    return [
        margin_rows(subject, behavior, first_token=True, after=[reply.tokens[:step] for reply in replies])
        for step in range(steps)
    ]
