"""The two ways to run rows through a model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import nn

from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.apart import rotation_switch
from tl_window.engine.cpu.compact import CompactWeights
from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.cpu.undosed import UndosedReplies
from tl_window.engine.digests import digest_of
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.packed.batch import FastBatch
from tl_window.engine.packed.hooks import HookPlace
from tl_window.engine.packed.passes import BareModel
from tl_window.engine.readout import Batch, states_at_once
from tl_window.engine.rows import Row
from tl_window.engine.stepping import SteppedBatch


class Route(Protocol):
    """A way to run rows through the model."""

    @property
    def is_fast(self) -> bool: ...

    @property
    def description(self) -> str: ...

    @property
    def whole_logits(self) -> int:
        """For how many reads it holds all the logits at once, beyond what each row takes anyway."""

    @property
    def runs_in_chunks(self) -> bool:
        """Whether a block takes only some of a batch's tokens at a time."""

    def company(self, row: Row, horizon: int) -> Hashable:
        """Rows may share a batch only if this is the same for them."""

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        """A batch of rows that will take up to `horizon` more tokens."""


@dataclass(frozen=True)
class FastRoute:
    """Through the model's blocks with each distinct state computed once. It calls no hook points but `hooks`."""

    bare: BareModel
    device: torch.device
    switch: int
    compact: CompactWeights
    hooks: Sequence[HookPlace] = ()
    undosed: UndosedReplies = field(default_factory=UndosedReplies)
    is_fast = True
    description = "fast"

    @property
    def whole_logits(self) -> int:
        return states_at_once(self.device, has_head=False) if self.bare.head is None else 0

    @property
    def runs_in_chunks(self) -> bool:
        return all(place.module is None for place in self.hooks)

    def company(self, row: Row, horizon: int) -> Hashable:
        return len(row.tokens) > self.switch

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        return FastBatch(self.bare, rows, horizon, self.device, self.hooks)

    def digests(self, model: nn.Module) -> tuple[str, ...]:
        """Of all the model's tensors, while the compact weights are in use."""
        known = self.compact.digests
        tensors = [*model.parameters(), *filter(torch.is_floating_point, model.buffers())]  # the others are masks
        return tuple(known.get(own.data_ptr()) or digest_of([own]) for own in tensors)


@dataclass(frozen=True)
class OwnHooksRoute:
    """Through the model's own forward pass, for a `reason`. `pads_after` allows padding after a row's tokens, and
    `batches` more than one row at a time."""

    adapter: ModelAdapter
    kernel: Kernel
    reason: str
    cache: bool = True
    pads_after: bool = True
    batches: bool = True
    equal_rows_once: bool = True
    is_fast = False
    whole_logits = 0
    runs_in_chunks = False

    def company(self, row: Row, horizon: int) -> Hashable:
        if not self.batches:
            return id(row)
        may_pad = self.cache if horizon else self.pads_after
        return len(row.tokens) > rotation_switch(self.adapter) if may_pad else len(row.tokens)

    @property
    def description(self) -> str:
        return f"own hooks, because {self.reason}"

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        open_batch = partial(
            OwnHooksBatch, self.adapter, kernel=self.kernel, cache=self.cache, equal_rows_once=self.equal_rows_once
        )
        # With a cache, a hook on the last position acts at every step of a rollout, so it must on forced replies too.
        if self.cache and not self.pads_after and not horizon:
            return SteppedBatch(rows, open_batch)
        return open_batch(rows, horizon)
