"""Whether the user's hooks index positions or rows, and so would act on the wrong tokens of a padded batch."""

from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.precision import widened
from tl_window.engine.readout import relative_gap
from tl_window.engine.rows import Row

CHECKED_READS = 24
PADDING = 3  # tokens
TOLERANCE = 1e-4


class Counting(NamedTuple):
    """A hook that counts `from_start` needs whole sequences with no padding before them, and one that counts
    `from_end` needs no padding after them. One that goes `by_row` needs each row in a batch of its own."""

    from_start: bool
    from_end: bool
    by_row: bool


@torch.no_grad()
def how_hooks_count(adapter: ModelAdapter, text: Tokens, length: int) -> Counting:
    """Run a row of `length` tokens alone and in company. If they differ, try each kind of company in turn."""
    tokens = (text * length)[: min(length, adapter.sizes.context - 2 * PADDING)]
    reads = tuple(range(len(tokens) - 1, -1, -max(len(tokens) // CHECKED_READS, 1)))
    row, longer, longest = (  # a row runs only as far as it is read, so each is also read at its end
        Row(tokens[:1], opening=tokens[1:] + text[:more], reads=(*reads, len(tokens) - 1 + more))
        for more in (0, PADDING, 2 * PADDING)
    )

    def logits(rows: list[Row], horizon: int) -> Float[Tensor, "row read vocab"]:
        found = OwnHooksBatch(adapter, rows, horizon, "torch", cache=False).prefill({}).logits()
        return rearrange(found, "(row read) vocab -> row read vocab", row=len(rows))[:, :-1]

    try:
        with widened(adapter.dtype):
            (alone,) = logits([row], horizon=0)

            def differing(rows: list[Row], horizon: int = 0) -> list[bool]:
                return [relative_gap(own, alone) > TOLERANCE for own in logits(rows, horizon)]

            if not any(differing([longer, longest], horizon=1)):  # padded before, continued after, and in each place
                return Counting(from_start=False, from_end=False, by_row=False)
            return Counting(
                from_start=differing([row, longer], horizon=1)[0],
                from_end=differing([row, longer])[0],
                by_row=any(differing([row, row])),
            )
    except Exception:  # a hook that fits only texts of some lengths; any other fault will show again in the real pass
        return Counting(from_start=True, from_end=True, by_row=False)
