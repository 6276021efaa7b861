"""What a pass gives back: the logits at the positions read, and whatever was watched on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.engine.kernels import Product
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
    head: Product | None = None

    def _chunks(self) -> Iterator[Iterator[Float[Tensor, "state slab"]]]:
        """The logits of a few states at a time, each in slabs of the vocabulary."""
        # Logits dwarf everything else in a pass, and on a CPU a fresh large tensor costs more than filling it.
        most = 128 if self.states.is_cpu and self.head is None else 1024
        for chunk in map(self.unembed, self.states.tensor_split(-(-len(self.states) // most))):
            yield iter([chunk]) if self.head is None else self.head.slabs(chunk)

    def logits(self) -> Float[Tensor, "read vocab"]:
        return torch.cat([torch.cat(list(slabs), -1) for slabs in self._chunks()])[self.index]

    def greedy(self) -> list[int]:
        """Each read's likeliest token, or `NOT_FINITE`. This is a decode step's one wait for the device."""
        return torch.cat([_likeliest(slabs) for slabs in self._chunks()])[self.index].tolist()

    def log_probs(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """The log-probability of one token at each read, in nats."""
        return self._relative(tokens, torch.logsumexp)

    def regret(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """By how many nats the model prefers its own choice to one token at each read."""
        return -self._relative(tokens, torch.amax)

    def _relative(self, tokens: Sequence[int], total: Callable[[Tensor, int], Tensor]) -> Float[Tensor, "read"]:
        """One token's logit at each read, less the `total` of all the logits there."""
        wanted = torch.tensor(tokens, device=self.index.device)
        picked = torch.zeros(len(tokens), device=wanted.device)
        totals, state = [], self.index
        for slabs in self._chunks():
            parts, token = [], wanted
            for slab in slabs:
                logits = slab.to(torch.promote_types(slab.dtype, torch.float32))
                near = state.clamp(0, len(logits) - 1), token.clamp(0, logits.shape[1] - 1)
                picked = torch.where((near[0] == state) & (near[1] == token), logits[near], picked)
                parts.append(total(logits, -1))
                token = token - logits.shape[1]
            totals.append(total(torch.stack(parts), 0))
            state = state - len(totals[-1])
        return (picked - torch.cat(totals)[self.index]).clamp(min=-1e4)  # a banned token's −inf must not reach a mean


def _likeliest(slabs: Iterator[Float[Tensor, "state slab"]]) -> Int[Tensor, "state"]:
    first = next(slabs)
    (top, token), start = first.max(-1), first.shape[1]
    for slab in slabs:  # a maximum is far cheaper than its place, and most slabs hold no row's best
        best = slab.amax(-1)
        better = (best > top).nonzero()[:, 0]
        if len(better):
            token[better] = start + slab[better].argmax(-1)
        top, start = torch.maximum(top, best), start + slab.shape[1]
    return token.where(top.isfinite(), NOT_FINITE)


@runtime_checkable
class Batch(Protocol):
    """Rows in flight, on either route."""

    def prefill(self, watch: Watch) -> Readout:
        """Run every row's tokens, and read its positions."""

    def step(self, live: Sequence[int], tokens: Sequence[int], watch: Watch) -> Readout:
        """Give one more token to each row numbered in `live`, and drop the others."""
