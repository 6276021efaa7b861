"""The candidates for a ranking: anything with an id, a write vector and an activation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.targets import Branch, Neuron, Target
from tl_window.engine import Engine, Site
from tl_window.model.subject import Layers, Subject

FeatureValues = Float[Tensor, "feature"]


@runtime_checkable
class FeatureGroup(Protocol):
    """Features that write to the residual leaving one `layer`, and whose activations follow from one `site`."""

    @property
    def layer(self) -> int: ...

    @property
    def site(self) -> Site: ...

    def ids(self) -> list[str]: ...

    def target(self, index: int) -> Target:
        """What to dose for one of the features."""

    def writes(self) -> Float[Tensor, "feature d_model"]: ...

    def activations(self, values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
        """The features' activations, from the values at the site."""


@dataclass(frozen=True)
class LayerNeurons:
    """The neurons of one dense MLP."""

    engine: Engine
    layer: int

    @property
    def site(self) -> Site:
        return Site("mlp", self.layer)

    def ids(self) -> list[str]:
        return [f"L{self.layer}/F{index}" for index in range(self.engine.sizes.widths[self.layer])]

    def target(self, index: int) -> Target:
        return Neuron(self.layer, index)

    def writes(self) -> Float[Tensor, "feature d_model"]:
        return self.engine.writes(self.layer)

    def activations(self, values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
        return values


class FeatureSet:
    """The features of some groups in one list. Every tensor with a `feature` axis follows the order of `ids`."""

    def __init__(self, subject: Subject, groups: Sequence[FeatureGroup]) -> None:
        self.subject = subject
        self._by_site = grouped(groups, lambda group: group.site)
        self._groups = [group for at_site in self._by_site.values() for group in at_site]
        self.layers = sorted({group.layer for group in groups})

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per feature: its id (`target`), its `layer`, its `group`, and its `index` in that group."""
        ids = [group.ids() for group in self._groups]
        sizes = [len(own) for own in ids]
        columns = {
            "target": [name for own in ids for name in own],
            "layer": np.repeat([group.layer for group in self._groups], sizes),
            "group": np.repeat(np.arange(len(sizes)), sizes),
            "index": np.concatenate([np.arange(size) for size in sizes]),
        }
        return pd.DataFrame(columns)

    @cached_property
    def ids(self) -> pd.Index:
        return pd.Index(self.table.target)

    def __len__(self) -> int:
        return len(self.table)

    def targets(self, ids: Sequence[str]) -> list[Target]:
        """What to dose for some of the features."""
        rows = self.table.iloc[self._places(ids)]
        return [self._groups[group].target(index) for group, index in zip(rows.group, rows["index"], strict=True)]

    def branches(self, rows: pd.DataFrame) -> list[Branch]:
        """The same for a table's `target` and `sign`."""
        return list(map(Branch, self.targets(list(rows.target)), rows["sign"].tolist()))

    def values_for(self, some: Mapping[str, float]) -> FeatureValues:
        """The values of `some` features, by id, with NaN for the rest."""
        values = torch.full((len(self),), torch.nan)
        values[self._places(list(some))] = torch.tensor(list(some.values()), dtype=torch.float32)
        return values

    def budgets(self) -> FeatureValues:
        """Each feature's B; NaN for one that writes nothing."""
        return self._budgets

    @cached_property
    def _budgets(self) -> FeatureValues:
        return self.map_writes(self.subject.budgets)

    def projections(self, axes: Float[Tensor, "layer d_model"]) -> FeatureValues:
        """Each write's dot product with its layer's axis."""
        return self.map_writes(lambda layer, writes: writes @ axes[layer].to(writes))

    def map_writes(self, measure: Callable[[int, Tensor], Tensor]) -> FeatureValues:
        """A number for each feature, from `measure(layer, writes)` on each group's fp32 writes `[feature d_model]`."""
        return torch.cat([measure(group.layer, group.writes().float()).cpu() for group in self._groups])

    def standardised(self, values: FeatureValues) -> FeatureValues:
        """Values over their layer's root mean square, so that no layer leads by its scale. They keep their signs."""
        layers = self.table.layer
        spread = pd.Series(values.double().square().numpy()).groupby(layers).transform("mean") ** 0.5
        return values / values.new_tensor(spread.where(spread > 0, 1).to_numpy())

    def readers(self) -> dict[Site, Callable[[Tensor], Tensor]]:
        """For each site in the order of `ids`, what turns its values into activations `[read feature]`."""
        return {site: partial(_activations, groups) for site, groups in self._by_site.items()}

    def _places(self, ids: Sequence[str]) -> list[int]:
        places = self.ids.get_indexer(ids).tolist()
        if -1 in places:
            raise ValueError(f"{ids[places.index(-1)]} is not among the candidates, which are in layers {self.layers}.")
        return places


def _activations(groups: Sequence[FeatureGroup], values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
    return torch.cat([group.activations(values) for group in groups], -1)


def neurons_of(subject: Subject, layers: Layers = None) -> FeatureSet:
    """The dense neurons of a band of layers; by default all of the model's."""
    return FeatureSet(subject, [LayerNeurons(subject.engine, layer) for layer in subject.layers(layers)])
