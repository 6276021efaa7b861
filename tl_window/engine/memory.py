"""How much memory a batch may use, and how much its rows take."""

from collections.abc import Sequence

import psutil
import torch

from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.packed.attention import cache_dtype
from tl_window.engine.packed.stages import chunk_nodes
from tl_window.engine.readout import states_at_once
from tl_window.engine.routes import Route
from tl_window.engine.rows import FOREVER, Row

CPU_DEFAULT = 4 * 2**30  # larger batches are no faster on a CPU
OUT_OF_MEMORY = (
    "out of memory",  # CUDA's driver, and MPS's allocator
    "can't allocate memory",  # a CPU on Linux and macOS
    "not enough memory",  # and on Windows
    "_alloc_failed",  # cuBLAS and cuDNN
    "invalid buffer size",  # Metal, for one large tensor
    "insufficient memory",  # and for a queue of work
    "bad_alloc",  # C++
    "bad allocation",
)


def available(device: torch.device) -> int:
    """The default memory limit in bytes: half of what is free."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
    return min(free_on_host() // 2, CPU_DEFAULT)


def free_on_host() -> int:
    return psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only CUDA has an exception of its own for that."""
    said = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in said for sign in OUT_OF_MEMORY)


def sampling_bytes(adapter: ModelAdapter, rows: int) -> int:
    """A sampler holds the whole vocabulary's weights for some rows at a time, in up to four fp32 copies."""
    return min(rows, states_at_once(adapter.device, has_head=False)) * adapter.model.cfg.d_vocab * 4 * 4


def _mlp_numbers(adapter: ModelAdapter) -> int:
    """How many numbers the widest MLP holds for a token. In a mixture, the token is copied for each chosen expert."""
    sizes = adapter.sizes
    chosen = getattr(getattr(adapter.wrapped, "config", None), "num_experts_per_tok", None)
    in_mixtures = [
        (chosen or len(widths)) * (4 * widths[0] + 3 * sizes.d_model) + 4 * widths[-1]
        for widths in sizes.expert_widths
        if widths
    ]
    return max(4 * max(sizes.dense_widths), *in_mixtures, 0)


class Footprint:
    """An upper estimate of the bytes that rows take, which counts on no sharing.

    Rows will grow by `horizon` tokens, and autograd will keep `graphs` passes' worth of activations. For each token,
    `watched` more numbers are held.
    """

    def __init__(self, adapter: ModelAdapter, route: Route, horizon: int, graphs: int, watched: int) -> None:
        cfg, sizes = adapter.model.cfg, adapter.sizes
        self._fast = route.is_fast
        self._whole_logits = route.whole_logits
        self._horizon = horizon
        self._heads: int = cfg.n_heads
        self._vocab: int = cfg.d_vocab
        self._kept_blocks = graphs * sizes.n_layers
        self._block_numbers = 8 * sizes.d_model + (_mlp_numbers(adapter) or 16 * sizes.d_model)
        self._held_numbers = 6 * sizes.d_model + watched
        self._tokens_in_block = chunk_nodes(adapter.device) if route.runs_in_chunks and not graphs else FOREVER
        self._number_bytes = max(adapter.dtype.itemsize, 4) if graphs else adapter.dtype.itemsize
        cached_numbers = 2 * sizes.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        cached_bytes = max(self._number_bytes, cache_dtype(adapter.device, adapter.dtype).itemsize)
        self._cache_bytes: int = cached_numbers * cached_bytes

    def of_row(self, tokens: int, reads: int) -> int:
        length = tokens + self._horizon
        scores = 3 * self._heads * tokens
        numbers = tokens * (self._held_numbers + self._kept_blocks * (self._block_numbers + scores))
        if self._kept_blocks or not self._fast:
            numbers += 2 * reads * self._vocab
        if not self._fast:
            numbers += length * (scores + 2 * self._vocab)
        cache = length * self._cache_bytes if self._horizon or not self._fast else 0
        masks = self._heads * tokens**2
        return numbers * self._number_bytes + cache + masks

    def _of_block(self, tokens: int) -> int:
        """What the block that is running takes. The fast route sends it the tokens in chunks."""
        return min(tokens, self._tokens_in_block) * self._block_numbers * self._number_bytes

    def _of_logits(self, reads: int) -> int:
        """In the model's dtype, and twice in fp32 on the way to log-probabilities."""
        return min(reads, self._whole_logits) * self._vocab * (self._number_bytes + 8)

    def largest_batch(
        self, groups: Sequence[Sequence[Row]], start: int, most_bytes: float, most_rows: int
    ) -> tuple[int, int]:
        """Where the batch that begins at `start` ends, and its bytes. Every row counts as the longest."""
        rows = longest = reads = cost = 0
        for stop in range(start, len(groups)):
            rows += len(groups[stop])
            longest = max(longest, *(len(row.prompt) + len(row.opening) for row in groups[stop]))
            reads = max(reads, 1, *(len(row.reads) for row in groups[stop]))
            wanted = rows * self.of_row(longest, reads) + self._of_block(rows * longest) + self._of_logits(rows * reads)
            if stop > start and (wanted > most_bytes or rows > most_rows):
                return stop, cost
            cost = wanted
        return len(groups), cost
