"""Choose the fast route whenever that gives the model's own answers."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.apart import rotation_switch
from tl_window.engine.cpu.compact import CompactWeights, has_fbgemm
from tl_window.engine.cpu.kernels import Kernel, fastest_kernel
from tl_window.engine.fast_check import check_fast_route
from tl_window.engine.hook_positions import Counting, how_hooks_count
from tl_window.engine.memory import is_out_of_memory
from tl_window.engine.packed.bare_bridge import BareBridge
from tl_window.engine.packed.bare_hooked import BareHooked
from tl_window.engine.routes import FastRoute, OwnHooksRoute, Route

SHORTEST_HOOK_CHECK = 32  # tokens


class Router:
    """Picks each call's route, and remembers its checks for as long as the model and its hooks stay the same."""

    def __init__(self, adapter: ModelAdapter, check_tokens: Tokens, fast: bool, cache: bool) -> None:
        self._adapter = adapter
        self._check_tokens = check_tokens
        self._fast = fast
        self._cache = cache
        self._built: FastRoute | None = None
        self._checked: dict[tuple[int, ...], Route] = {}  # by the ids of the user's hooks
        self._state_when_checked: object = None
        self._counted: tuple[list[int], int, Counting] | None = None

    @property
    def kernel(self) -> Kernel:
        return fastest_kernel(self._adapter.device, self._adapter.dtype)

    @property
    def compact_bytes(self) -> int:
        return 0 if self._built is None else self._built.compact.size

    def choose(self, length: int = 0, named_hooks: bool = False) -> Route:
        """The route for the model as it is now, and rows of up to `length` tokens. Only one route has `named_hooks`."""
        with self._adapter.lock:
            if not self._cache:
                return OwnHooksRoute(
                    self._adapter, self.kernel, "cache=False was asked for", cache=False, pads_after=False
                )
            hooks = self._adapter.user_hooks()
            if hooks and any(counting := self._how_hooks_count(hooks, length)):
                return self._for_hooks_that_count(counting)
            if named_hooks:
                return self._own_hooks("a hook point is read")
            if not self._fast:
                return self._own_hooks("fast=False was asked for")
            return self._fast_if_right(tuple(hooks))

    def reproducible(self, length: int) -> Route:
        """The model's own forward pass, with no shortcut: a folder keeps a digest of its every bit."""
        route = self.choose(length, named_hooks=True)
        assert isinstance(route, OwnHooksRoute)
        return replace(route, kernel="torch", equal_rows_once=False)

    def uncached(self) -> Route:
        """The route for a reply that passes the model's switch of rotation, after which no cached key is right."""
        return OwnHooksRoute(self._adapter, self.kernel, cache=False, reason="the rotation changes within a reply")

    def unshared(self) -> Route:
        """The route for a batch in which the user's hooks turn out to tell rows apart."""
        return self._own_hooks("its hooks tell rows apart")

    def _how_hooks_count(self, hooks: list[int], length: int) -> Counting:
        checked = self._counted[1] if self._counted and self._counted[0] == hooks else 0
        if self._counted is None or checked < max(length, 1):
            checked = max(SHORTEST_HOOK_CHECK, length, checked + checked // 2)  # so that longer calls seldom check
            self._counted = hooks, checked, how_hooks_count(self._adapter, self._check_tokens, checked)
        return self._counted[-1]

    def _for_hooks_that_count(self, counting: Counting) -> Route:
        reason = "the model has hooks attached"
        if counting.by_row:
            reason += ", and a row at a time, because they index rows or are random"
        elif counting.from_start:
            reason += ", and with no cache, because they index positions"
        else:
            reason += " that act on the last position"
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

    def _fast_if_right(self, hooks: tuple[int, ...]) -> Route:
        if self._model_state() != self._state_when_checked:
            self._built, self._checked = None, {}  # a stale bare model may be all that holds the old weights
        if hooks not in self._checked:
            try:
                route: Route = self._checked_fast_route(hooks)
            except Exception as error:  # any architecture may come, and the other route is right for all
                if is_out_of_memory(error):
                    return self._own_hooks("there was no memory to check the fast route")
                logging.getLogger("tl_window").debug("The fast route does not fit this model.", exc_info=True)
                route = self._own_hooks(f"the fast route does not fit this model: {error}")
            self._checked = {key: own for key, own in self._checked.items() if not key} | {hooks: route}
            self._state_when_checked = self._model_state()
        return self._checked[hooks]

    def _checked_fast_route(self, hooks: Sequence[int]) -> FastRoute:
        self._built = self._built or self._build()
        places = [place for place in self._built.bare.hook_places if set(place.point._forward_hooks) & set(hooks)]
        if set(hooks).difference(*(place.point._forward_hooks for place in places)):
            raise NotImplementedError("it has hooks attached where only its own forward pass calls them")
        route = replace(self._built, hooks=places)
        check_fast_route(route, self._adapter, self._check_tokens)
        return route

    def _build(self) -> FastRoute:
        adapter = self._adapter
        if len({weight.device for weight in adapter.model.parameters()}) > 1:
            raise NotImplementedError("it is split over devices")
        bare = BareHooked(adapter, self.kernel) if adapter.wrapped is None else BareBridge(adapter, self.kernel)
        multiplies_in_fp32 = adapter.dtype == torch.float32 or self.kernel == "upcast"
        compacts = adapter.device.type == "cpu" and multiplies_in_fp32 and has_fbgemm()
        compact = CompactWeights(bare.linears if compacts else [])
        return FastRoute(bare, adapter.device, rotation_switch(adapter), compact)

    def _model_state(self) -> object:
        """Changes whenever the bare model could have gone stale. Edits to the tensors it shares reach it anyway."""
        model = self._adapter.model
        weights = list(model.parameters())
        addresses = [weight.data_ptr() for weight in weights]
        sums = []
        if self._built is not None:
            unshared = [weight for weight in weights if weight.data_ptr() not in self._built.bare.shared]
            sums = [weight.detach().sum(dtype=torch.float32) for weight in unshared]
        return (
            addresses,
            torch.stack(sums).tolist() if sums else [],
            len(self._adapter.modules()),
            repr(vars(model.cfg)),
        )
