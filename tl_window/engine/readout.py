"""What a pass gives back: the logits at the positions read, and whatever was watched on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.engine.head import Head, Slab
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

    def _chunks(self, wanted: Int[Tensor, "read"] | None) -> Iterator[Iterator[Slab]]:
        """The logits of a few states at a time.

        Given a `wanted` token for each read, the slabs may leave out all but those and each state's likeliest.
        """
        # Logits dwarf everything else in a pass, and on a CPU a fresh large tensor costs more than filling it.
        most, first = 128 if self.states.is_cpu and self.head is None else 1024, 0
        for chunk in map(self.unembed, self.states.tensor_split(-(-len(self.states) // most))):
            if self.head is None:
                yield iter([Slab(torch.arange(chunk.shape[1], device=chunk.device), chunk)])
            else:
                here = (self.index >= first) & (self.index < first + len(chunk))
                yield self.head.slabs(chunk, None if wanted is None else wanted[here])
            first += len(chunk)

    def logits(self) -> Float[Tensor, "read vocab"]:
        return torch.cat([torch.cat([slab.logits for slab in slabs], -1) for slabs in self._chunks(None)])[self.index]

    def greedy(self) -> list[int]:
        """Each read's likeliest token, or `NOT_FINITE`. This is a decode step's one wait for the device."""
        chunks = self._chunks(torch.zeros_like(self.index))  # any wanted token will do
        return torch.cat([_likeliest(slabs) for slabs in chunks])[self.index].tolist()

    def log_probs(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """The log-probability of one token at each read, in nats."""
        wanted = torch.tensor(tokens, device=self.index.device)
        return self._relative(wanted, self._chunks(None), torch.logsumexp)

    def regret(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """By how many nats the model prefers its own choice to one token at each read."""
        wanted = torch.tensor(tokens, device=self.index.device)
        return -self._relative(wanted, self._chunks(wanted), torch.amax)

    def _relative(
        self, wanted: Int[Tensor, "read"], chunks: Iterator[Iterator[Slab]], total: Callable[[Tensor, int], Tensor]
    ) -> Float[Tensor, "read"]:
        """The wanted token's logit at each read, less the `total` of the logits there."""
        picked, totals, state = torch.zeros(len(wanted), device=wanted.device), [], self.index
        for slabs in chunks:
            parts = []
            for tokens, logits in slabs:
                logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
                row = state.clamp(0, len(logits) - 1)
                column = torch.searchsorted(tokens, wanted).clamp(max=len(tokens) - 1)
                picked = torch.where((row == state) & (tokens[column] == wanted), logits[row, column], picked)
                parts.append(total(logits, -1))
            totals.append(total(torch.stack(parts), 0))
            state = state - len(totals[-1])
        return (picked - torch.cat(totals)[self.index]).clamp(min=-1e4)  # a banned token's −inf must not reach a mean


def _likeliest(slabs: Iterator[Slab]) -> Int[Tensor, "state"]:
    tokens, logits = next(slabs)
    top, column = logits.max(-1)
    token = tokens[column]
    for tokens, logits in slabs:  # a maximum is far cheaper than its place, and most slabs hold no row's best
        best = logits.amax(-1)
        better = (best > top).nonzero()[:, 0]
        token[better], top = tokens[logits[better].argmax(-1)], torch.maximum(top, best)
    return token.where(top.isfinite(), NOT_FINITE)


@runtime_checkable
class Batch(Protocol):
    """Rows in flight, on either route."""

    def prefill(self, watch: Watch) -> Readout:
        """Run every row's tokens, and read its positions."""

    def step(self, live: Sequence[int], tokens: Sequence[int], watch: Watch) -> Readout:
        """Give one more token to each row numbered in `live`, and drop the others."""
