"""What a pass gives back: the logits at the positions read, and whatever was watched on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.batching import even_slices
from tl_window.core.stats import Ints
from tl_window.engine.cpu.head import Head, Slab
from tl_window.engine.rows import Site

# Each function gets a site's values `[read d]`, and returns what is worth keeping of them.
Watch = Mapping[Site, Callable[[Tensor], Tensor]]
NOT_FINITE = -1


@dataclass
class Readout:
    """`states` holds each distinct state once, and `index` says which of them each read sees.

    `unembed` turns states into logits, or, where there is a `head`, into its input.
    """

    states: Float[Tensor, "state d"]
    index: Int[Tensor, "read"]
    unembed: Callable[[Tensor], Tensor]
    seen: dict[Site, Tensor]
    head: Head | None = None

    def _chunks(self) -> Iterator[Float[Tensor, "chunk d"]]:
        most = states_at_once(self.states.device, has_head=self.head is not None)
        return map(self.unembed, self.states.tensor_split(ceil(len(self.states) / most)))

    def _slabs(self, chunk: Float[Tensor, "chunk d"], wanted: Int[Tensor, "wanted"] | None = None) -> Iterator[Slab]:
        if self.head is None:
            return iter([Slab(torch.arange(chunk.shape[1], device=chunk.device), chunk)])
        return self.head.slabs(chunk, wanted)

    def logits(self) -> Float[Tensor, "read vocab"]:
        return torch.cat([self._whole(chunk) for chunk in self._chunks()])[self.index]

    def logits_in_parts(self) -> Iterator[tuple[slice, Float[Tensor, "part vocab"]]]:
        """The same for a few reads at a time, as tensors that the caller may overwrite."""
        most = states_at_once(self.states.device, has_head=False)
        for part in even_slices(len(self.index), ceil(len(self.index) / most)):
            yield part, self._whole(self.unembed(self.states[self.index[part]]))

    def _whole(self, chunk: Float[Tensor, "chunk d"]) -> Float[Tensor, "chunk vocab"]:
        return torch.cat([slab.logits for slab in self._slabs(chunk)], -1)

    def greedy(self) -> list[int]:
        """Each read's likeliest token, or `NOT_FINITE`. This is a decode step's one wait for the device."""
        no_others = self.index[:0]
        return torch.cat([_likeliest(self._slabs(chunk, no_others)) for chunk in self._chunks()])[self.index].tolist()

    def log_probs(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """The log-probability of one token at each read, in nats."""
        return self._relative(tokens, to_best=False)

    def regret(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """By how many nats the model prefers its own choice to one token at each read."""
        return -self._relative(tokens, to_best=True)

    def _relative(self, tokens: Sequence[int], to_best: bool) -> Float[Tensor, "read"]:
        """One token's logit at each read, less the highest logit there, or less their log-sum-exp."""
        total: Callable[[Tensor, int], Tensor] = torch.amax if to_best else torch.logsumexp
        asked = torch.tensor(tokens, device=self.index.device)
        first = 0
        order, values = [], []
        for chunk in self._chunks():
            reads = ((self.index >= first) & (self.index < first + len(chunk))).nonzero()[:, 0]
            state, wanted = self.index[reads] - first, asked[reads]
            picked = torch.zeros(len(reads), device=reads.device)
            totals = []
            for shown, narrow in self._slabs(chunk, wanted if to_best else None):
                logits = narrow.to(torch.promote_types(narrow.dtype, torch.float32))
                column = torch.searchsorted(shown, wanted).clamp(max=len(shown) - 1)
                picked = torch.where(shown[column] == wanted, logits[state, column], picked)
                totals.append(total(logits, -1))
            order.append(reads)
            values.append(picked - total(torch.stack(totals), 0)[state])
            first += len(chunk)
        return torch.cat(values)[torch.cat(order).argsort()].clamp(min=-1e4)  # a banned token's −inf must reach no mean


def states_at_once(device: torch.device, has_head: bool) -> int:
    """Logits dwarf everything else in a pass, and on a CPU a fresh large tensor costs more than filling it."""
    return 128 if device.type == "cpu" and not has_head else 1024


def relative_gap(ours: Float[Tensor, "row vocab"], theirs: Float[Tensor, "row vocab"]) -> float:
    """How far two sets of logits differ, as a share of their spread."""
    ours, theirs = (logits.log_softmax(-1).nan_to_num(nan=torch.nan, neginf=0.0) for logits in (ours, theirs))
    return float((ours - theirs).square().mean().sqrt() / theirs.std())


def _likeliest(slabs: Iterator[Slab]) -> Int[Tensor, "state"]:
    tokens, logits = next(slabs)
    top, column = logits.max(-1)
    token = tokens[column]
    for tokens, logits in slabs:  # a maximum is far cheaper than its place, and most slabs hold no row's best
        best = logits.amax(-1)
        better = (best > top).nonzero()[:, 0]
        token[better] = tokens[logits[better].argmax(-1)]
        top = torch.maximum(top, best)
    return token.where(top.isfinite(), NOT_FINITE)


@runtime_checkable
class Batch(Protocol):
    """Rows in flight, on either route."""

    def prefill(self, watch: Watch) -> Readout:
        """Run every row's tokens, and read its positions."""

    def step(self, live: Ints, tokens: Ints, watch: Watch) -> Readout:
        """Give one more token to each row numbered in `live`, and drop the others."""
