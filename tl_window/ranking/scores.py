"""A ranking of features, by id."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.settings import Settings
from tl_window.core.targets import Neuron, TargetLike, as_target, neurons_only
from tl_window.model.features import FeatureSet, FeatureValues
from tl_window.storage.result import Result


class Scores(Result, kind="Scores"):
    """A row per ranked neuron, best first. A `score`'s sign is the sign of dose that the ranker expects to work."""

    shown = ("rank", "target", "score", "by")

    @property
    def values(self) -> Float[Tensor, "layer d_mlp"]:
        """The signed scores of dense neurons as a grid; NaN for one that was not ranked."""
        grid = np.full(self.settings.detail("shape", list), np.nan, np.float32)
        grid[self._table["layer"], self._table["index"]] = self._table.score
        return torch.from_numpy(grid)

    def top_ids(self, k: int) -> list[str]:
        """The ids of the best `k` features."""
        check_count("k", k)
        return list(self._table.target.head(k))

    def top(self, k: int) -> list[Neuron]:
        """The best `k` neurons."""
        return neurons_only([as_target(name) for name in self.top_ids(k)], "This ranking is not of neurons.")

    def rank(self, neuron: TargetLike) -> int:
        """A neuron's place in the ranking; 1 is best."""
        (place,) = self.ranks([neuron])
        if np.isnan(place):
            raise ValueError(f"{neuron} is not in this ranking. Widen its layers or its pool.")
        return int(place)

    def ranks(self, neurons: Sequence[TargetLike]) -> list[float]:
        """Several neurons' places; NaN for one that was not ranked."""
        places = self._table.set_index("target")["rank"]
        ids = [str(neuron if str(neuron) in places.index else as_target(neuron)) for neuron in neurons]
        return places.reindex(ids).astype(float).tolist()

    def summary(self) -> str:
        return f"{len(self):,} neurons by {self.settings.details['ranker']}"


def ranked(features: FeatureSet, measures: Mapping[str, FeatureValues], settings: Settings) -> Scores:
    """Rank features by the size of a measure, leaving out those where it is NaN.

    Several measures are merged by each feature's best rank.
    """
    values = np.stack([measure.detach().cpu().double().numpy() for measure in measures.values()])
    values[~np.isfinite(values)] = np.nan
    places = np.argsort(np.argsort(-np.abs(values), 1, kind="stable"), 1)
    # A score of zero earns no place: a measure that saw nothing must not push another's picks down.
    places[values == 0] = len(features)
    places[np.isnan(values)] = len(features) + 1
    best_measure = places.argmin(0)
    score = values[best_measure, np.arange(len(features))]
    order = np.lexsort((places.max(0), places.min(0)))
    order = order[~np.isnan(score[order])]

    table = features.table.iloc[order][["target", "layer", "index"]].assign(score=score[order])
    table.insert(0, "rank", np.arange(1, len(order) + 1))
    if len(measures) > 1:
        table["by"] = np.array(list(measures))[best_measure[order]]
    sizes = features.subject.engine.sizes
    return Scores(table, settings.with_details(shape=[sizes.n_layers, max(sizes.widths)]))
