"""The fast route: compute each distinct state of a batch once, block by block, on the bare model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.stats import Ints
from tl_window.engine.cpu.head import Head
from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.devices import sent_to
from tl_window.engine.edits import BatchEdits
from tl_window.engine.packed.attention import Scoring, cache_dtype
from tl_window.engine.packed.hooks import HookPlace
from tl_window.engine.packed.stages import Chunk, Stage
from tl_window.engine.packed.trie import BLANK, Nodes, Trie
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import Row, Site
from tl_window.engine.taps import NeuronModules, NeuronTap


@runtime_checkable
class BareModel(Protocol):
    """A model's own blocks and weights, run on a flat list of tokens with attention left to the caller."""

    shared: set[int]  # the addresses of the weights that it shares with the model
    kernel: Kernel
    neurons: list[NeuronModules]  # for each layer
    linears: list[SharedLinear]  # those that last from pass to pass
    hook_places: list[HookPlace]  # the hook points that it can call, in the model's order
    head: SharedLinear | None  # the last product, if `unembed` leaves it to the caller

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, object]:
        """The first residual, and whatever else the blocks need to know about these tokens."""

    def block(self, layer: int, resid: Tensor, context: Any, origin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Run one block. `origin` says which embedded token each residual stands for."""

    def unembed(self, resid: Tensor) -> Tensor: ...


class FastBatch:
    """Rows that will take up to `horizon` more tokens, under the user's `hooks`."""

    def __init__(
        self, bare: BareModel, rows: Sequence[Row], horizon: int, device: torch.device, hooks: Sequence[HookPlace] = ()
    ) -> None:
        self._bare = bare
        self._rows = rows
        self._horizon = horizon
        self._device = device
        self._before_block = grouped([own for own in hooks if own.module is None], lambda own: own.layer)
        self._inside_block = grouped([own for own in hooks if own.module is not None], lambda own: own.layer)
        length = max(len(row.tokens) for row in rows) + horizon
        self._trie = Trie(rows, length)
        self._slots = {
            start: torch.zeros(len(rows), length, dtype=torch.long, device=device) for start in self._trie.starts
        }
        self._edits = BatchEdits(rows, device)
        self._head = None if bare.head is None else Head(bare.head)
        self._kv_caches: dict[int, Tensor] = {}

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
        nodes_at = dict(zip(self._trie.starts, self._trie.extend(live, tokens), strict=True))
        embedded = nodes_at[self._trie.starts[-1]]  # the last stage tells the most tokens apart
        flat = tokens[tokens != BLANK]
        resid, context = self._bare.embed(self._tensor(flat[embedded.first]), self._tensor(embedded.position))
        seen: dict[Site, Tensor] = {}
        below, n_layers = embedded, len(self._bare.neurons)

        for layer in range(n_layers + 1):
            if nodes := nodes_at.get(layer):
                resid, below = self._enter(resid, below, nodes), nodes
                stage = Stage(nodes, embedded.of_token[nodes.first], reads, self._slots[layer], self._horizon > 0)
            for place in self._before_block.get(layer, ()):
                resid = stage.padded.through(place.point, resid)
            if (site := Site("unedited", layer - 1)) in watch:
                seen[site] = watch[site](resid[stage.read])
            site = Site("resid", layer - 1)
            resid = self._edits.apply(site, resid, stage.row, stage.position)
            if site in watch:
                seen[site] = watch[site](resid[stage.read])
            if layer < n_layers:
                resid = self._layer(layer, resid, context, stage, watch, seen)

        distinct, index = np.unique(below.of_token[reads], return_inverse=True)
        return Readout(resid[self._tensor(distinct)], self._tensor(index), self._bare.unembed, seen, self._head)

    def _layer(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: object,
        stage: Stage,
        watch: Watch,
        seen: dict[Site, Tensor],
    ) -> Float[Tensor, "node d_model"]:
        """Run every node through a block, and add to what is `seen` among its neurons."""
        kept: dict[Site, list[Tensor]] = {
            site: [] for site in (Site("mlp", layer), Site("routing", layer)) if site in watch
        }
        hooks = self._inside_block.get(layer)
        with stage.padded.attached(hooks) if hooks else nullcontext():
            chunks = [stage.whole] if hooks else stage.chunks
            outputs = [self._block(layer, resid[chunk.part], context, stage.nodes, chunk, kept) for chunk in chunks]
        for site, values in kept.items():
            seen[site] = watch[site](torch.cat(values)[stage.read])
        if not self._horizon:
            self._kv_caches.pop(layer, None)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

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

    def _block(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: object,
        nodes: Nodes,
        chunk: Chunk,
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
        chunk: Chunk,
        q: Float[Tensor, "node head d_head"],
        k: Float[Tensor, "node kv_head d_head"],
        v: Float[Tensor, "node kv_head d_head"],
        scoring: Scoring,
    ) -> Float[Tensor, "node head d_head"]:
        if not self._horizon and len(k) == len(nodes.first):  # nothing else will attend to these
            return chunk.layout.attend(q, torch.stack([k, v], 1), scoring)
        if layer not in self._kv_caches:
            shape = (len(nodes.first) + self._horizon * len(self._rows), 2, *k.shape[1:])
            dtype = cache_dtype(k.device, k.dtype) if self._horizon else k.dtype
            self._kv_caches[layer] = k.new_empty(shape, dtype=dtype)
        kv_cache = self._kv_caches[layer]
        first = nodes.offset + chunk.part.start
        kv_cache[first : first + len(k), 0] = k
        kv_cache[first : first + len(k), 1] = v
        return chunk.layout.attend(q.to(kv_cache.dtype), kv_cache, scoring).to(q.dtype)
