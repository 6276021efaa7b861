"""Causal attention for a flat list of nodes, over a cache of keys and values that rows share."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from tl_window.core.stats import Ints
from tl_window.engine.devices import sent_to

SEGMENT_WIDTH = 64
SEGMENT_COST = 8  # copying a history takes about as long as this many queries of it
GATHER_BYTES = {"cpu": 4 * 2**20}  # small enough to stay in the processor's cache
# Not cuDNN, which plans anew for each shape, and every decode step has a new one.
BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a rollout keeps keys and values. On a CPU, only fp32 can be attended to in place."""
    return torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype


class Scoring(NamedTuple):
    """How a layer turns products into attention. A head's sink is one more score, for a key whose value is zero."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Float[Tensor, "head"] | None = None


class _Links(NamedTuple):
    """Which of the cache's vectors each query (one head of one node) attends to."""

    keys: Int[Tensor, "query key"]
    bias: Float[Tensor, "query key"]  # −inf where a key is not seen
    pattern: Tensor  # the keys that are seen, as a sparse matrix that takes their scores
    place: Int[Tensor, "query_key"]  # where each key stands among the pattern's values


class AttentionLayout:
    """Some nodes laid out for attention. A segment is a run of one row's nodes, which see the same history.

    `slots` says where each token's keys and values are cached. All that grows with the history is made on its device.
    """

    def __init__(self, row: Ints, position: Ints, slots: Int[Tensor, "row position"]) -> None:
        number = np.arange(len(row))
        starts = np.flatnonzero(np.diff(row, prepend=-1))
        runs = np.diff(starts, append=len(row))
        width = _cheapest_width(runs)
        column = (number - np.repeat(starts, runs)) % width
        firsts = np.flatnonzero(column == 0)
        lasts = np.append(firsts[1:], len(row)) - 1
        queries = np.minimum(firsts[:, None] + np.arange(width), lasts[:, None])
        back = ((column == 0).cumsum() - 1) * width + column

        def sent(array: Ints) -> Tensor:
            return sent_to(slots.device, torch.from_numpy(array))

        self._width = width
        self._position = sent(position[queries])
        self._queries = sent(queries.ravel()) if width > 1 else None
        self._back = sent(back) if width > 1 else None
        self._history = torch.arange(position.max() + 1, device=slots.device)
        # Past a segment's end, repeat its last key: a masked NaN from another row would still spread.
        self._keys = slots[sent(row[firsts, None]), self._history.minimum(self._position[:, -1:])]
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._links: dict[tuple[int | None, int, torch.Size], _Links] = {}

    def attend(
        self, q: Float[Tensor, "node head d_head"], kv_cache: Float[Tensor, "slot 2 kv_head d_head"], scoring: Scoring
    ) -> Float[Tensor, "node head d_head"]:
        """Each node's attention output."""
        # With one query to a segment, copying a history costs more than using it. Torch can leave it in place, but
        # only in fp32, and on a GPU that is unmeasured.
        in_place = self._width == 1 and q.is_cpu and q.dtype == torch.float32 and not torch.is_grad_enabled()
        return (self._in_place if in_place else self._gathered)(q, kv_cache, scoring)

    def _seen(self, window: int | None) -> Bool[Tensor, "segment query key"]:
        """The keys that each query may see."""
        age = self._position[..., None] - self._history
        return (age >= 0) & (age < window) if window else age >= 0

    def _gathered(self, q: Tensor, kv_cache: Tensor, scoring: Scoring) -> Float[Tensor, "node head d_head"]:
        """Copy each segment's history out of the cache. Query heads that share a key head run as extra queries."""
        window, group = scoring.window, q.shape[1] // kv_cache.shape[2]
        if (window, group) not in self._masks:
            seen = self._seen(window)
            self._masks[window, group] = repeat(seen, "segment query key -> segment 1 (query g) key", g=group)
        laid = q if self._queries is None else q.index_select(0, self._queries)
        laid = rearrange(laid, "(segment query) (kv g) d -> segment kv (query g) d", g=group, query=self._width)
        segment_bytes = self._keys.shape[1] * kv_cache.stride(0) * kv_cache.element_size()
        most = max(1, GATHER_BYTES.get(q.device.type, 2**28) // segment_bytes)
        sinks = scoring.sinks
        if sinks is not None:
            sinks = repeat(sinks, "(kv g) -> kv (query g)", g=group, query=self._width)
        outputs = []
        masks = self._masks[window, group]
        for queries, slots, mask in zip(laid.split(most), self._keys.split(most), masks.split(most), strict=True):
            history = kv_cache.index_select(0, slots.flatten())
            k, v = rearrange(history, "(segment key) two kv d -> two segment kv key d", segment=len(slots))
            outputs.append(_attention(queries, k, v, mask, scoring.scale, scoring.softcap, sinks))
        z = rearrange(torch.cat(outputs), "segment kv (query g) d -> (segment query) (kv g) d", g=group)
        return z if self._back is None else z.index_select(0, self._back)

    def _in_place(self, q: Tensor, kv_cache: Tensor, scoring: Scoring) -> Float[Tensor, "node head d_head"]:
        """The scores are some entries of one product with the whole cache, and the output is a weighted lookup."""
        scale, window, softcap, sinks = scoring
        kind = window, q.shape[1], kv_cache.shape
        if kind not in self._links:
            self._links[kind] = self._link(*kind)
        links, vectors = self._links[kind], kv_cache.flatten(0, 2)
        torch.sparse.sampled_addmm(links.pattern, q.flatten(0, 1), vectors.T, beta=0, alpha=scale, out=links.pattern)
        scores = _capped(links.pattern.values(), softcap).index_select(0, links.place).view_as(links.bias)
        weights = _weights(scores.add_(links.bias), None if sinks is None else sinks.repeat(len(q)))
        values = vectors[kv_cache.shape[2] :]  # a value stands this far after its key
        return embedding_bag(links.keys, values, mode="sum", per_sample_weights=weights).view(q.shape)

    def _link(self, window: int | None, heads: int, cache_shape: torch.Size) -> _Links:
        slots, two, kv_heads, _ = cache_shape
        seen = self._seen(window).numpy()
        keys = self._keys.numpy()[:, None] * (two * kv_heads) + np.arange(heads)[:, None] // (heads // kv_heads)
        bounds = np.append(0, seen.sum(-1).repeat(heads).cumsum())
        place = bounds[:-1].reshape(-1, heads, 1) + np.maximum(seen.cumsum(-1) - 1, 0)
        bias = np.where(seen[:, 0], np.float32(0), np.float32(-np.inf)).repeat(heads, 0)
        columns = torch.from_numpy(keys[seen.repeat(heads, 1)])
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            pattern = torch.sparse_csr_tensor(
                torch.from_numpy(bounds),
                columns,
                torch.zeros(len(columns), dtype=torch.float32, device="cpu"),
                (len(bias), slots * two * kv_heads),
                device="cpu",
            )
        return _Links(
            torch.from_numpy(keys).flatten(0, 1), torch.from_numpy(bias), pattern, torch.from_numpy(place).flatten()
        )


def _cheapest_width(runs: Ints) -> int:
    """Narrow segments copy a long run's history many times, and wide ones pad a short run."""
    widths = np.arange(1, min(runs.max(), SEGMENT_WIDTH) + 1)
    segments = np.ceil(runs[:, None] / widths).sum(0)
    return int(widths[(segments * (widths + SEGMENT_COST)).argmin()])


def _capped(scores: Float[Tensor, "*score"], softcap: float | None) -> Float[Tensor, "*score"]:
    return softcap * (scores / softcap).tanh() if softcap else scores


def _weights(scores: Float[Tensor, "*query key"], sinks: Float[Tensor, "..."] | None) -> Float[Tensor, "*query key"]:
    wide = torch.promote_types(scores.dtype, torch.float32)
    if sinks is None:
        return scores.softmax(-1, dtype=wide)
    with_sink = torch.cat([scores, sinks[..., None].expand_as(scores[..., :1])], -1)
    return with_sink.softmax(-1, dtype=wide)[..., :-1].contiguous()


def _attention(
    q: Float[Tensor, "segment head query d"],
    k: Float[Tensor, "segment head key d"],
    v: Float[Tensor, "segment head key d"],
    mask: Bool[Tensor, "segment 1 query key"],
    scale: float,
    softcap: float | None,
    sinks: Float[Tensor, "head query"] | None,
) -> Float[Tensor, "segment head query d"]:
    if sinks is None and not (softcap or q.requires_grad):  # the fused kernel has neither, and no second derivative
        with sdpa_kernel(BACK_ENDS):
            return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = _capped(q @ k.mT * scale, softcap)
    return _weights(scores.masked_fill(~mask, -torch.inf), sinks).to(v.dtype) @ v
