"""The fast route: compute each distinct state of a batch once, block by block, on the bare model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_window.core.stats import Ints
from tl_window.engine.cpu.head import Head
from tl_window.engine.devices import sent_to
from tl_window.engine.edits import BatchEdits
from tl_window.engine.packed.hooks import HookPlace, PaddedView
from tl_window.engine.packed.passes import BareModel, Passes
from tl_window.engine.packed.stages import Stage, entrance, staged
from tl_window.engine.packed.trie import BLANK, Nodes, Trie
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import Row


class FastBatch:
    """Rows that will take up to `horizon` more tokens, under the user's `hooks`."""

    def __init__(
        self, bare: BareModel, rows: Sequence[Row], horizon: int, device: torch.device, hooks: Sequence[HookPlace] = ()
    ) -> None:
        self._bare = bare
        self._rows = rows
        self._horizon = horizon
        self._device = device
        self._is_hooked = bool(hooks)
        length = max(len(row.tokens) for row in rows) + horizon
        self._trie = Trie(rows, length)
        self._slots = {
            start: torch.zeros(len(rows), length, dtype=torch.long, device=device) for start in self._trie.starts
        }
        self._passes = Passes(bare, BatchEdits(rows, device), hooks, self._trie.starts, room=horizon * len(rows))
        self._head = None if bare.head is None else Head(bare.head)

    def prefill(self, watch: Watch) -> Readout:
        lengths = [len(row.tokens) for row in self._rows]
        tokens = np.full((len(lengths), max(lengths)), BLANK)
        for own, row in zip(tokens, self._rows, strict=True):
            own[: len(row.tokens)] = row.tokens
        offsets = np.cumsum([0, *lengths])
        reads = np.concatenate([offsets[i] + np.array(row.positions) for i, row in enumerate(self._rows)])
        return self._run(np.arange(len(tokens)), tokens, reads, watch)

    def step(self, live: Ints, tokens: Ints, watch: Watch) -> Readout:
        return self._run(live, tokens[:, None], np.arange(len(live)), watch)

    def _tensor(self, array: Ints) -> Int[Tensor, "n"]:
        return sent_to(self._device, torch.from_numpy(array))

    def _run(self, live: Ints, tokens: Ints, reads: Ints, watch: Watch) -> Readout:
        by_stage = list(self._trie.extend(live, tokens))
        last = by_stage[-1]  # it tells the most tokens apart, so its nodes are the ones to embed
        embedded = self._tensor(tokens[tokens != BLANK][last.first])
        resid, seen = self._passes.run(embedded, self._tensor(last.position), self._stages(by_stage, reads), watch)
        distinct, index = np.unique(last.of_token[reads], return_inverse=True)
        return Readout(resid[self._tensor(distinct)], self._tensor(index), self._bare.unembed, seen, self._head)

    def _stages(self, by_stage: Sequence[Nodes], reads: Ints) -> Iterator[Stage]:
        """Each is made only when its turn comes, since its masks are large."""
        below = embedded = by_stage[-1]
        for nodes, slots in zip(by_stage, self._slots.values(), strict=True):
            stage = staged(nodes, embedded.of_token[nodes.first], reads, slots, not self._passes.takes_chunks)
            stage.entrance = entrance(below, nodes, self._rows, self._device)
            if self._is_hooked:
                stage.padded = PaddedView(nodes, self._horizon > 0, self._device)
            yield stage
            below = nodes
