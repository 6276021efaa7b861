"""A detector from an instruction alone: the undosed model tells whether a reply was written to follow it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.functions import BatchDetector, Instructed, name_of
from tl_window.behaviors.questions import with_and_without
from tl_window.core.prompts import Prompt, text_of, with_instruction, without_instruction
from tl_window.core.replies import answer_of
from tl_window.core.stats import Floats
from tl_window.core.wording import worded
from tl_window.engine import Row
from tl_window.model.likelihoods import forced, log_probs
from tl_window.model.subject import Subject

OPENING_TOKENS = 12  # only these are read, if they hold most of the evidence when the model is asked
# Above 1, because a plain ratio also favours an odd reply that is merely less unlikely after the instruction.
TOLD_WEIGHT = 1.25
SEPARATED_SHARE = 0.75  # of the contrast replies, that must fall on their own side of the threshold


@dataclass(frozen=True)
class _Evidence:
    """1.25 log p(opening | prompt and instruction) − log p(opening | prompt), for the openings of replies."""

    subject: Subject
    instruction: str
    system: str | None

    def by_length(self, prompts: Sequence[Prompt], replies: Sequence[str], most_tokens: int) -> list[Floats]:
        """For each reply, the nats of each of its openings; a single 0 for an empty reply."""
        subject, rows = self.subject, []
        plain = [without_instruction(prompt, self.instruction) for prompt in prompts]
        told = [with_instruction(prompt, self.instruction) for prompt in plain]
        sides = (subject.encode(own, most_tokens, self.system) for own in (told, plain))
        for after_told, after_plain, reply in zip(*sides, replies, strict=True):
            tokens = subject.engine.tokenizer.encode_reply(after_plain, reply)[:most_tokens]
            rows.append([forced(after_told, tokens), forced(after_plain, tokens)] if tokens else [])
        found = iter(log_probs(subject, [row for pair in rows for row in pair], "reading replies"))
        return [np.cumsum(TOLD_WEIGHT * next(found) - next(found)) if pair else np.zeros(1) for pair in rows]


def with_own_detector(subject: Subject, behavior: Behavior) -> Behavior:
    """The behaviour, with this model's likelihood ratio where its detector stands for that."""
    if not isinstance(behavior.detect, Instructed):
        return behavior
    if formatted := list(filter(subject.engine.tokenizer.is_formatted, behavior.prompts)):
        raise ValueError(
            f"The prompt {text_of(formatted[0])[:40]!r} is already in the model's format, so no instruction can be "
            "added to it. Give plain text or chat messages."
        )
    evidence = _Evidence(subject, behavior.detect.instruction, behavior.system)
    tokens, threshold = _set_on_contrast(evidence, behavior.horizon)

    def detect(prompts: list[Prompt], replies: list[str]) -> list[bool]:
        return [bool(nats.max() > threshold) for nats in evidence.by_length(prompts, replies, tokens)]

    detect.__name__ = f"{name_of(behavior.detect)} over {threshold:.1f} nats in {tokens} tokens"
    return behavior.but(detect=BatchDetector(detect))


def _set_on_contrast(evidence: _Evidence, horizon: int) -> tuple[int, float]:
    """How many tokens to read, and the nats above which a reply hits, from the model's own replies to plain questions
    with and without the instruction."""
    subject, criteria = evidence.subject, evidence.subject.criteria
    told, plain = with_and_without(evidence.instruction)
    replies = subject.engine.generate(list(map(Row, subject.encode(told + plain, horizon, evidence.system))), horizon)
    answers = [answer_of(reply.text) or "" for reply in replies]
    nats = evidence.by_length(plain + plain, answers, horizon)

    def within(tokens: int) -> list[Floats]:
        return np.split(np.array([own[:tokens].max() for own in nats]), 2)

    opening = min(OPENING_TOKENS, horizon)
    early, in_all = (np.median(within(tokens)[0]) for tokens in (opening, horizon))
    tokens = opening if early >= max(in_all / 2, criteria.instruction_nats) else horizon
    with_it, without_it = within(tokens)
    usual = float(np.median(with_it))
    threshold = criteria.instruction_share * usual
    separated = np.mean([*(with_it > threshold), *(without_it <= threshold)])
    if usual < criteria.instruction_nats or separated < SEPARATED_SHARE:
        raise ValueError(
            f"This model does not follow {evidence.instruction!r}: it hardly changes its replies, such as "
            f"{answers[0][:80]!r}. Reword the instruction, use a larger model, or "
            f"{worded('lengthen the horizon if the behaviour shows late', 'write a .toml file with a longer horizon')}."
        )
    return tokens, threshold
