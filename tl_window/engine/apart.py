"""Rows that would change one another if they shared a pass, and how to run them apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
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
    in_row_order = row_of_read.argsort(stable=True)
    firsts = accumulate((len(readout.states) for readout in readouts[:-1]), initial=0)
    index = torch.cat([first + readout.index for first, readout in zip(firsts, readouts, strict=True)])
    return replace(
        readouts[0],
        states=torch.cat([readout.states for readout in readouts]),
        index=index[in_row_order],
        seen={
            site: take(torch.cat([each.seen[site] for each in readouts])[in_row_order]) for site, take in watch.items()
        },
    )
