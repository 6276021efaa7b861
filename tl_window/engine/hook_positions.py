"""Whether the user's hooks index positions or rows, and so would act on the wrong tokens of a padded batch."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.precision import widened
from tl_window.engine.readout import relative_gap
from tl_window.engine.rows import Row

CHECKED_READS = 24
TOLERANCE = 1e-4


class Counting(NamedTuple):
    """A hook that counts `from_start` needs whole sequences with no padding before them, and one that counts
    `from_end` needs no padding after them. One that goes `by_row` needs each row in a batch of its own."""

    from_start: bool
    from_end: bool
    by_row: bool


@torch.no_grad()
def how_hooks_count(adapter: ModelAdapter, text: Tokens, length: int) -> Counting:
    """Run a row of `length` tokens alone, then padded on each side, and then on each side of another."""
    tokens = (text * length)[: min(length, adapter.sizes.context - 3)]
    reads = tuple(range(len(tokens) - 1, -1, -max(len(tokens) // CHECKED_READS, 1)))
    row = Row(tokens[:1], opening=tokens[1:], reads=reads)
    longer, as_long = Row(tokens + text[:3]), Row(tokens)

    def logits(rows: list[Row], horizon: int) -> Float[Tensor, "read vocab"]:
        first = rows.index(row)  # the others have one read each
        return OwnHooksBatch(adapter, rows, horizon, "torch", cache=False).prefill({}).logits()[first:][: len(reads)]

    try:
        with widened(adapter.dtype):
            alone = logits([row], horizon=0)

            def differs(rows: list[Row], horizon: int = 0) -> bool:
                return relative_gap(logits(rows, horizon), alone) > TOLERANCE

            return Counting(
                from_start=differs([row, longer], horizon=1),
                from_end=differs([row, longer]),
                by_row=differs([row, as_long]) or differs([as_long, row]),
            )
    except Exception:  # a hook that fits only texts of some lengths; any other fault will show again in the real pass
        return Counting(from_start=True, from_end=True, by_row=False)
