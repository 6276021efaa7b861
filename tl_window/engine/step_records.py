"""What a rollout notes of each row at each step, besides its token."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.geometry import alignment
from tl_window.core.replies import Tokens, UndosedResiduals
from tl_window.core.stats import Ints
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.devices import sent_to
from tl_window.engine.readout import Watch
from tl_window.engine.rows import Row, Site


class _OwnSites:
    """A site for each row, or None."""

    def __init__(self, sites: Sequence[Site | None]) -> None:
        self._is_at = {site: np.array([own == site for own in sites]) for site in set(sites) if site}

    def watch(self, live: Ints, take: Callable[[Tensor, Tensor], Tensor]) -> Watch:
        """A watch that calls `take` with the numbers and the values of the live rows, each at its own site."""

        def at_site(reads: Ints, values: Float[Tensor, "read n"]) -> Tensor:
            read, row = sent_to(values.device, torch.from_numpy(np.stack([reads, live[reads]])))
            return take(row, values[read])

        reads_at = {site: np.flatnonzero(is_at[live]) for site, is_at in self._is_at.items()}
        return {site: partial(at_site, reads) for site, reads in reads_at.items() if len(reads)}


class StepMeans:
    """The mean over a reply's steps of `measure(row, values)` at each row's own site; NaN for a row that has none."""

    def __init__(
        self, sites: Sequence[Site | None], measure: Callable[[Tensor, Tensor], Tensor], device: torch.device
    ) -> None:
        self._own_sites = _OwnSites(sites)
        self._measure = measure
        self._total = torch.zeros(len(sites), device=device)
        self._steps = torch.zeros_like(self._total)

    def watch(self, live: Ints) -> Watch:
        return self._own_sites.watch(live, self._add)

    def means(self) -> list[float]:
        return (self._total / self._steps).tolist()

    def _add(self, row: Int[Tensor, "row"], values: Float[Tensor, "row n"]) -> Float[Tensor, "row"]:
        measured = self._measure(row, values)
        self._total[row] += measured
        self._steps[row] += 1
        return measured


def mean_cosines(adapter: ModelAdapter, rows: Sequence[Row]) -> StepMeans:
    edits = [row.cosine_with for row in rows]
    blank = torch.zeros(adapter.sizes.d_model)
    writes = torch.stack([blank if edit is None or edit.vector is None else edit.vector for edit in edits])
    writes = writes.to(adapter.device)

    def cosine(row: Int[Tensor, "row"], resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row"]:
        return alignment(resid, writes[row], adapter.sizes.centred)

    return StepMeans([edit.site if edit else None for edit in edits], cosine, adapter.device)


def routed_shares(adapter: ModelAdapter, rows: Sequence[Row]) -> StepMeans:
    sites = [Site("routing", row.routed_to[0]) if row.routed_to else None for row in rows]
    experts = torch.tensor([row.routed_to[1] if row.routed_to else 0 for row in rows], device=adapter.device)

    def is_routed(row: Int[Tensor, "row"], weights: Float[Tensor, "row expert"]) -> Float[Tensor, "row"]:
        return (weights.gather(1, experts[row, None])[:, 0] != 0).float()

    return StepMeans(sites, is_routed, adapter.device)


class UndosedBuffer:
    """Keeps each reply token's residual just below its row's edits, where it is still the undosed model's."""

    def __init__(self, adapter: ModelAdapter, rows: Sequence[Row], horizon: int, keep: bool) -> None:
        self._sites: list[Site | None] = []
        for row in rows:
            block = min((edit.site.first_block for edit in row.edits), default=adapter.sizes.n_layers)
            is_kept = keep and block > 0 and not row.opening
            self._sites.append(Site("unedited", block - 1) if is_kept else None)
        self._own_sites = _OwnSites(self._sites)
        self._resid: Float[Tensor, "row step d_model"] | None = None
        self._horizon = horizon
        self._steps = 0

    def watch(self, live: Ints) -> Watch:
        """The watch for the next step."""
        self._steps += 1
        return self._own_sites.watch(live, self._put)

    def _put(self, row: Int[Tensor, "kept"], resid: Float[Tensor, "kept d_model"]) -> Float[Tensor, "kept d_model"]:
        if self._resid is None:
            self._resid = resid.new_empty(len(self._sites), self._horizon, resid.shape[1])
        self._resid[row, self._steps - 1] = resid
        return resid

    def of_row(self, row: int, tokens: Tokens) -> UndosedResiduals | None:
        site = self._sites[row]
        if site is None or self._resid is None:
            return None
        run = tokens[:-1]  # the last token may never have gone through the model
        return UndosedResiduals(site.layer + 1, run, self._resid[row, : len(run)])
