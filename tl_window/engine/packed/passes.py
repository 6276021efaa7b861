"""Take a batch's nodes through the blocks of the bare model. All of this is work for the device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.edits import BatchEdits
from tl_window.engine.packed.attention import Scoring, cache_dtype
from tl_window.engine.packed.hooks import HookPlace
from tl_window.engine.packed.stages import Chunk, Stage
from tl_window.engine.readout import Watch
from tl_window.engine.rows import Site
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


class Passed(NamedTuple):
    """The last stage's residuals, and what was watched on the way."""

    resid: Float[Tensor, "node d_model"]
    seen: dict[Site, Tensor]


class Passes:
    """The passes of one batch, whose stages begin at the blocks in `starts`. After the first pass, up to `room` more
    nodes may follow in each stage, and their keys and values are kept."""

    def __init__(
        self, bare: BareModel, edits: BatchEdits, hooks: Sequence[HookPlace], starts: Collection[int], room: int
    ) -> None:
        self._bare = bare
        self._edits = edits
        self._starts = starts
        self._room = room
        self._before_block = grouped([own for own in hooks if own.module is None], lambda own: own.layer)
        self._inside_block = grouped([own for own in hooks if own.module is not None], lambda own: own.layer)
        self._kv_caches: dict[int, Tensor] = {}

    @property
    def takes_chunks(self) -> bool:
        """Autograd cannot follow writes into the cache, and a hook inside a block must be shown every node at once."""
        return not (torch.is_grad_enabled() or self._inside_block)

    def run(
        self, tokens: Int[Tensor, "embedded"], positions: Int[Tensor, "embedded"], stages: Iterator[Stage], watch: Watch
    ) -> Passed:
        resid, context = self._bare.embed(tokens, positions)
        seen: dict[Site, Tensor] = {}
        n_layers = len(self._bare.neurons)

        for layer in range(n_layers + 1):
            if layer in self._starts:
                stage = next(stages)
                resid = resid if stage.entrance is None else stage.entrance.residuals(resid)
            for place in self._before_block.get(layer, ()):
                assert stage.padded is not None
                resid = stage.padded.through(place.point, resid)
            if (site := Site("unedited", layer - 1)) in watch:
                seen[site] = watch[site](resid[stage.read])
            site = Site("resid", layer - 1)
            resid = self._edits.apply(site, resid, stage.row, stage.position)
            if site in watch:
                seen[site] = watch[site](resid[stage.read])
            if layer < n_layers:
                resid = self._layer(layer, resid, context, stage, watch, seen)
        return Passed(resid, seen)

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
        with stage.padded.attached(hooks) if hooks and stage.padded else nullcontext():
            outputs = [self._block(layer, resid[chunk.part], context, stage, chunk, kept) for chunk in stage.chunks]
        for site, values in kept.items():
            seen[site] = watch[site](torch.cat(values)[stage.read])
        if not self._room:
            self._kv_caches.pop(layer, None)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _block(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: object,
        stage: Stage,
        chunk: Chunk,
        kept: dict[Site, list[Tensor]],
    ) -> Float[Tensor, "node d_model"]:
        """Run a chunk through a block, and add to what is `kept` of the sites among its neurons."""
        run = partial(self._bare.block, layer, resid, context, chunk.origin, partial(self._attend, layer, stage, chunk))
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
        stage: Stage,
        chunk: Chunk,
        q: Float[Tensor, "node head d_head"],
        k: Float[Tensor, "node kv_head d_head"],
        v: Float[Tensor, "node kv_head d_head"],
        scoring: Scoring,
    ) -> Float[Tensor, "node head d_head"]:
        if not self._room and len(stage.chunks) == 1:  # nothing else will attend to these
            return chunk.layout.attend(q, torch.stack([k, v], 1), scoring)
        if layer not in self._kv_caches:
            dtype = cache_dtype(k.device, k.dtype) if self._room else k.dtype
            self._kv_caches[layer] = k.new_empty((len(stage.row) + self._room, 2, *k.shape[1:]), dtype=dtype)
        kv_cache = self._kv_caches[layer]
        kv_cache[chunk.slots, 0] = k.to(kv_cache.dtype)
        kv_cache[chunk.slots, 1] = v.to(kv_cache.dtype)
        return chunk.layout.attend(q.to(kv_cache.dtype), kv_cache, scoring).to(q.dtype)
