"""Copies of a model's weights in 16 bits, laid out once for FBGEMM, which multiplies them in fp32.

A small step waits on reading and repacking the weights. Most checkpoints are stored in 16 bits, so such a copy halves
the reading, ends the repacking, and loses nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.digests import digest_of

FP32_ROUNDING = 2**-24


def compacted(weight: Float[Tensor, "d_out d_in"]) -> torch.ScriptObject | None:
    """The copy, unless fp16 would move the matrix further than fp32's own rounding does."""
    wide = weight.float()
    is_kept = (wide - wide.half()).norm() <= FP32_ROUNDING * wide.norm() < torch.inf
    return torch.ops.quantized.linear_prepack_fp16(wide, None) if is_kept else None


@cache
def has_fbgemm() -> bool:
    """The operators are not public API, and only x86 builds have them."""
    weight = torch.arange(64.0, dtype=torch.float32, device="cpu").view(8, 8)
    linear = SharedLinear(weight, None, "torch")
    try:
        linear.compact = compacted(weight)
        return torch.equal(linear(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False


class _Copy(NamedTuple):
    digest: str  # of the weight that it was made from
    compact: torch.ScriptObject


class CompactWeights:
    """The copies for those of some `linears` that can have one. Each is made again once its weight has changed."""

    def __init__(self, linears: Sequence[SharedLinear]) -> None:
        self._linears = linears
        self._copies: dict[SharedLinear, _Copy] = {}

    @property
    def size(self) -> int:
        """The bytes that the copies take now."""
        return _size_of(self._copies)

    @property
    def digests(self) -> dict[int, str]:
        """Those of the copied weights, by their addresses. They are current while the copies are in use."""
        return {linear.weight.data_ptr(): copy.digest for linear, copy in self._copies.items()}

    @contextmanager
    def in_use(self, room: float) -> Iterator[None]:
        """Inside, the layers use their copies, if all fit in `room` bytes. The weights must not change meanwhile."""
        if _size_of(self._linears) > room:
            self._copies = {}
        elif self._linears:
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                copies = zip(self._linears, threads.map(self._current, self._linears), strict=True)
            self._copies = {linear: copy for linear, copy in copies if copy}
            self._linears = list(self._copies)
        try:
            for linear, copy in self._copies.items():
                linear.compact = copy.compact
            yield
        finally:
            for linear in self._copies:
                linear.compact = None

    def _current(self, linear: SharedLinear) -> _Copy | None:
        weight, kept = linear.weight, self._copies.get(linear)
        digest = digest_of([weight if weight.is_contiguous() else weight.T])
        if kept and kept.digest == digest:
            return kept
        compact = compacted(weight)
        return None if compact is None else _Copy(digest, compact)


def _size_of(linears: Iterable[SharedLinear]) -> int:
    return sum(linear.weight.numel() for linear in linears) * torch.float16.itemsize
