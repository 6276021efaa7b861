"""Causal attention for a flat list of nodes, over a pool of keys and values that rows share."""

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tl_window.engine.trie import Nodes

LANE_WIDTH = 64
GATHER_BYTES = {"cpu": 6 * 2**20}  # small enough to stay in the processor's cache


class Lanes:
    """Some nodes laid out for attention. A lane is a run of one row's nodes, which see the same history."""

    def __init__(self, nodes: Nodes, part: slice, device: torch.device) -> None:
        row, position = nodes.row[part], nodes.position[part]
        number = np.arange(len(row))
        starts = np.flatnonzero(np.diff(row, prepend=-1))
        runs = np.diff(starts, append=len(row))
        width = min(int(np.sort(runs)[len(runs) * 3 // 4]), LANE_WIDTH)
        column = (number - np.repeat(starts, runs)) % width
        heads = np.flatnonzero(column == 0)
        tails = np.append(heads[1:], len(row)) - 1
        queries = np.minimum(heads[:, None] + np.arange(width), tails[:, None])
        history = np.arange(position.max() + 1)
        # Past a lane's end, repeat its last key: a masked NaN from another row would still spread.
        keys = nodes.slots[row[heads, None], np.minimum(history, position[tails, None])]
        back = ((column == 0).cumsum() - 1) * width + column

        self.width = width
        self.queries, self.keys, self.back, self._position = (
            torch.from_numpy(array).to(device, non_blocking=True) for array in (queries, keys, back, position[queries])
        )
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def _mask(self, window: int | None, group: int) -> Bool[Tensor, "lane 1 query key"]:
        if (window, group) not in self._masks:
            age = self._position[..., None] - torch.arange(self.keys.shape[1], device=self.keys.device)
            seen = (age >= 0) & (age < window) if window else age >= 0
            self._masks[window, group] = repeat(seen, "lane query key -> lane 1 (query g) key", g=group)
        return self._masks[window, group]

    def attend(
        self,
        q: Float[Tensor, "node head d_head"],
        pool: Float[Tensor, "slot 2 kv_head d_head"],
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Float[Tensor, "node head d_head"]:
        """Each node's attention output. Query heads that share a key head are run as extra queries."""
        group = q.shape[1] // pool.shape[2]
        laid = q[:, None] if self.width == 1 else q[self.queries]
        laid = rearrange(laid, "lane query (kv g) d -> lane kv (query g) d", g=group)
        lane_bytes = self.keys.shape[1] * pool.stride(0) * pool.element_size()
        most = max(1, GATHER_BYTES.get(q.device.type, 2**28) // lane_bytes)
        outputs = []
        for queries, slots, mask in zip(
            *(x.split(most) for x in (laid, self.keys, self._mask(window, group))), strict=True
        ):
            history = pool.index_select(0, slots.flatten())
            k, v = rearrange(history, "(lane key) two kv d -> two lane kv key d", lane=len(slots))
            outputs.append(_attention(queries, k, v, mask, scale, softcap))
        z = rearrange(torch.cat(outputs), "lane kv (query g) d -> (lane query) (kv g) d", g=group)
        return z if self.width == 1 else z[self.back]


def _attention(
    q: Float[Tensor, "lane head query d"],
    k: Float[Tensor, "lane head key d"],
    v: Float[Tensor, "lane head key d"],
    mask: Bool[Tensor, "lane 1 query key"],
    scale: float,
    softcap: float | None,
) -> Float[Tensor, "lane head query d"]:
    if not (softcap or q.requires_grad):  # the fused kernel has no soft cap, and no second derivative
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    wide = torch.promote_types(q.dtype, torch.float32)
    return scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=wide).to(v.dtype) @ v
