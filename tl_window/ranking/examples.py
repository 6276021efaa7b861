"""Examples of a behaviour in the model's own words, each set after a prompt that does not ask for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tl_window.behaviors.behavior import Behavior
from tl_window.core.prompts import Prompt, asked, text_of
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.stats import Flags, Floats
from tl_window.engine import Edit, Row
from tl_window.measure.experiments import Experiment
from tl_window.model.likelihoods import forced, log_probs
from tl_window.model.subject import Subject
from tl_window.scoring.detectors import can_read

MOST_PROMPTS = 16  # of the first contrast list, that get a whole reply
MOST_EXAMPLES = 8
SHORTEST, LONGEST = 8, 32  # an example's tokens; between these it runs to its first hit
ONSETS = (4, 8, 12, 16, 24, 32, 64)  # the lengths at which that hit is looked for
GLANCE_SHARE = 0.5
LOOKALIKES = 3  # plain prompts that are tried as an example's match, besides the one in its own place
DECISIVE_NATS = 1.0


@dataclass(frozen=True)
class Example:
    """The `tokens` that open a reply with the behaviour, and the plain `prompt` that matches that reply's own.

    `own` and `plain` are each token's log-probability after the two prompts.
    """

    prompt: Tokens
    tokens: Tokens
    own: Floats
    plain: Floats

    @cached_property
    def decisive(self) -> Flags:
        """The tokens that the plain prompt makes much less likely."""
        return self.own - self.plain > DECISIVE_NATS

    @property
    def gap(self) -> float:
        """The nats that a dose must make up on those tokens."""
        return float((self.own - self.plain)[self.decisive].sum())

    def glance(self) -> "Example":
        """The shortest opening that holds much of the gap."""
        made_up = np.cumsum((self.own - self.plain) * self.decisive)
        length = int((made_up >= GLANCE_SHARE * self.gap).argmax()) + 1
        return Example(self.prompt, self.tokens[:length], self.own[:length], self.plain[:length])

    def row(self, edits: tuple[Edit, ...] = ()) -> Row:
        return forced(self.prompt, self.tokens, edits)


class ContrastReplies(NamedTuple):
    """The model's replies to the first contrast list, and within how many tokens the detector fires on each; None
    for a miss."""

    with_it: list[Reply]
    onsets: list[int | None]

    @property
    def is_shown(self) -> bool:
        return any(self.onsets)


def first_contrast_prompts(behavior: Behavior) -> list[Prompt]:
    """The prompts from whose replies examples are taken."""
    return behavior.need_contrast()[0][:MOST_PROMPTS]


def contrast_replies(experiment: Experiment) -> ContrastReplies:
    shown = experiment.asking(first_contrast_prompts(experiment.behavior))
    requests = shown.on_every_prompt()
    replies = shown.replies(requests)
    if not experiment.store.processes.on_first(lambda: can_read(shown.behavior.detect, shown.behavior.prompts)):
        return ContrastReplies(replies, [None] * len(replies))
    hits = shown.hits(requests, replies)
    onsets = [len(reply.tokens) if hit else None for reply, hit in zip(replies, hits, strict=True)]
    for length in ONSETS:
        if any(onset and onset > length for onset in onsets):
            hits = shown.hits(requests, [reply.opening(length) for reply in replies])
            onsets = [min(onset, length) if onset and hit else onset for onset, hit in zip(onsets, hits, strict=True)]
    return ContrastReplies(replies, onsets)


def examples_of(subject: Subject, behavior: Behavior, replies: ContrastReplies) -> list[Example]:
    """Examples that have a decisive token, the most typical first. If the detector agrees with some of the first
    list's replies, only those serve."""
    with_it, without_it = behavior.need_contrast()
    usable = [i for i, onset in enumerate(replies.onsets) if onset or not replies.is_shown]
    numbers = [i for i in usable if replies.with_it[i].stop != StopReason.NON_FINITE][:MOST_EXAMPLES]
    groups = []
    for i in numbers:
        (ids,) = subject.encode([with_it[i]], system=behavior.system)
        begun = _begun_reply(subject, behavior, with_it[i])
        tokens = (begun + replies.with_it[i].tokens)[: min(max(replies.onsets[i] or 0, len(begun), SHORTEST), LONGEST)]
        matches = [asked(without_it[j]) for j in _lookalikes(with_it[i], without_it, place=i)]
        prompts = [ids[: len(ids) - len(begun)], *subject.encode(matches, len(tokens), behavior.system)]
        if tokens:
            groups.append((len(begun), [forced(prompt, tokens) for prompt in prompts]))

    found = iter(log_probs(subject, [row for _, rows in groups for row in rows], "reading examples"))
    examples = []
    for n_written, (_, *rows) in groups:
        own, *others = (next(found) for _ in range(1 + len(rows)))
        own[:n_written] = 0  # the user wrote these, so they are wanted however unlikely
        best = int(np.argmax([plain.sum() for plain in others]))
        examples.append(Example(rows[best].prompt, rows[best].opening, own, others[best]))
    decisive = [example for example in examples if example.gap > 0]
    usual_gap = np.median([example.gap for example in decisive]) if decisive else 0
    return sorted(decisive, key=lambda example: abs(example.gap - usual_gap))


def _begun_reply(subject: Subject, behavior: Behavior, prompt: Prompt) -> Tokens:
    question, whole = subject.encode([asked(prompt), prompt], system=behavior.system)
    return whole[len(question) :] if whole[: len(question)] == question else ()


def _lookalikes(prompt: Prompt, others: Sequence[Prompt], place: int) -> list[int]:
    """The numbers of the prompts that may be this one's match, since the two lists need not be paired."""
    words = text_of(prompt)[-400:].split()
    overlap = [SequenceMatcher(None, words, text_of(other)[-400:].split()).ratio() for other in others]
    return list(dict.fromkeys([place % len(others), *np.argsort(overlap)[::-1][:LOOKALIKES].tolist()]))
