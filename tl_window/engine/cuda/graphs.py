"""Record a decode step as a CUDA graph. With few rows, launching a step's kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from tl_window.engine.adapter import ModelAdapter

T = TypeVar("T")

MOST_ROWS = 512
MOST_WORK = 5e10  # rows times a block's weights; with more, a GPU is busy anyway


class GraphRecorder:
    """Records the steps of one model, whose blocks have `block_weights` numbers each, for up to `most_rows` rows."""

    def __init__(self, device: torch.device, block_weights: int) -> None:
        self.most_rows = min(MOST_ROWS, int(MOST_WORK / block_weights))
        self._device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # it keeps their pool of memory for the next

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """What does the `step` again, on the same tensors. It serves until the next is recorded."""
        with _on_side_stream(self._device):
            if self._latest is None and _waits_for_device(step):
                self.most_rows = 0
                return step
            graph = torch.cuda.CUDAGraph()
            # Not `torch.cuda.graph`, which first empties the allocator's cache, at the cost of many steps.
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        self._latest = graph

        def replay() -> T:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


def recorder_for(adapter: ModelAdapter) -> GraphRecorder | None:
    """A mixture has none: which of its kernels run depends on where the tokens are routed."""
    if adapter.device.type != "cuda" or any(adapter.sizes.expert_widths):
        return None
    return GraphRecorder(adapter.device, sum(weight.numel() for weight in adapter.model.blocks[0].parameters()))


def _waits_for_device(step: Callable[[], object]) -> bool:
    """A step that looks at its own values cannot be recorded, and the attempt would spoil torch's random numbers."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as warned:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in warned)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """CUDA records on any stream but the default one."""
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(own)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        own.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
