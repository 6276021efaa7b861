"""The own-hooks route, through the model's own forward pass and hook points: slower, and right for every model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tl_window.core.stats import Ints
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.cpu.equal_rows import EqualRowsOnce
from tl_window.engine.cpu.kernels import KERNELS, Kernel, UseProduct
from tl_window.engine.edits import BatchEdits
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import Row, Site
from tl_window.engine.taps import NeuronTap


class OwnHooksBatch:
    """Rows as one padded tensor: on the left when they will grow, otherwise on the right. `equal_rows_once` spares the
    products of rows that are alike."""

    def __init__(
        self,
        adapter: ModelAdapter,
        rows: Sequence[Row],
        horizon: int,
        kernel: Kernel,
        cache: bool,
        equal_rows_once: bool = False,
    ) -> None:
        self._adapter = adapter
        self._rows = rows
        self._kernel = kernel
        self._equal_rows_once = equal_rows_once
        self._device = adapter.device
        self._edits = BatchEdits(rows, self._device)
        self._live = np.arange(len(rows))
        self._left = horizon > 0
        self._caching = cache and horizon > 0
        self._cache: Any = None
        self._points = adapter.model.hook_dict
        self._training = [module for module in adapter.modules() if module.training]
        # A hook outside the blocks might read the logits of every position.
        outside_blocks = set(adapter.user_hooks()) - set(adapter.user_hooks(adapter.model.blocks))
        self._last_logits_only = self._caching and not outside_blocks
        pad = partial(pad_sequence, batch_first=True, padding_side="left" if self._left else "right")
        self._tokens = pad([torch.tensor(row.tokens) for row in rows]).to(self._device)
        self._position = pad([torch.arange(len(row.tokens)) for row in rows], padding_value=-1).to(self._device)

    def prefill(self, watch: Watch) -> Readout:
        reads = [
            (i, position - len(row.tokens) if self._left else position)  # left padding: count from the end
            for i, row in enumerate(self._rows)
            for position in row.positions
        ]
        return self._run(self._tokens.shape[1], torch.tensor(reads).T, watch)

    def step(self, live: Ints, tokens: Ints, watch: Watch) -> Readout:
        if len(live) < len(self._live):
            self._keep(torch.tensor(self._live.searchsorted(live), device=self._device))
            self._live = live
        self._tokens = torch.cat([self._tokens, self._tokens.new_tensor(tokens)[:, None]], 1)
        self._position = torch.cat([self._position, self._position[:, -1:] + 1], 1)
        reads = torch.stack([torch.arange(len(live)), torch.full([len(live)], -1)])
        return self._run(1 if self._caching else self._tokens.shape[1], reads, watch)

    def _keep(self, index: Int[Tensor, "row"]) -> None:
        self._tokens, self._position = self._tokens[index], self._position[index]
        if self._caching and self._adapter.wrapped is not None:
            self._cache.reorder_cache(index)
        elif self._caching:
            self._cache.previous_attention_mask = self._cache.previous_attention_mask[index]
            for entry in self._cache.entries:
                here = index.to(entry.past_keys.device)
                entry.past_keys, entry.past_values = entry.past_keys[here], entry.past_values[here]

    def _run(self, new: int, reads: Int[Tensor, "2 read"], watch: Watch) -> Readout:
        position = self._position[:, -new:]
        row = position.new_tensor(self._live)[:, None].expand_as(position)
        seen: dict[Site, Tensor] = {}
        fired: Counter[Site] = Counter()

        def at(site: Site, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            fired[site] += 1
            by_row = output.reshape(*position.shape, -1)  # OPT's MLP takes its tokens as one flat list
            values = self._edits.apply(site, by_row, row, position)
            if site in watch:
                seen[site] = watch[site](values[reads[0], reads[1]].to(self._device))
            return values.reshape(output.shape) if site in self._edits.sites else output

        in_mixtures = set(filter(self._adapter.is_in_mixture, [*self._edits.sites, *watch]))
        sites = {*self._edits.sites, *watch} - in_mixtures
        taps = {
            layer: NeuronTap(
                self._adapter.neurons[layer].modules, layer, self._edits, row.flatten(), position.flatten()
            )
            for layer in {site.layer for site in in_mixtures}
        }
        with ExitStack() as stack:
            stack.enter_context(_without_dropout(self._training))
            stack.enter_context(self._faster_products())
            for site in sites:
                if point := self._points.get(self._adapter.hook_name(site)):
                    stack.enter_context(point.register_forward_hook(partial(at, site)))
            for tap in taps.values():
                stack.enter_context(tap.attached(self._kernel))
            logits = self._forward(new)
        for site in in_mixtures & set(watch):
            by_row = rearrange(taps[site.layer].values(site), "(row position) n -> row position n", position=new)
            seen[site] = watch[site](by_row[reads[0], reads[1]].to(self._device))
        for site in sites:
            if fired[site] != 1:
                raise RuntimeError(
                    f"The hook point {self._adapter.hook_name(site)} fired {fired[site]} times in one pass, not once, "
                    "so this model cannot be dosed there. See docs/models.md for the models that can."
                )
        picked = logits[reads[0], reads[1]].to(self._device)
        return Readout(picked, torch.arange(len(picked), device=self._device), lambda logits: logits, seen)

    def _faster_products(self) -> AbstractContextManager[object]:
        if self._device.type != "cpu" or torch.is_grad_enabled():
            return nullcontext()
        product = KERNELS[self._kernel]
        return UseProduct(EqualRowsOnce(product, self._tokens) if self._equal_rows_once else product)

    def _forward(self, new: int) -> Float[Tensor, "row position vocab"]:
        model, tokens, mask = self._adapter.model, self._tokens[:, -new:], (self._position >= 0).long()
        if not self._caching:
            return model(tokens, attention_mask=mask)
        if self._adapter.wrapped is not None:
            logits, self._cache = model(
                tokens,
                attention_mask=mask,
                past_key_values=self._cache,
                use_cache=True,
                logits_to_keep=1 if self._last_logits_only else 0,
                return_type="logits_and_cache",
            )
            return logits
        if self._cache is None:
            from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

            self._cache = TransformerLensKeyValueCache.init_cache(model.cfg, self._device, len(tokens))
        return model(tokens, attention_mask=mask[:, -new:], past_kv_cache=self._cache)


@contextmanager
def _without_dropout(training: Sequence[nn.Module]) -> Iterator[None]:
    """Put these modules in evaluation mode, and back afterwards."""
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
