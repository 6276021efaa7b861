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
from tl_window.core.checks import whole_numbers
from tl_window.core.settings import Json
from tl_window.core.targets import Branch, Neuron, Target, neuron_prefix
from tl_window.engine import Engine, Site
from tl_window.model.saes import Features
from tl_window.model.subject import Layers, Subject

FeatureValues = Float[Tensor, "feature"]
Among = Features | Sequence[Features] | None


@runtime_checkable
class FeatureGroup(Protocol):
    """Features that write to the residual leaving one `layer`, and whose activations follow from one `site`."""

    @property
    def layer(self) -> int: ...

    @property
    def site(self) -> Site: ...

    def __len__(self) -> int: ...

    def ids(self) -> list[str]: ...

    def target(self, index: int) -> Target:
        """What to dose for one of the features."""

    def writes(self) -> Float[Tensor, "feature d_model"]: ...

    def activations(self, values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
        """The features' activations, from the values at the site."""


@dataclass(frozen=True)
class Neurons:
    """The neurons of one dense MLP, or of one `expert`. An expert's activations count its routing weight."""

    engine: Engine
    layer: int
    expert: int | None = None

    @property
    def site(self) -> Site:
        return Site("mlp", self.layer)

    def __len__(self) -> int:
        return self.engine.width(self.layer, self.expert)

    def ids(self) -> list[str]:
        prefix = neuron_prefix(self.layer, self.expert)
        return [f"{prefix}{index}" for index in range(len(self))]

    def target(self, index: int) -> Target:
        return Neuron(self.layer, index, self.expert)

    def writes(self) -> Float[Tensor, "feature d_model"]:
        return self.engine.writes(self.layer, self.expert)

    def activations(self, values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
        first = self.engine.sizes.column(Neuron(self.layer, 0, self.expert))
        return values[:, first : first + len(self)]


class FeatureSet:
    """The features of some groups in one list. Every tensor with a `feature` axis follows the order of `ids`."""

    def __init__(self, subject: Subject, groups: Sequence[FeatureGroup]) -> None:
        self.subject = subject
        self._by_site = grouped(groups, lambda group: group.site)
        self.groups = [group for at_site in self._by_site.values() for group in at_site]
        self.layers = sorted({group.layer for group in groups})
        self.saes = [group for group in self.groups if isinstance(group, Features)]

    @property
    def details(self) -> Json:
        """What a result's settings keep of the candidates, unless they are neurons."""
        return {"among": [f"{sae!r} #{sae.digest[:8]}" for sae in self.saes]} if self.saes else {}

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per feature: its id (`target`), its `layer`, its `group`, and its `index` in that group. Where
        some are of experts, there is also its `expert`."""
        ids = [group.ids() for group in self.groups]
        sizes = [len(own) for own in ids]
        columns = {
            "target": [name for own in ids for name in own],
            "layer": np.repeat([group.layer for group in self.groups], sizes),
            "group": np.repeat(np.arange(len(sizes)), sizes),
            "index": np.concatenate([np.arange(size) for size in sizes]),
        }
        table = pd.DataFrame(columns)
        experts = [group.expert if isinstance(group, Neurons) else None for group in self.groups]
        if any(expert is not None for expert in experts):
            table.insert(2, "expert", pd.array(experts, "Int64").repeat(sizes))
        return table

    @cached_property
    def ids(self) -> pd.Index:
        return pd.Index(self.table.target)

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def check_index(self, index: int) -> None:
        """Refuse a number that is no feature's in one of the groups."""
        for group in self.groups:
            if not 0 <= index < len(group):
                self.subject.target(group.target(index))  # which says why

    def targets(self, ids: Sequence[str]) -> list[Target]:
        """What to dose for some of the features."""
        rows = self.table.iloc[self._places(ids)]
        return [self.groups[group].target(index) for group, index in zip(rows.group, rows["index"], strict=True)]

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
        """Each write's dot product with its layer's axis. The embedding's is the last."""
        return self.map_writes(lambda layer, writes: writes @ axes[layer].to(writes))

    def map_writes(self, measure: Callable[[int, Tensor], Tensor]) -> FeatureValues:
        """A number for each feature, from `measure(layer, writes)` on each group's fp32 writes `[feature d_model]`."""
        return torch.cat([measure(group.layer, group.writes().float()).cpu() for group in self.groups])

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


def neurons_of(subject: Subject, layers: Layers = None, experts: Layers = None) -> FeatureSet:
    """The neurons of a band of layers, or of some `experts` in each; by default all of the model's."""
    groups = []
    for layer in subject.layers(layers):
        chosen = subject.engine.sizes.experts(layer) if experts is None else whole_numbers("experts", experts)
        for expert in chosen:
            subject.target(Neuron(layer, 0, expert))
            groups.append(Neurons(subject.engine, layer, expert))
    if not groups:
        raise ValueError("The list of experts is empty. Give some, such as range(4), or leave it out for all.")
    return FeatureSet(subject, groups)


def candidates(subject: Subject, layers: Layers, among: Among, experts: Layers = None) -> FeatureSet:
    """What a search chooses from: the features that are given, or else neurons."""
    if among is None:
        return neurons_of(subject, layers, experts)
    given = among if isinstance(among, list | tuple) else [among]
    saes = [sae for sae in given if isinstance(sae, Features)]
    if not saes or len(saes) < len(given):
        raise TypeError(f"among must be a tw.Features or a list of them, not {among!r:.60}. Use tw.Features.from_sae.")
    if experts is not None:
        raise ValueError("experts picks neurons, and among puts an SAE's features in their place. Keep one.")
    for sae in saes:
        sae.check_fit(subject.engine)
    if len({(sae.layer, sae.name) for sae in saes}) < len(saes):
        raise ValueError("Two of these SAEs have the same layer and name. Give each its own name=.")
    band = None if layers is None else whole_numbers("layers", layers)
    if not (in_band := [sae for sae in saes if band is None or sae.layer in band]):
        raise ValueError(f"None of {saes} is in the layers {band}. Leave the layers out.")
    return FeatureSet(subject, in_band)
