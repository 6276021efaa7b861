"""Choose between the two routes, and check the fast one against the model before trusting it."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch

from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.apart import rotation_switch
from tl_window.engine.cpu.kernels import Kernel, fastest_kernel
from tl_window.engine.cpu.scratch import Scratch
from tl_window.engine.hook_positions import Counting, how_hooks_count
from tl_window.engine.memory import is_out_of_memory
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.packed.bare_bridge import BareBridge
from tl_window.engine.packed.bare_hooked import BareHooked
from tl_window.engine.packed.batch import BareModel, FastBatch
from tl_window.engine.precision import widened
from tl_window.engine.readout import Batch, relative_gap, states_at_once
from tl_window.engine.rows import Edit, Row, Site
from tl_window.engine.stepping import SteppedBatch

TOLERANCE = 2e-3
SHORTEST_HOOK_CHECK = 32  # tokens


class Route(Protocol):
    """A way to run rows through the model."""

    @property
    def is_fast(self) -> bool: ...

    @property
    def description(self) -> str: ...

    @property
    def whole_logits(self) -> int:
        """For how many reads it holds all the logits at once, beyond what each row takes anyway."""

    def company(self, row: Row, horizon: int) -> Hashable:
        """Rows may share a batch only if this is the same for them."""

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        """A batch of rows that will take up to `horizon` more tokens."""


@dataclass(frozen=True)
class FastRoute:
    """Through the model's blocks without their hook points, with each distinct state computed once."""

    bare: BareModel
    device: torch.device
    scratch: Scratch
    switch: int
    is_fast = True
    description = "fast"

    @property
    def whole_logits(self) -> int:
        return states_at_once(self.device, has_head=False) if self.bare.head is None else 0

    def company(self, row: Row, horizon: int) -> Hashable:
        return len(row.tokens) > self.switch

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        return FastBatch(self.bare, rows, horizon, self.device, self.scratch)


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
    is_fast = False
    whole_logits = 0

    def company(self, row: Row, horizon: int) -> Hashable:
        if not self.batches:
            return id(row)
        may_pad = self.cache if horizon else self.pads_after
        return len(row.tokens) > rotation_switch(self.adapter) if may_pad else len(row.tokens)

    @property
    def description(self) -> str:
        return f"own hooks, because {self.reason}"

    def open(self, rows: Sequence[Row], horizon: int) -> Batch:
        open_batch = partial(OwnHooksBatch, self.adapter, kernel=self.kernel, cache=self.cache)
        # With a cache, a hook on the last position acts at every step of a rollout, so it must on forced replies too.
        if self.cache and not self.pads_after and not horizon:
            return SteppedBatch(rows, open_batch)
        return open_batch(rows, horizon)


class Router:
    """Picks the fast route whenever that gives the model's own answers."""

    def __init__(self, adapter: ModelAdapter, check_tokens: Tokens, fast: bool, cache: bool) -> None:
        self._adapter = adapter
        self._check_tokens = check_tokens
        self._fast = fast
        self._cache = cache
        self._checked: Route | None = None
        self._state_when_checked: object = None
        self._counted: tuple[list[int], int, Counting] | None = None
        self.scratch = Scratch()

    @property
    def kernel(self) -> Kernel:
        return fastest_kernel(self._adapter.device, self._adapter.dtype)

    def choose(self, length: int = 0, named_hooks: bool = False) -> Route:
        """The route for the model as it is now, and rows of up to `length` tokens. Only one route has `named_hooks`."""
        with self._adapter.lock:
            if not self._cache:
                return OwnHooksRoute(
                    self._adapter, self.kernel, "cache=False was asked for", cache=False, pads_after=False
                )
            if hooks := self._adapter.user_hooks():
                return self._with_hooks(hooks, length)
            if named_hooks:
                return self._own_hooks("a hook point is read")
            if not self._fast:
                return self._own_hooks("fast=False was asked for")
            if self._checked is None or self._model_state() != self._state_when_checked:
                self._checked = None  # a stale bare model may be all that holds the old weights
                self._checked = self._fast_if_right()
                self._state_when_checked = self._model_state()
            return self._checked or self._own_hooks("there was no memory to check the fast route")

    def reproducible(self, length: int) -> Route:
        """The same without the kernel race, whose winner may differ between processes."""
        route = self.choose(length)
        return replace(route, kernel="torch") if isinstance(route, OwnHooksRoute) else route

    def uncached(self) -> Route:
        """The route for a reply that passes the model's switch of rotation, after which no cached key is right."""
        return OwnHooksRoute(self._adapter, self.kernel, cache=False, reason="the rotation changes within a reply")

    def _with_hooks(self, hooks: list[int], length: int) -> Route:
        if self._counted is None or self._counted[0] != hooks or self._counted[1] < length:
            checked = max(SHORTEST_HOOK_CHECK, length + length // 2)  # so that a longer call seldom checks again
            self._counted = hooks, checked, how_hooks_count(self._adapter, self._check_tokens, checked)
        *_, counting = self._counted
        reason = "the model has hooks attached"
        if counting.by_row:
            reason += ", and a row at a time, because they index rows or are random"
        elif counting.from_start:
            reason += ", and with no cache, because they index positions"
        return OwnHooksRoute(
            self._adapter,
            self.kernel,
            reason,
            cache=not counting.from_start,
            pads_after=not counting.from_end,
            batches=not counting.by_row,
        )

    def _own_hooks(self, reason: str) -> Route:
        return OwnHooksRoute(self._adapter, self.kernel, reason)

    def _model_state(self) -> object:
        """Changes whenever the bare model could have gone stale. Edits to the tensors it shares reach it anyway."""
        model = self._adapter.model
        weights = [weight.detach() for weight in model.parameters()]
        sums = []
        if isinstance(self._checked, FastRoute):
            unshared = [weight for weight in weights if weight.data_ptr() not in self._checked.bare.shared]
            sums = [weight.sum(dtype=torch.float32) for weight in unshared]
        addresses = [weight.data_ptr() for weight in weights]
        return (
            addresses,
            torch.stack(sums).tolist() if sums else [],
            len(self._adapter.modules()),
            repr(vars(model.cfg)),
        )

    def _fast_if_right(self) -> Route | None:
        """The fast route, or else the other; None if memory ran out before that was known."""
        adapter = self._adapter
        try:
            if len({weight.device for weight in adapter.model.parameters()}) > 1:
                raise NotImplementedError("it is split over devices")
            bare = BareHooked(adapter, self.kernel) if adapter.wrapped is None else BareBridge(adapter, self.kernel)
            self._check(bare)
        except Exception as error:  # any architecture may come, and the other route is right for all
            if is_out_of_memory(error):
                return None
            logging.getLogger("tl_window").debug("The fast route does not fit this model.", exc_info=True)
            return self._own_hooks(f"the fast route does not fit this model: {error}")
        return FastRoute(bare, adapter.device, self.scratch, rotation_switch(adapter))

    def _check(self, bare: BareModel) -> None:
        """Run two rows that share a prefix, one of them dosed, for a step on both routes."""
        adapter, text = self._adapter, self._check_tokens
        middle = adapter.sizes.n_layers // 2
        edits = [Edit(Site("resid", middle), "check", 1.0, torch.linspace(-1, 1, adapter.sizes.d_model))]
        if adapter.sizes.widths[middle]:
            edits.append(Edit(Site("mlp", middle), 0, 10.0))
        other_ending = tuple(reversed(text[4:]))[:3]
        rows = [Row(text), Row(text[:4] + other_ending, tuple(edits))]
        next_tokens = text[:2]

        # Half precision would hide a real difference in rounding noise, so both sides run in fp32.
        with widened(adapter.dtype), torch.no_grad():
            batch = FastBatch(bare, rows, 1, adapter.device, Scratch())
            batch.prefill({})
            ours = batch.step([0, 1], next_tokens, {}).logits()
            whole = [Row(row.prompt, row.edits, (token,)) for row, token in zip(rows, next_tokens, strict=True)]
            theirs = OwnHooksBatch(adapter, whole, 0, "torch", cache=False).prefill({}).logits()
        gap = relative_gap(ours, theirs)
        if not gap < TOLERANCE:
            raise ValueError(f"its logits differ from the model's own by {gap:.1%}")
