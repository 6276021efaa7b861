"""The coherence gate: is a reply still text, whatever it says?"""

from collections.abc import Sequence
from typing import Literal

import torch

from tl_window.behaviors.functions import ReplyTest, check_reply_test, name_of
from tl_window.core.arguments import checked
from tl_window.core.criteria import Criteria
from tl_window.core.functions import as_verdict
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.stats import Floats
from tl_window.engine import ForcedBatch, Row
from tl_window.model.subject import Subject
from tl_window.scoring.degeneration import diversity, repetition
from tl_window.scoring.scorer import Scorer, key_of

Gate = Literal["default", "paper"] | ReplyTest
# Raise this with any change to what the two shipped gates say, so that folders do not keep their old verdicts.
GATE_VERSION = 2


class DefaultGate(Scorer[bool]):
    """Adds two signs of collapse: how much the text repeats, and how much it surprises the undosed model."""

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
            i for i, nats in zip(in_doubt, surprises, strict=True) if totals[i] + nats / criteria.max_surprise <= 1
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

    The default gate adds two signs of collapse: how much the text repeats, and how much it surprises the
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


def surprise(subject: Subject, prompts: Sequence[Tokens], replies: Sequence[Reply]) -> list[float]:
    """The mean nats per token by which the undosed model prefers its own choice to each reply's.

    The model's own greedy text scores 0, so the scale starts from each model's undosed text, however sure or
    unsure of itself the model is. A switch of language or style costs once, and that much is forgiven.
    """
    engine, criteria = subject.engine, subject.criteria
    rows = {}
    # Sorted, so that neighbours in a batch share their prefixes.
    for i in sorted(range(len(replies)), key=lambda i: (prompts[i], replies[i].text)):
        room = engine.sizes.context - len(prompts[i]) + 1
        if tokens := engine.tokenizer.encode_reply(prompts[i], replies[i].text)[:room]:
            rows[i] = Row(prompts[i], opening=tokens, reads=tuple(range(len(tokens))), undosed=replies[i].undosed)

    def mean(nats: Floats) -> float:
        return max(float(nats.sum()) - criteria.free_surprise, 0) / max(len(nats), criteria.shortest_text)

    def read(batch: ForcedBatch) -> list[float]:
        regret = batch.run().regret([token for row in batch.rows for token in row.opening])
        capped = torch.nan_to_num(regret, criteria.free_surprise).clamp(max=criteria.free_surprise).cpu()
        by_reply = [nats.numpy() for nats in capped.split([len(row.opening) for row in batch.rows])]
        # The last window counts by itself: a long, good opening must not hide a scrambled end.
        return [max(mean(nats), mean(nats[-criteria.text_window :])) for nats in by_reply]

    batches = engine.teacher_force([[row] for row in rows.values()], read, "judging coherence")
    found = dict(zip(rows, [nats for batch in batches for nats in batch], strict=True))
    return [found.get(i, 0.0) for i in range(len(replies))]
