"""What a pass gives back: the logits at the positions read, and whatever was watched on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.engine.rows import Site

# Each function gets a site's values `[read d]`, and returns what is worth keeping of them.
Watch = Mapping[Site, Callable[[Tensor], Tensor]]
NOT_FINITE = -1


@dataclass
class Readout:
    """`states` holds each distinct state once, and `index` says which of them each read sees."""

    states: Float[Tensor, "state d"]
    index: Int[Tensor, "read"]
    unembed: Callable[[Tensor], Tensor]
    seen: dict[Site, Tensor]

    def _logits(self) -> Iterator[Float[Tensor, "chunk vocab"]]:
        # Logits dwarf everything else in a pass, and on a CPU a fresh large tensor costs more than filling it.
        most = 128 if self.states.is_cpu else 1024
        for chunk in self.states.tensor_split(-(-len(self.states) // most)):
            yield self.unembed(chunk)

    def logits(self) -> Float[Tensor, "read vocab"]:
        return torch.cat(list(self._logits()))[self.index]

    def greedy(self) -> list[int]:
        """Each read's likeliest token, or `NOT_FINITE`. This is a decode step's one wait for the device."""
        tops = (logits.max(-1) for logits in self._logits())
        return torch.cat([token.where(top.isfinite(), NOT_FINITE) for top, token in tops])[self.index].tolist()

    def log_probs(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """The log-probability of one token at each read, in nats."""
        return self._pick(tokens, lambda logits: logits.log_softmax(-1))

    def regret(self, tokens: Sequence[int]) -> Float[Tensor, "read"]:
        """By how many nats the model prefers its own choice to one token at each read."""
        return -self._pick(tokens, lambda logits: logits.sub_(logits.amax(-1, keepdim=True)))

    def _pick(self, tokens: Sequence[int], normalise: Callable[[Tensor], Tensor]) -> Float[Tensor, "read"]:
        wanted = torch.tensor(tokens, device=self.index.device)
        picked, first = torch.zeros(len(tokens), device=wanted.device), 0
        for logits in self._logits():
            scores = normalise(logits.to(torch.promote_types(logits.dtype, torch.float32)))
            local = self.index - first
            here = (local >= 0) & (local < len(scores))
            picked = torch.where(here, scores[local.clamp(0, len(scores) - 1), wanted], picked)
            first += len(scores)
        return picked.clamp(min=-1e4)  # a banned token's −inf must not reach a mean


@runtime_checkable
class Batch(Protocol):
    """Rows in flight, on either route."""

    def prefill(self, watch: Watch) -> Readout:
        """Run every row's tokens, and read its positions."""

    def step(self, live: Sequence[int], tokens: Sequence[int], watch: Watch) -> Readout:
        """Give one more token to each row numbered in `live`, and drop the others."""
