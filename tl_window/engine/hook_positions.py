"""Whether the user's hooks index positions, and so would act on the wrong tokens of a padded batch."""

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

CHECKED_TOKENS = 24
TOLERANCE = 1e-4


class Counting(NamedTuple):
    """A hook that counts `from_start` needs whole sequences with no padding before them, and one that counts
    `from_end` needs no padding after them."""

    from_start: bool
    from_end: bool


@torch.no_grad()
def how_hooks_count(adapter: ModelAdapter, text: Tokens) -> Counting:
    """Run one row alone, and then padded on each side."""
    tokens = (text * CHECKED_TOKENS)[: min(CHECKED_TOKENS, adapter.sizes.context - 3)]
    row = Row(tokens[:1], opening=tokens[1:], reads=tuple(range(len(tokens))))
    longer = Row(tokens + text[:3])

    def logits(rows: list[Row], horizon: int) -> Float[Tensor, "read vocab"]:
        return OwnHooksBatch(adapter, rows, horizon, "torch", cache=False).prefill({}).logits()[: len(tokens)]

    try:
        with widened(adapter.dtype):
            alone = logits([row], horizon=0)
            left, right = (relative_gap(logits([row, longer], horizon), alone) for horizon in (1, 0))
    except Exception:  # a hook that fits only texts of some lengths; any other fault will show again in the real pass
        return Counting(from_start=True, from_end=True)
    return Counting(from_start=left > TOLERANCE, from_end=right > TOLERANCE)
