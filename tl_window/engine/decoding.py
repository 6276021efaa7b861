"""The one decode loop."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.geometry import alignment
from tl_window.core.progress import report
from tl_window.core.replies import Reply, StopReason, UndosedResiduals, ends_in_loop
from tl_window.core.sampling import Sampling
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.devices import sent_to
from tl_window.engine.readout import NOT_FINITE, Batch, Watch
from tl_window.engine.rows import Row, Site
from tl_window.engine.samplers import Sampler
from tl_window.engine.text import Tokenizer


def decode(
    batch: Batch,
    adapter: ModelAdapter,
    tokenizer: Tokenizer,
    rows: Sequence[Row],
    horizon: int,
    sampling: Sampling,
    loop_length: int,
    keep_undosed: bool,
) -> list[Reply]:
    """Extend each row token by token, until it ends, fills the horizon, or is stuck in a loop."""
    tokens = [list(row.opening) for row in rows]
    stops: dict[int, StopReason] = {}
    sampler = Sampler(sampling, rows)
    cosines = _cosines(adapter, rows)
    routed = _routed_shares(adapter, rows)
    undosed = _UndosedBuffer(adapter, rows, horizon, keep_undosed)

    live = list(range(len(rows)))
    readout = batch.prefill({**cosines.watch(live), **routed.watch(live)})
    while True:
        for i, token in zip(live, sampler.next_tokens(readout, live), strict=True):
            if token == NOT_FINITE:
                stops[i] = StopReason.NON_FINITE
            elif token in tokenizer.end_tokens:
                stops[i] = StopReason.END
            else:
                tokens[i].append(token)
                if len(tokens[i]) >= horizon:
                    stops[i] = StopReason.HORIZON
                elif loop_length and ends_in_loop(tokens[i], loop_length):
                    stops[i] = StopReason.COLLAPSE
        live = [i for i in live if i not in stops]
        if not live:
            break
        report(len(tokens[live[0]]) / horizon)
        watch = {**cosines.watch(live), **routed.watch(live), **undosed.watch(live)}
        readout = batch.step(live, [tokens[i][-1] for i in live], watch)

    replies = []
    for i, (row, cosine, share) in enumerate(zip(rows, cosines.means(), routed.means(), strict=True)):
        text = tokenizer.reply_text(row.prompt, tokens[i])
        cuts = tokenizer.cuts(text, tokens[i])
        replies.append(Reply(text, stops[i], tuple(tokens[i]), cuts, cosine, share, undosed.of_row(i, tokens[i])))
    return replies


def _watch_own_sites(
    sites: Sequence[Site | None], live: Sequence[int], take: Callable[[Tensor, Tensor], Tensor]
) -> Watch:
    """A watch that calls `take` with the numbers and the residuals of the live rows, each at its own site."""
    reads_and_rows: dict[Site, list[tuple[int, int]]] = {}
    for read, row in enumerate(live):
        if site := sites[row]:
            reads_and_rows.setdefault(site, []).append((read, row))

    def at_site(pairs: list[tuple[int, int]], resid: Float[Tensor, "read d_model"]) -> Tensor:
        read, row = sent_to(resid.device, torch.tensor(pairs).T)
        return take(row, resid[read])

    return {site: partial(at_site, pairs) for site, pairs in reads_and_rows.items()}


class _StepMeans:
    """The mean over a reply's steps of `measure(row, values)` at each row's own site; NaN for a row that has none."""

    def __init__(
        self, sites: Sequence[Site | None], measure: Callable[[Tensor, Tensor], Tensor], device: torch.device
    ) -> None:
        self._sites = sites
        self._measure = measure
        self._total = torch.zeros(len(sites), device=device)
        self._steps = torch.zeros_like(self._total)

    def watch(self, live: Sequence[int]) -> Watch:
        return _watch_own_sites(self._sites, live, self._add)

    def means(self) -> list[float]:
        return (self._total / self._steps).tolist()

    def _add(self, row: Int[Tensor, "row"], values: Float[Tensor, "row n"]) -> Float[Tensor, "row"]:
        measured = self._measure(row, values)
        self._total[row] += measured
        self._steps[row] += 1
        return measured


def _cosines(adapter: ModelAdapter, rows: Sequence[Row]) -> _StepMeans:
    edits = [row.cosine_with for row in rows]
    blank = torch.zeros(adapter.sizes.d_model)
    writes = torch.stack([blank if edit is None or edit.vector is None else edit.vector for edit in edits])
    writes = writes.to(adapter.device)

    def cosine(row: Int[Tensor, "row"], resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row"]:
        return alignment(resid, writes[row], adapter.sizes.centred)

    return _StepMeans([edit.site if edit else None for edit in edits], cosine, adapter.device)


def _routed_shares(adapter: ModelAdapter, rows: Sequence[Row]) -> _StepMeans:
    sites = [Site("routing", row.routed_to[0]) if row.routed_to else None for row in rows]
    experts = torch.tensor([row.routed_to[1] if row.routed_to else 0 for row in rows], device=adapter.device)

    def is_routed(row: Int[Tensor, "row"], weights: Float[Tensor, "row expert"]) -> Float[Tensor, "row"]:
        return (weights.gather(1, experts[row, None])[:, 0] != 0).float()

    return _StepMeans(sites, is_routed, adapter.device)


class _UndosedBuffer:
    """Keeps each reply token's residual just below its row's edits, where it is still the undosed model's."""

    def __init__(self, adapter: ModelAdapter, rows: Sequence[Row], horizon: int, keep: bool) -> None:
        self._sites: list[Site | None] = []
        for row in rows:
            block = min((edit.site.first_block for edit in row.edits), default=adapter.sizes.n_layers)
            is_kept = keep and block > 0 and not row.opening
            self._sites.append(Site("unedited", block - 1) if is_kept else None)
        self._resid: Float[Tensor, "row step d_model"] | None = None
        self._horizon = horizon
        self._steps = 0

    def watch(self, live: Sequence[int]) -> Watch:
        """The watch for the next step."""
        self._steps += 1
        return _watch_own_sites(self._sites, live, self._put)

    def _put(self, row: Int[Tensor, "kept"], resid: Float[Tensor, "kept d_model"]) -> Float[Tensor, "kept d_model"]:
        if self._resid is None:
            self._resid = resid.new_empty(len(self._sites), self._horizon, resid.shape[1])
        self._resid[row, self._steps - 1] = resid
        return resid

    def of_row(self, row: int, tokens: Sequence[int]) -> UndosedResiduals | None:
        site = self._sites[row]
        if site is None or self._resid is None:
            return None
        run = tuple(tokens[:-1])  # the last token may never have gone through the model
        return UndosedResiduals(site.layer + 1, run, self._resid[row, : len(run)])
