"""The fast route: compute each distinct state of a batch once, block by block, on the bare model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.batching import even_slices
from tl_window.core.stats import Ints
from tl_window.engine.cpu.head import Head
from tl_window.engine.cpu.kernels import Kernel, SharedLinear
from tl_window.engine.cpu.scratch import Scratch
from tl_window.engine.devices import sent_to
from tl_window.engine.edits import BatchEdits
from tl_window.engine.packed.attention import AttentionLayout, Scoring, cache_dtype
from tl_window.engine.packed.trie import Nodes, Trie
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import Row, Site
from tl_window.engine.taps import NeuronModules, NeuronTap

CHUNK_NODES = {"cpu": 1024}  # keeps a block's temporaries in the processor's cache


def chunk_nodes(device: torch.device) -> int:
    """The most nodes that go through a block together."""
    return CHUNK_NODES.get(device.type, 16384)


@runtime_checkable
class BareModel(Protocol):
    """A model's own blocks and weights, run on a flat list of tokens with attention left to the caller."""

    shared: set[int]  # the addresses of the weights that it shares with the model
    kernel: Kernel
    neurons: list[NeuronModules]  # for each layer
    head: SharedLinear | None  # the last product, if `unembed` leaves it to the caller

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, object]:
        """The first residual, and whatever else the blocks need to know about these tokens."""

    def block(self, layer: int, resid: Tensor, context: Any, origin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Run one block. `origin` says which embedded token each residual stands for."""

    def unembed(self, resid: Tensor) -> Tensor: ...


@dataclass
class _Chunk:
    """The nodes that go through a block together."""

    part: slice
    row: Int[Tensor, "node"]
    position: Int[Tensor, "node"]
    origin: Int[Tensor, "node"]
    layout: AttentionLayout


class FastBatch:
    """Rows that will take up to `horizon` more tokens."""

    def __init__(
        self, bare: BareModel, rows: Sequence[Row], horizon: int, device: torch.device, scratch: Scratch
    ) -> None:
        self._bare = bare
        self._rows = rows
        self._horizon = horizon
        self._device = device
        self._scratch = scratch
        self._trie = Trie(rows, horizon)
        self._edits = BatchEdits(rows, device)
        self._head = None if bare.head is None else Head(bare.head)
        self._kv_caches: dict[int, Tensor] = {}

    def prefill(self, watch: Watch) -> Readout:
        tokens = [row.tokens for row in self._rows]
        offsets = np.cumsum([0, *map(len, tokens)])
        reads = np.concatenate([offsets[i] + np.array(row.positions) for i, row in enumerate(self._rows)])
        return self._run(range(len(tokens)), tokens, reads, watch)

    def step(self, live: Sequence[int], tokens: Sequence[int], watch: Watch) -> Readout:
        return self._run(live, [(token,) for token in tokens], np.arange(len(live)), watch)

    def _tensor(self, array: Ints) -> Int[Tensor, "n"]:
        return sent_to(self._device, torch.from_numpy(array))

    def _run(self, live: Sequence[int], tokens: Sequence[Sequence[int]], reads: Ints, watch: Watch) -> Readout:
        stages = dict(zip(self._trie.starts, self._trie.extend(live, tokens), strict=True))
        nodes = embedded = stages[self._trie.starts[-1]]  # the last stage tells the most tokens apart
        flat = np.array([token for new in tokens for token in new], np.int64)
        resid, context = self._bare.embed(self._tensor(flat[nodes.first]), self._tensor(nodes.position))
        seen: dict[Site, Tensor] = {}
        n_layers = len(self._bare.neurons)

        for layer in range(n_layers + 1):
            if layer in stages:
                resid = self._enter(resid, nodes, stages[layer])
                nodes = stages[layer]
                row, position, read = map(self._tensor, (nodes.row, nodes.position, nodes.of_token[reads]))
                chunks = self._chunks(nodes, row, position, self._tensor(embedded.of_token[nodes.first]))
            if (site := Site("unedited", layer - 1)) in watch:
                seen[site] = watch[site](resid[read])
            site = Site("resid", layer - 1)
            resid = self._edits.apply(site, resid, row, position)
            if site in watch:
                seen[site] = watch[site](resid[read])
            if layer == n_layers:
                break
            kept: dict[Site, list[Tensor]] = {
                site: [] for site in (Site("mlp", layer), Site("routing", layer)) if site in watch
            }
            outputs = [self._block(layer, resid[chunk.part], context, nodes, chunk, kept) for chunk in chunks]
            resid = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
            for site, values in kept.items():
                seen[site] = watch[site](torch.cat(values)[read])
            if not self._horizon:
                self._kv_caches.pop(layer, None)

        distinct, index = np.unique(nodes.of_token[reads], return_inverse=True)
        return Readout(resid[self._tensor(distinct)], self._tensor(index), self._bare.unembed, seen, self._head)

    def _enter(
        self, resid: Float[Tensor, "below d_model"], below: Nodes, nodes: Nodes
    ) -> Float[Tensor, "node d_model"]:
        """The residuals of a stage's nodes: rows part ways here, or join with their kept residuals."""
        source = below.of_token[nodes.first]
        if np.array_equal(source, np.arange(len(resid))):
            return resid
        resid = resid[self._tensor(source)]
        joining = np.flatnonzero(source < 0)
        if len(joining):
            runs = np.split(joining, np.flatnonzero(np.diff(nodes.row[joining])) + 1)
            kept = [self._rows[nodes.row[run[0]]].undosed_at(int(nodes.position[run[0]]), len(run)) for run in runs]
            resid[self._tensor(joining)] = torch.cat(kept)
        return resid

    def _chunks(
        self, nodes: Nodes, row: Int[Tensor, "node"], position: Int[Tensor, "node"], origin: Int[Tensor, "node"]
    ) -> list[_Chunk]:
        # Autograd cannot follow writes into the KV cache, so a differentiated pass runs in one piece.
        pieces = 1 if torch.is_grad_enabled() else ceil(len(row) / chunk_nodes(self._device))
        parts = even_slices(len(row), pieces)
        return [_Chunk(p, row[p], position[p], origin[p], AttentionLayout(nodes, p, self._device)) for p in parts]

    def _block(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: object,
        nodes: Nodes,
        chunk: _Chunk,
        kept: dict[Site, list[Tensor]],
    ) -> Float[Tensor, "node d_model"]:
        """Run a chunk through a block, and add to what is `kept` of the sites among its neurons."""
        run = partial(self._bare.block, layer, resid, context, chunk.origin, partial(self._attend, layer, nodes, chunk))
        if not kept and Site("mlp", layer) not in self._edits.sites:
            return run()
        tap = NeuronTap(self._bare.neurons[layer], layer, self._edits, chunk.row, chunk.position)
        with tap.attached(self._bare.kernel):
            output = run()
        for site, values in kept.items():
            values.append(tap.values(site))
        return output

    def _attend(
        self,
        layer: int,
        nodes: Nodes,
        chunk: _Chunk,
        q: Float[Tensor, "node head d_head"],
        k: Float[Tensor, "node kv_head d_head"],
        v: Float[Tensor, "node kv_head d_head"],
        scoring: Scoring,
    ) -> Float[Tensor, "node head d_head"]:
        if not self._horizon and len(k) == len(nodes.first):  # nothing else will attend to these
            return chunk.layout.attend(q, torch.stack([k, v], 1), scoring)
        if layer not in self._kv_caches:
            shape = (len(nodes.first) + self._horizon * len(self._rows), 2, *k.shape[1:])
            lasting = partial(self._scratch.empty, layer, dtype=cache_dtype(k.device, k.dtype), device=k.device)
            self._kv_caches[layer] = lasting(shape) if self._horizon else k.new_empty(shape)
        kv_cache = self._kv_caches[layer]
        first = nodes.offset + chunk.part.start
        kv_cache[first : first + len(k), 0] = k
        kv_cache[first : first + len(k), 1] = v
        return chunk.layout.attend(q.to(kv_cache.dtype), kv_cache, scoring).to(q.dtype)
