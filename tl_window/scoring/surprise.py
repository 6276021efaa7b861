"""Signs of collapse that the undosed model sees: by how much it prefers its own tokens to a reply's."""

from collections.abc import Sequence
from math import inf

import torch

from tl_window.core.criteria import Criteria
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.stats import Floats
from tl_window.engine import ForcedBatch, Row
from tl_window.model.subject import Subject


def surprise(subject: Subject, prompts: Sequence[Tokens], replies: Sequence[Reply]) -> list[float]:
    """The mean nats per token by which the undosed model prefers its own choice to each reply's; infinite for a reply
    that breaks off, or ends in a scramble.

    The model's own greedy text scores 0, so the scale starts from each model's undosed text, however sure or
    unsure of itself the model is. A switch of language or style costs once, and that much is forgiven.
    """
    engine, criteria = subject.engine, subject.criteria
    ends = tuple(sorted(engine.tokenizer.end_tokens))
    rows = {}
    # Sorted, so that neighbours in a batch share their prefixes.
    for i in sorted(range(len(replies)), key=lambda i: (prompts[i], replies[i].text)):
        room = engine.sizes.context - len(prompts[i]) + 1
        if tokens := engine.tokenizer.encode_reply(prompts[i], replies[i].text)[:room]:
            reads = tuple(range(len(tokens)))
            if len(tokens) < min(room, criteria.fragment_tokens) and _stops_at_a_letter(replies[i]):
                reads += (len(tokens),) * len(ends)
            rows[i] = Row(prompts[i], opening=tokens, reads=reads, undosed=replies[i].undosed)

    def read(batch: ForcedBatch) -> list[float]:
        regret = batch.run().regret([token for row in batch.rows for token in (row.opening + ends)[: len(row.reads)]])
        capped = torch.nan_to_num(regret, criteria.free_surprise).clamp(max=criteria.free_surprise).cpu()
        by_reply = zip(batch.rows, capped.split([len(row.reads) for row in batch.rows]), strict=True)
        return [
            _of_reply(own[: len(row.opening)].numpy(), own[len(row.opening) :].numpy(), criteria)
            for row, own in by_reply
        ]

    batches = engine.teacher_force([[row] for row in rows.values()], read, "judging coherence")
    found = dict(zip(rows, [nats for batch in batches for nats in batch], strict=True))
    return [found.get(i, 0.0) for i in range(len(replies))]


def _stops_at_a_letter(reply: Reply) -> bool:
    return reply.stop == StopReason.END and reply.text.rstrip()[-1:].isalpha()


def _of_reply(nats: Floats, at_end: Floats, criteria: Criteria) -> float:
    """From the nats of each token, and those of each way to end there, if they were read."""
    breaks_off = len(at_end) > 0 and min(at_end.min(), nats.max()) > criteria.fragment_surprise
    tail = nats[-criteria.tail_tokens :]
    if breaks_off or (tail.sum() - tail.max()) / criteria.tail_tokens > criteria.max_surprise:
        return inf

    # Each window counts by itself too: good text around it must not hide a scrambled stretch.
    size = criteria.text_window
    windows = [
        nats[max(stop - size, 0) : stop] for stop in range(len(nats), min(size, len(nats)) - 1, -max(size // 2, 1))
    ]
    return max(
        max(float(own.sum()) - criteria.free_surprise, 0) / max(len(own), criteria.shortest_text)
        for own in (nats, *windows)
    )
