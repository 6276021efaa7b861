"""Check stored replies against the model as it is now. Nothing else can tell what a user's hook does to each."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tl_window.core.geometry import alignment
from tl_window.core.replies import Reply, StopReason
from tl_window.engine import ForcedBatch, Row
from tl_window.model.subject import Subject


def still_given(subject: Subject, rows: Sequence[Row], replies: Sequence[Reply]) -> list[bool]:
    """Whether each row would get its reply again, with the same cosine, by one teacher-forced pass over it."""
    engine = subject.engine
    rounding = 100 * torch.finfo(torch.float32).eps if engine.dtype.itemsize >= 4 else torch.finfo(engine.dtype).eps
    cases = {}
    for i, (row, reply) in enumerate(zip(rows, replies, strict=True)):
        last_step = len(reply.tokens) if reply.stop == StopReason.END else len(reply.tokens) - 1
        if last_step >= len(row.opening) and reply.stop != StopReason.NON_FINITE:
            cases[i] = replace(row, opening=reply.tokens, reads=tuple(range(len(row.opening), last_step + 1)))
    numbers = list(cases)

    def is_chosen(row: Row, step: int, token: int) -> bool:
        return token == row.opening[step] if step < len(row.opening) else token in engine.tokenizer.end_tokens

    def read(batch: ForcedBatch) -> list[int]:
        readout = batch.run({row.cosine_with.site: Tensor.cpu for row in batch.rows if row.cosine_with})
        likeliest, first, same = readout.greedy(), 0, []
        for number, row in zip(numbers[batch.part], batch.rows, strict=True):
            own = slice(first, first + len(row.reads))
            first = own.stop
            agrees = all(is_chosen(row, step, token) for step, token in zip(row.reads, likeliest[own], strict=True))
            if agrees and (write := row.cosine_with) and write.vector is not None:
                cosine = alignment(readout.seen[write.site][own], write.vector, engine.sizes.centred).mean()
                agrees = math.isclose(cosine, replies[number].cosine, abs_tol=rounding)
            if agrees:
                same.append(number)
        return same

    batches = engine.teacher_force([[row] for row in cases.values()], read, "checking stored replies")
    confirmed = {number for batch in batches for number in batch}
    return [i in confirmed for i in range(len(rows))]
