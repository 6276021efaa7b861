"""The one greedy decode loop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.geometry import alignment
from tl_window.core.progress import report
from tl_window.engine.adapter import Lens
from tl_window.engine.readout import NOT_FINITE, Batch
from tl_window.engine.rows import Known, Row, Site

GiveUp = Callable[[list[int]], bool]


@dataclass
class Rollout:
    """A reply's tokens, without the end token, and why it stopped: `end`, `horizon`, `collapse` or `non-finite`.

    `cosine` is the mean, over reply steps, of the residual's cosine with the row's probe. `known` is what the
    blocks below the row's writes made of the reply, if that was kept.
    """

    tokens: list[int]
    stop: str = "horizon"
    cosine: float = float("nan")
    known: Known | None = None


def decode(
    batch: Batch,
    lens: Lens,
    rows: Sequence[Row],
    horizon: int,
    ends: Collection[int],
    give_up: GiveUp | None,
    keep: bool,
) -> list[Rollout]:
    """Extend each row by its likeliest token until it ends, fills the horizon, or is given up."""
    rollouts = [Rollout(list(row.opening)) for row in rows]
    probes, keeper = _Probes(lens, rows), _Keeper(lens, rows, horizon, keep)
    live = list(range(len(rows)))
    readout = batch.prefill(probes.watch(live))
    while True:
        for i, token in zip(live, readout.greedy(), strict=True):
            rollout = rollouts[i]
            if token == NOT_FINITE:
                rollout.stop = "non-finite"
            elif token in ends:
                rollout.stop = "end"
            else:
                rollout.tokens.append(token)
                if give_up and len(rollout.tokens) < horizon and give_up(rollout.tokens):
                    rollout.stop = "collapse"
        live = [i for i in live if rollouts[i].stop == "horizon" and len(rollouts[i].tokens) < horizon]
        if not live:
            break
        report(len(rollouts[live[0]].tokens) / horizon)
        readout = batch.step(live, [rollouts[i].tokens[-1] for i in live], probes.watch(live) | keeper.watch(live))
    for i, (rollout, cosine) in enumerate(zip(rollouts, (probes.total / probes.steps).tolist(), strict=True)):
        rollout.cosine, rollout.known = cosine, keeper.known(i, rollout.tokens)
    return rollouts


def _watch(sites: Sequence[Site | None], live: Sequence[int], take: Callable[[Tensor, Tensor], Tensor]) -> dict:
    """A watch that calls `take` with the numbers and the residuals of the live rows, each at its own site."""
    places: dict[Site, list[tuple[int, int]]] = {}
    for read, row in enumerate(live):
        if site := sites[row]:
            places.setdefault(site, []).append((read, row))

    def at_site(pairs: list[tuple[int, int]], resid: Float[Tensor, "read d_model"]) -> Tensor:
        read, row = torch.tensor(pairs).T.to(resid.device, non_blocking=True)
        return take(row, resid[read])

    return {site: partial(at_site, pairs) for site, pairs in places.items()}


class _Probes:
    """Sums each row's measured cosine on the device as the batch decodes."""

    def __init__(self, lens: Lens, rows: Sequence[Row]) -> None:
        self._centred = lens.centred
        self._sites = [row.probe.site if row.probe else None for row in rows]
        blank = torch.zeros(lens.d_model)
        vectors = [blank if row.probe is None or row.probe.vector is None else row.probe.vector for row in rows]
        self._vectors = torch.stack(vectors).to(lens.device)
        self.total, self.steps = (torch.zeros(len(rows), device=lens.device) for _ in range(2))

    def watch(self, live: Sequence[int]) -> dict:
        return _watch(self._sites, live, self._add)

    def _add(self, row: Int[Tensor, "probed"], resid: Float[Tensor, "probed d_model"]) -> Float[Tensor, "probed"]:
        cosine = alignment(resid, self._vectors[row], self._centred)
        self.total[row] += cosine
        self.steps[row] += 1
        return cosine


class _Keeper:
    """Keeps each reply token's residual just below its row's writes, where it is still the undosed model's."""

    def __init__(self, lens: Lens, rows: Sequence[Row], horizon: int, keep: bool) -> None:
        blocks = [min((write.site.first_block for write in row.writes), default=lens.n_layers) for row in rows]
        self._sites = [
            Site("unwritten", block - 1) if keep and block and not row.opening else None
            for row, block in zip(rows, blocks, strict=True)
        ]
        self._resid: Float[Tensor, "row step d_model"] | None = None
        self._horizon, self._steps = horizon, 0

    def watch(self, live: Sequence[int]) -> dict:
        """The watch for the next step."""
        self._steps += 1
        return _watch(self._sites, live, self._put)

    def _put(self, row: Int[Tensor, "kept"], resid: Float[Tensor, "kept d_model"]) -> Float[Tensor, "kept d_model"]:
        if self._resid is None:
            self._resid = resid.new_empty(len(self._sites), self._horizon, resid.shape[1])
        self._resid[row, self._steps - 1] = resid
        return resid

    def known(self, row: int, tokens: Sequence[int]) -> Known | None:
        site, run = self._sites[row], tuple(tokens[:-1])  # the last token may never have gone through the model
        if site is None or self._resid is None:
            return None
        return Known(site.layer + 1, run, self._resid[row, : len(run)])
