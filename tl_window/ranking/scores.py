"""A ranking of neurons."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.doses import Neuron, as_target
from tl_window.model.subject import Subject
from tl_window.storage.result import Result

Grid = Float[Tensor, "layer d_mlp"]


class Scores(Result):
    """A row per ranked neuron, best first. A `score`'s sign is the sign of dose that the ranker expects to work."""

    shown = ("rank", "target", "score", "by")

    @property
    def values(self) -> Grid:
        """The signed scores; NaN for a neuron that was not ranked."""
        grid = np.full(self.meta["shape"], np.nan, np.float32)
        grid[self._table["layer"], self._table["index"]] = self._table.score
        return torch.from_numpy(grid)

    def top(self, k: int) -> list[Neuron]:
        """The best `k` neurons."""
        check_count("k", k)
        best = self._table.head(k)
        return [Neuron(layer, index) for layer, index in zip(best["layer"], best["index"], strict=True)]

    def rank(self, neuron: object) -> int:
        """A neuron's place in the ranking; 1 is best."""
        place = self.ranks([neuron])[0]
        if np.isnan(place):
            raise ValueError(f"{neuron} is not in this ranking. Widen its layers or its pool.")
        return int(place)

    def ranks(self, neurons: Sequence[object]) -> list[float]:
        """Several neurons' places; NaN for one that was not ranked."""
        places = self._table.set_index("target")["rank"].reindex([str(as_target(neuron)) for neuron in neurons])
        return places.astype(float).tolist()

    def summary(self) -> str:
        return f"{len(self):,} neurons by {self.meta['ranker']}"


def blank_grid(subject: Subject) -> Grid:
    return torch.full((subject.n_layers, max(subject.engine.lens.widths)), torch.nan)


def grid_of(subject: Subject, values: Mapping[Neuron, float]) -> Grid:
    """A few neurons' scores, with the rest left unranked."""
    grid = blank_grid(subject)
    for neuron, value in values.items():
        grid[neuron.layer, neuron.index] = value
    return grid


def ranked(grids: Mapping[str, Tensor], meta: dict[str, Any]) -> Scores:
    """Rank neurons by |score|. Several grids are merged by each neuron's best rank."""
    values = np.stack([grid.detach().cpu().double().flatten().numpy() for grid in grids.values()])
    values[~np.isfinite(values)] = np.nan
    places = np.argsort(np.argsort(-np.abs(values), 1, kind="stable"), 1)
    # A score of zero earns no place: a ranking that saw nothing must not push another's picks down.
    places = np.where(np.isnan(values), values.shape[1] + 1, np.where(values == 0, values.shape[1], places))
    source = places.argmin(0)
    order = np.lexsort((places.max(0), places.min(0)))
    order = order[~np.isnan(values[source[order], order])]
    shape = list(next(iter(grids.values())).shape)
    layer, index = np.divmod(order, shape[1])
    table = pd.DataFrame(
        {
            "rank": np.arange(1, len(order) + 1),
            "target": [f"L{a}/F{b}" for a, b in zip(layer.tolist(), index.tolist(), strict=True)],
            "layer": layer,
            "index": index,
            "score": values[source[order], order],
        }
    )
    if len(grids) > 1:
        table["by"] = np.array(list(grids))[source[order]]
    return Scores(table, meta | {"shape": shape})
