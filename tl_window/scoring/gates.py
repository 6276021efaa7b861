"""The coherence gate: is a reply still text, whatever it says?"""

from collections.abc import Sequence
from typing import Literal

from tl_window.behaviors.functions import ReplyTest, check_reply_test, name_of
from tl_window.core.arguments import checked
from tl_window.core.criteria import Criteria
from tl_window.core.functions import as_verdict
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.replies import Reply, StopReason
from tl_window.model.subject import Subject
from tl_window.scoring.degeneration import diversity, repetition
from tl_window.scoring.scorer import Scorer, key_of
from tl_window.scoring.surprise import surprise

Gate = Literal["default", "paper"] | ReplyTest
# Raise this with any change to what the two shipped gates say, so that folders do not keep their old verdicts.
GATE_VERSION = 3


class DefaultGate(Scorer[bool]):
    """Joins two signs of collapse: how much the text repeats, and how much it surprises the undosed model."""

    name = "default"
    needs_model = True

    def __init__(self, subject: Subject, system: str | None) -> None:
        self._subject = subject
        self._system = system
        self.key = f"default gate {GATE_VERSION} {subject.criteria}"

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[bool]:
        criteria = self._subject.criteria
        totals = [repetition(reply.text, criteria) / criteria.max_repetition for reply in replies]
        in_doubt = [i for i, reply in enumerate(replies) if totals[i] <= 1 and reply.stop != StopReason.COLLAPSE]
        ids = self._subject.encode([prompts[i] for i in in_doubt], system=self._system)
        surprises = surprise(self._subject, ids, [replies[i] for i in in_doubt])
        passed = {
            i
            for i, nats in zip(in_doubt, surprises, strict=True)
            if (1 + totals[i]) * (1 + nats / criteria.max_surprise) <= 2  # some of both is worse than much of either
        }
        return [i in passed for i in range(len(replies))]


class PaperGate(Scorer[bool]):
    """The paper's floor on diversity."""

    name = "paper"

    def __init__(self, criteria: Criteria) -> None:
        self._floor = criteria.paper_floor
        self.key = f"paper gate {GATE_VERSION} {self._floor}"

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[bool]:
        return [diversity(reply.text) >= self._floor for reply in replies]


class OwnGate(Scorer[bool]):
    """A user's function `gate(prompt, reply)`."""

    def __init__(self, gate: ReplyTest) -> None:
        check_reply_test(gate, "gate")
        self._gate = gate
        self.name = name_of(gate)
        self.key = key_of("gate", gate)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[bool]:
        return [
            as_verdict(self._gate(prompt, reply.text), "gate") for prompt, reply in zip(prompts, replies, strict=True)
        ]


def gate_without_model(gate: Gate, criteria: Criteria) -> Scorer[bool]:
    """The scorer for a gate that reads the text alone."""
    if callable(gate):
        return OwnGate(gate)
    if gate == "paper":
        return PaperGate(criteria)
    if gate == "default":
        raise ValueError("The default gate needs the model. Use tw.coherent(subject, prompts, replies).")
    raise ValueError(f'There is no gate {gate!r}. Choose "default", "paper", or a function gate(prompt, reply).')


def gate_for(gate: Gate, subject: Subject, system: str | None) -> Scorer[bool]:
    """The scorer for any gate."""
    return DefaultGate(subject, system) if gate == "default" else gate_without_model(gate, subject.criteria)


@checked
def coherent(
    subject: Subject,
    prompts: Prompts,
    replies: str | Sequence[str],
    gate: Gate = "default",
    *,
    system: str | None = None,
) -> list[bool]:
    """Whether each reply to its prompt is coherent.

    The default gate joins two signs of collapse: how much the text repeats, and how much it surprises the
    undosed model. `"paper"` is the paper's diversity floor. A function `gate(prompt, reply)` is your own.
    """
    scorer = gate_for(gate, subject, system)
    asked = as_prompts(prompts)
    texts = [replies] if isinstance(replies, str) else list(replies)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("replies must be texts, such as those of tw.generate or a sweep's reply column.")
    if len(asked) != len(texts):
        raise ValueError(f"There are {len(asked)} prompts and {len(texts)} replies. Give one reply for each prompt.")
    return scorer.score(asked, [Reply(text) for text in texts])
