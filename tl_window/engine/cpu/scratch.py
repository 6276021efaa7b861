"""Memory that one rollout leaves to the next. On a CPU, touching fresh pages can take a tenth of a sweep's time."""

from math import prod

import torch
from torch import Tensor

MOST = 2**30  # bytes


class Scratch:
    """A reusable block of memory for each layer, while they come to no more than a limit."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}
        self._limit = 0.0

    def allow(self, size: float) -> float:
        """Set the limit to about `size` bytes, and give it."""
        self._limit = min(size, MOST)
        if self._size() > self._limit:
            self._blocks.clear()
        return self._limit

    def empty(self, layer: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor, which is valid until the next call for the same layer."""
        size = prod(shape) * dtype.itemsize
        block = self._blocks.pop(layer, None)
        if block is None or len(block) < size or block.device != device:
            with torch.inference_mode(False):  # it may next be written to outside that mode
                block = torch.empty(size, dtype=torch.uint8, device=device)
        if self._size() + len(block) <= self._limit:
            self._blocks[layer] = block
        return block[:size].view(dtype).view(shape)

    def _size(self) -> int:
        return sum(map(len, self._blocks.values()))
