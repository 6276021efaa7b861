"""Rankers as the race takes them: by name or as functions, each served what it declares that it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.functions import check_function
from tl_window.core.prompts import Prompts
from tl_window.core.targets import Target, TargetLike, Targets, as_targets, neurons_only
from tl_window.model.features import FeatureValues, neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.needs import needs_of
from tl_window.ranking.pools import Pool, note_selection, split_prompts
from tl_window.ranking.rankers import DEFAULT_RACE, RANKERS
from tl_window.ranking.scores import Scores, ranked

Ranking: TypeAlias = Scores | Tensor | np.ndarray | Mapping[TargetLike, float] | pd.Series | Targets
Ranker = Callable[..., Ranking]
Rankers = str | Ranker | Iterable[str | Ranker] | Mapping[str, str | Ranker] | None


def entrants_of(rankers: Rankers) -> dict[str, Ranker]:
    """Each ranker under its label in the race."""
    labelled = dict(rankers) if isinstance(rankers, Mapping) else _labelled(_listed(rankers))
    unknown = [ranker for ranker in labelled.values() if not callable(ranker) and ranker not in RANKERS]
    if unknown or not labelled:
        raise ValueError(
            f"Cannot race the rankers {unknown!r:.80}. Choose from {', '.join(RANKERS)}, or pass a function."
        )
    entrants = {label: ranker if callable(ranker) else RANKERS[ranker] for label, ranker in labelled.items()}
    for ranker in entrants.values():
        check_function(ranker, "ranker", "subject", "behavior", keywords=needs_of(ranker).keywords)
    return entrants


def _listed(rankers: str | Ranker | Iterable[str | Ranker] | None) -> list[str | Ranker]:
    if rankers is None:
        return list(DEFAULT_RACE)
    if rankers == "all":
        return list(RANKERS)
    if isinstance(rankers, str) or not isinstance(rankers, Iterable):
        return [rankers]
    return list(rankers)


def _labelled(rankers: list[str | Ranker]) -> dict[str, str | Ranker]:
    """Rankers by name. Those that share one also get their place in the list."""
    names = [_name(ranker) for ranker in rankers]
    labels = [f"{name} {place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    return dict(zip(labels, rankers, strict=True))


def _name(ranker: str | Ranker) -> str:
    if isinstance(ranker, partial):
        return _name(ranker.func)
    return ranker if isinstance(ranker, str) else getattr(ranker, "__name__", "ranker")


def run_ranker(ranker: Ranker, subject: Subject, behavior: Behavior, k: int, pool: Sequence[Target] | None) -> Scores:
    """The ranker's scores. It raises `ValueError` if the behaviour lacks what it needs."""
    needs = needs_of(ranker)
    if needs.margin:
        behavior.need_margin()
    if needs.contrast:
        behavior.need_contrast()
    served: dict[str, Pool | Prompts] = {}
    if needs.pool:
        served["pool"] = pool
    if needs.selection_prompts:
        served["prompts"] = split_prompts(behavior, subject.criteria.selection_prompts).selection
        if needs.pool and pool is None:
            served["pool"] = max(2 * k, 8)  # each of its neurons costs a whole search
    if isinstance(ranker, partial):
        served |= ranker.keywords
    if needs.selection_prompts and served["prompts"] is not None:
        note_selection(served["prompts"])
    return _as_scores(subject, ranker(subject, behavior, **served))


def _as_scores(subject: Subject, ranking: Ranking) -> Scores:
    if isinstance(ranking, Scores):
        if ranking.settings.candidates != "neurons":
            raise ValueError("It ranked an SAE's features, and the race is among neurons. Use tw.find_windows on them.")
        return ranking
    values = _values_of(subject, ranking)
    if values.isposinf().any():
        raise ValueError("One of its scores is infinite. Give finite ones, with NaN for a neuron that it leaves out.")
    finite = values[values.isfinite()]
    if (finite < 0).any() and not (finite > 0).any():
        raise ValueError(
            "None of its scores is above 0, so it is unclear whether the largest in size or the highest is best. A "
            "race goes by size: give abs(scores) for that, exp(scores) for the highest first, or a list of neurons."
        )
    return ranked(neurons_of(subject), {"own": values}, subject.settings("rank", ranker="a ranker of your own"))


def _values_of(subject: Subject, ranking: Any) -> FeatureValues:
    neurons = neurons_of(subject)
    if isinstance(ranking, Tensor | np.ndarray) and ranking.ndim != 1:
        shape = [subject.n_layers, max(subject.engine.sizes.dense_widths)]
        if "expert" in neurons.table:
            raise ValueError("The neurons of experts lie on no grid. Give a dict of scores by neuron, or a list.")
        if list(ranking.shape) != shape:
            raise ValueError(f"It gave scores of shape {list(ranking.shape)}, not {shape}.")
        return torch.as_tensor(ranking).cpu()[neurons.table["layer"].tolist(), neurons.table["index"].tolist()]
    if isinstance(ranking, set | frozenset):
        raise ValueError("It gave a set, which has no order. Give a list of neurons, best first.")
    if isinstance(ranking, pd.Series) and pd.api.types.is_numeric_dtype(ranking):
        ranking = ranking.to_dict()
    refusal = "It gave a direction, and the race is among neurons. Test directions with tw.find_windows."
    names = [str(neuron) for neuron in neurons_only(as_targets(ranking), refusal)]
    scores = ranking.values() if isinstance(ranking, Mapping) else range(len(names), 0, -1)
    return neurons.values_for(dict(zip(names, map(float, scores), strict=True)))
