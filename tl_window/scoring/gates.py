"""The coherence gate: is a reply still text, whatever it says?"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tl_window.core.criteria import Criteria
from tl_window.core.prompts import Prompt, as_prompts
from tl_window.engine.rows import Known, Row
from tl_window.model.subject import Subject
from tl_window.scoring.degeneration import WINDOW, diversity, repetition

Gate = str | Callable[..., Any]
Pair = tuple[tuple[int, ...], str]  # a prompt's ids, and a reply


def check_gate(gate: object) -> None:
    if not callable(gate) and gate not in ("default", "paper"):
        raise ValueError(f'There is no gate {gate!r}. Choose "default", "paper", or a function gate(prompt, reply).')


def coherent(
    subject: Subject,
    prompts: object,
    replies: str | Sequence[str],
    gate: Gate = "default",
    *,
    system: str | None = None,
) -> list[bool]:
    """Whether each reply to its prompt is coherent.

    The default gate adds two signs of collapse: how much the text repeats, and how much it surprises the
    undosed model. `"paper"` is the paper's diversity floor. A function `gate(prompt, reply)` is your own.
    """
    check_gate(gate)
    asked, replies = as_prompts(prompts), [replies] if isinstance(replies, str) else list(replies)
    if len(asked) != len(replies):
        raise ValueError(f"There are {len(asked)} prompts and {len(replies)} replies. Give one reply for each prompt.")
    if gate != "default":
        return by_text(gate, subject.criteria, asked, replies)
    return by_model(subject, list(zip(subject.encode(asked, system=system), replies, strict=True)), {})


def by_text(gate: Gate, criteria: Criteria, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[bool]:
    """The gates that need no model."""
    if callable(gate):
        return [bool(gate(prompt, reply)) for prompt, reply in zip(prompts, replies, strict=True)]
    return [diversity(reply) >= criteria.paper_floor for reply in replies]


def by_model(
    subject: Subject, pairs: Sequence[Pair], verdicts: dict[Pair, bool], known: Mapping[Pair, Known] | None = None
) -> list[bool]:
    """The default gate. It adds to `verdicts`, so equal replies are judged once, and builds on what is `known`."""
    criteria = subject.criteria
    scores = {p: repetition(p[1]) / criteria.max_repetition for p in dict.fromkeys(pairs) if p not in verdicts}
    undecided = sorted(pair for pair, score in scores.items() if score <= 1)  # sorted, so neighbours share prefixes
    for pair, nats in zip(undecided, surprise(subject, undecided, known), strict=True):
        scores[pair] += nats / criteria.max_surprise
    verdicts.update((pair, score <= 1) for pair, score in scores.items())
    return [verdicts[pair] for pair in pairs]


def surprise(subject: Subject, pairs: Sequence[Pair], known: Mapping[Pair, Known] | None = None) -> list[float]:
    """The mean nats per token by which the undosed model prefers its own choice to each reply's.

    The model's own greedy text scores 0, so the scale starts from each model's undosed text, however sure or
    unsure of itself the model is. A switch of language or style costs once, and that much is forgiven.
    """
    engine, free = subject.engine, subject.criteria.free_surprise
    tokens = [engine.codec.encode(reply)[: engine.lens.context - len(prompt) + 1] for prompt, reply in pairs]
    rows = [
        Row(pair[0], opening=t, reads=tuple(range(len(t))), known=(known or {}).get(pair))
        for pair, t in zip(pairs, tokens, strict=True)
        if t
    ]

    def mean(nats: np.ndarray) -> float:
        return max(float(nats.sum()) - free, 0) / max(len(nats), 8)

    def work(batch: Sequence[Row]) -> list[float]:
        regret = engine.forward(batch).regret([token for row in batch for token in row.opening])
        each = torch.nan_to_num(regret, free).clamp(max=free).cpu().split([len(row.opening) for row in batch])
        # The last window counts by itself: a long, good opening must not hide a scrambled end.
        return [max(mean(nats.numpy()), mean(nats.numpy()[-WINDOW:])) for nats in each]

    found = (value for batch in engine.forced(rows, work, "judging coherence") for value in batch)
    return [next(found) if t else 0.0 for t in tokens]
