"""Rows that would change one another if they shared a pass, and how to run them apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from jaxtyping import Int
from torch import Tensor

from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import FOREVER, Row


def rotation_switch(adapter: ModelAdapter) -> int:
    """The length past which the model rotates every position of a whole batch otherwise, as Phi's longrope does."""
    rope = getattr(getattr(adapter.wrapped, "config", None), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else FOREVER


def prefill_apart(
    rows: Sequence[Row],
    parts: Sequence[Sequence[int]],
    prefill: Callable[[Sequence[Row], Watch], Readout],
    watch: Watch,
) -> Readout:
    """What one pass over the `rows` would give, from a pass over each of the `parts`, which are row numbers."""
    keep_all = dict.fromkeys(watch, Tensor.contiguous)
    readouts = [prefill([rows[i] for i in part], keep_all) for part in parts]

    row_of_read = torch.tensor([i for part in parts for i in part for _ in rows[i].positions])
    return joined(readouts, row_of_read.argsort(stable=True), watch)


def joined(readouts: Sequence[Readout], order: Int[Tensor, "read"], watch: Watch) -> Readout:
    """One readout with the reads of several, which kept all their values, in some `order`."""
    firsts = accumulate((len(readout.states) for readout in readouts[:-1]), initial=0)
    index = torch.cat([first + readout.index for first, readout in zip(firsts, readouts, strict=True)])
    return replace(
        readouts[0],
        states=torch.cat([readout.states for readout in readouts]),
        index=index[order],
        seen={site: take(torch.cat([each.seen[site] for each in readouts])[order]) for site, take in watch.items()},
    )
