"""How much memory a batch may use, and how much a row takes."""

import psutil
import torch

from tl_window.engine.adapter import Lens
from tl_window.engine.packed.attention import cache_dtype

CPU_DEFAULT = 4 * 2**30  # larger batches are no faster on a CPU


def available(device: torch.device) -> int:
    """The default budget in bytes: half of what is free."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
    return min(psutil.virtual_memory().available // 2, CPU_DEFAULT)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only CUDA has an exception of its own for that."""
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


class Footprint:
    """An upper estimate of a row's bytes, which counts on no sharing."""

    def __init__(self, lens: Lens, padded: bool, graphs: int) -> None:
        cfg = lens.model.cfg
        self._size = max(lens.dtype.itemsize, 4 * bool(graphs))
        self._kv = 2 * lens.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        self._kv_size = max(self._size, cache_dtype(lens.device, lens.dtype).itemsize)
        self._heads, self._vocab, self._padded = cfg.n_heads, cfg.d_vocab, padded
        self._block = 8 * lens.d_model + 4 * (max(lens.widths) or 4 * lens.d_model)
        self._kept_blocks = graphs * lens.n_layers

    def __call__(self, tokens: int, steps: int, reads: int) -> int:
        scores = 3 * self._heads * tokens
        total = tokens * self._block + self._kept_blocks * tokens * (self._block + scores)
        total += 2 * reads * self._vocab * bool(self._kept_blocks or self._padded)
        if self._padded:
            total += (tokens + steps) * (scores + 2 * self._vocab)
        cache = (tokens + steps) * self._kv * self._kv_size * bool(steps or self._padded)
        return total * self._size + cache + self._heads * tokens**2  # the last term is attention masks
