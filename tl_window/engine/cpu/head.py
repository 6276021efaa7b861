"""The unembedding on a CPU, where it is a fifth of a small model's work and its output is too large for the cache."""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.cpu.kernels import FEW_TOKENS, bfloat16_is_faster
from tl_window.engine.cpu.linear import SharedLinear

SLAB = 2**20  # numbers that stay in the processor's cache
PIECE = 2048  # tokens whose weights are rounded at once
ROUNDING = 2**-8  # the most by which bfloat16 rounds, as a share of the number


class Slab(NamedTuple):
    """The logits of some `tokens`, which are in rising order."""

    tokens: Int[Tensor, "token"]
    logits: Float[Tensor, "state token"]


class Head:
    """A model's last product, for one batch: its weights must not change meanwhile."""

    def __init__(self, linear: SharedLinear) -> None:
        self._linear = linear
        unbiased = linear.bias is None or not linear.bias.any()  # a bridge adds a bias of zeros
        self._shortlisting = unbiased and linear.weight.dtype == torch.float32

    def slabs(self, x: Float[Tensor, "state d_model"], wanted: Int[Tensor, "wanted"] | None) -> Iterator[Slab]:
        """The logits of every token; or, if only some are `wanted`, at least those and each state's highest."""
        vocabulary = torch.arange(len(self._linear.weight), device=x.device)
        if self._linear.compact is not None and len(x) <= FEW_TOKENS:
            return iter([Slab(vocabulary, self._linear(x))])
        width = len(vocabulary) if x.requires_grad else 256 * ceil(SLAB / (256 * len(x)))
        if wanted is not None and self._shortlisting and len(x) > FEW_TOKENS and bfloat16_is_faster():
            shortlist = torch.cat([self._contenders(x), wanted]).unique()
            self._shortlisting = len(shortlist) < len(vocabulary) / 4  # on some models the bound is too loose to pay
            if self._shortlisting:
                return (Slab(tokens, self._linear.columns(x, tokens)) for tokens in shortlist.split(width))
        parts = (slice(start, start + width) for start in range(0, len(vocabulary), width))
        return (Slab(vocabulary[part], self._linear.columns(x, part)) for part in parts)

    def _contenders(self, x: Float[Tensor, "state d_model"]) -> Int[Tensor, "token"]:
        """The tokens that a bfloat16 product cannot rule out as some state's likeliest.

        Its error is bounded by Cauchy-Schwarz, so the true maximum is always among them and no result changes.
        """
        rough = x.bfloat16()
        longest, weight_error = self._norms
        summing = x.shape[1] * 2**-22  # the rounding of fp32 sums, here and in the exact product
        error = (x - rough).norm(dim=1) * (longest + weight_error) + x.norm(dim=1) * (weight_error + summing * longest)
        top = torch.full_like(error, -torch.inf)
        close = rough.new_empty(len(self._linear.weight))
        for part, weight in self._rounded():
            logits = nn.functional.linear(rough, weight)
            top.clamp_(min=logits.amax(1))
            # Both logits may be off by the error. Both are then rounded, and so is this floor.
            floor = top - 2 * error - 4 * ROUNDING * (top.abs() + 2 * error)
            close[part] = logits.sub_(floor.bfloat16()[:, None]).amax(0)
        return (~(close < 0)).nonzero()[:, 0]  # a NaN rules nothing out

    @cached_property
    def _norms(self) -> Float[Tensor, "2"]:
        """The longest of the tokens' weight vectors, and the furthest that bfloat16 moves one."""
        weight = self._linear.weight
        moved = weight.new_empty(len(weight))
        gap = torch.empty_like(weight[:PIECE])
        for part, rounded in self._rounded():
            moved[part] = gap[: len(rounded)].copy_(rounded).sub_(weight[part]).norm(dim=1)
        return torch.stack([weight.norm(dim=1).max(), moved.max()])

    def _rounded(self) -> Iterator[tuple[slice, Float[Tensor, "token d_model"]]]:
        """The weights in bfloat16, a piece at a time. One buffer serves all, since fresh ones fragment the heap."""
        weight = self._linear.weight
        buffer = torch.empty_like(weight[:PIECE], dtype=torch.bfloat16)
        for start in range(0, len(weight), PIECE):
            part = slice(start, start + PIECE)
            yield part, buffer[: len(weight[part])].copy_(weight[part])
