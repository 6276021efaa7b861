"""A ranking of features, by id."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.settings import Settings
from tl_window.core.targets import Target, TargetLike, as_target
from tl_window.model.features import FeatureSet, FeatureValues
from tl_window.storage.result import Result

SAVED_DIRECTIONS = 100  # of a ranking of an SAE's features


class Scores(Result, kind="Scores"):
    """A row per ranked neuron or feature, best first. A `score`'s sign is the sign of dose that should work."""

    shown = ("rank", "target", "score", "by")
    unsaved = ("features",)
    features: FeatureSet | None = None  # an SAE's, from which any of them can be taken

    @property
    def values(self) -> Float[Tensor, "layer d_mlp"]:
        """The signed scores of dense neurons as a grid; NaN for one that was not ranked."""
        shape = self.settings.detail("shape", list)
        if not shape[1] or "among" in self.settings.details:
            raise ValueError("Only dense neurons lie on a grid. The scores of experts and SAEs are in .to_frame().")
        dense = self._table[self._table.expert.isna()] if "expert" in self._table else self._table
        grid = np.full(shape, np.nan, np.float32)
        grid[dense["layer"], dense["index"]] = dense.score
        return torch.from_numpy(grid)

    def top_ids(self, k: int) -> list[str]:
        """The ids of the best `k` features."""
        check_count("k", k)
        return list(self._table.target.head(k))

    def top(self, k: int) -> list[Target]:
        """The best `k` neurons, or features as directions. A saved ranking holds the vectors of its first 100."""
        ids = self.top_ids(k)
        return [self.target(name) for name in ids] if self.features is None else self.features.targets(ids)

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
        return f"{len(self):,} {self.settings.candidates} by {self.settings.details['ranker']}"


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

    table = features.table.iloc[order].drop(columns="group").assign(score=score[order])
    table.insert(0, "rank", np.arange(1, len(order) + 1))
    if len(measures) > 1:
        table["by"] = np.array(list(measures))[best_measure[order]]
    sizes = features.subject.engine.sizes
    scores = Scores(table, settings.with_details(shape=[sizes.n_layers, max(sizes.dense_widths)], **features.details))
    if features.saes:
        scores.features = features
        scores.holding(scores.top(SAVED_DIRECTIONS))
    return scores
