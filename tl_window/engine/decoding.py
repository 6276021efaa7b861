"""The one greedy decode loop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.engine.lens import Lens
from tl_window.engine.readout import NOT_FINITE, Batch
from tl_window.engine.rows import Row
from tl_window.geometry import alignment
from tl_window.progress import report

GiveUp = Callable[[list[int]], bool]


@dataclass
class Rollout:
    """A reply's tokens, without the end token, and why it stopped: `end`, `horizon`, `collapse` or `non-finite`.

    `cosine` is the mean, over reply steps, of the residual's cosine with the row's probe.
    """

    tokens: list[int]
    stop: str = "horizon"
    cosine: float = float("nan")


def decode(
    batch: Batch, lens: Lens, rows: Sequence[Row], horizon: int, ends: Collection[int], give_up: GiveUp | None
) -> list[Rollout]:
    """Extend each row by its likeliest token until it ends, fills the horizon, or is given up."""
    rollouts = [Rollout(list(row.opening)) for row in rows]
    probes = _Probes(lens, rows)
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
        readout = batch.step(live, [rollouts[i].tokens[-1] for i in live], probes.watch(live))
    for rollout, cosine in zip(rollouts, (probes.total / probes.steps).tolist(), strict=True):
        rollout.cosine = cosine
    return rollouts


class _Probes:
    """Sums each row's measured cosine on the device as the batch decodes."""

    def __init__(self, lens: Lens, rows: Sequence[Row]) -> None:
        self._centred = lens.centred
        self._sites = [row.probe and row.probe.site for row in rows]
        blank = torch.zeros(lens.d_model)
        vectors = [blank if row.probe is None or row.probe.vector is None else row.probe.vector for row in rows]
        self._vectors = torch.stack(vectors).to(lens.device)
        self.total, self.steps = (torch.zeros(len(rows), device=lens.device) for _ in range(2))

    def watch(self, live: list[int]) -> dict:
        places: dict = {}
        for read, row in enumerate(live):
            if self._sites[row]:
                places.setdefault(self._sites[row], []).append((read, row))
        return {site: partial(self._add, pairs) for site, pairs in places.items()}

    def _add(self, pairs: list[tuple[int, int]], resid: Float[Tensor, "read d_model"]) -> Float[Tensor, "probed"]:
        read, row = torch.tensor(pairs).T.to(resid.device, non_blocking=True)
        cosine = alignment(resid[read], self._vectors[row], self._centred)
        self.total[row] += cosine
        self.steps[row] += 1
        return cosine
