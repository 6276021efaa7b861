"""Decode steps that all have one shape, so that one can be recorded and replayed. Rows share no more states."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_window.core.stats import Ints
from tl_window.engine.devices import sent_to
from tl_window.engine.packed.attention import AttentionLayout
from tl_window.engine.packed.passes import Passed, Passes
from tl_window.engine.packed.stages import Chunk, Stage
from tl_window.engine.packed.trie import Trie
from tl_window.engine.readout import Watch
from tl_window.engine.rows import Site

FEWEST_STEPS = 3  # that repay a recording


@runtime_checkable
class Recorder(Protocol):
    most_rows: int

    def record(self, step: Callable[[], Passed]) -> Callable[[], Passed]:
        """What does the `step` again, on the same tensors."""


class Lockstep:
    """Carries on the `rows` of a batch from where its `trie` stands. A finished row repeats its last step, unread."""

    def __init__(
        self,
        rows: Ints,
        trie: Trie,
        slots: Mapping[int, Int[Tensor, "row position"]],
        passes: Passes,
        sites: Collection[Site],
        recorder: Recorder,
    ) -> None:
        self._rows = rows
        self._device = slots[0].device
        # Each row's token, its position, and its slot counted from the first that the trie left free.
        self._on_host = np.stack([np.zeros_like(rows), trie.lengths[rows] - 1, np.arange(len(rows)) - len(rows)])
        self._on_device = torch.empty(self._on_host.shape, dtype=torch.long, device=self._device)
        self._step = _Step(self._on_device, sent_to(self._device, torch.from_numpy(rows)), trie, slots, passes, sites)
        self._recorder = recorder
        self._replay: Callable[[], Passed] | None = None

    def step(self, live: Ints, tokens: Ints, watch: Watch) -> Passed:
        """Give one more token to each row numbered in `live`, and read those rows."""
        places = self._rows.searchsorted(live)
        token, position, slot = self._on_host
        token[places] = tokens
        position[places] += 1
        slot[places] += len(self._rows)
        self._on_device.copy_(torch.from_numpy(self._on_host))

        self._replay = self._replay or self._recorder.record(self._step)
        resid, seen = self._replay()
        read = sent_to(self._device, torch.from_numpy(places))
        return Passed(resid[read], {site: take(seen[site][read]) for site, take in watch.items()})


class _Step:
    """A pass that takes all that changes from one tensor, and asks nothing of the host."""

    def __init__(
        self,
        given: Int[Tensor, "3 live"],
        rows: Int[Tensor, "live"],
        trie: Trie,
        slots: Mapping[int, Int[Tensor, "row position"]],
        passes: Passes,
        sites: Collection[Site],
    ) -> None:
        self._token, self._position, self._slot = given
        self._rows = rows
        self._tables = list(zip(slots.values(), trie.used, strict=True))
        self._passes = passes
        self._watch = dict.fromkeys(sites, Tensor.contiguous)

    def __call__(self) -> Passed:
        return self._passes.run(self._token, self._position, self._stages(), self._watch)

    def _stages(self) -> Iterator[Stage]:
        each = torch.arange(len(self._rows), device=self._rows.device)
        for slots, first_free in self._tables:
            own_slots = first_free + self._slot
            slots[self._rows, self._position] = own_slots
            layout = AttentionLayout(self._rows, self._position[:, None], slots)
            chunk = Chunk(slice(None), self._rows, self._position, each, own_slots, layout)
            yield Stage(self._rows, self._position, each, [chunk])
