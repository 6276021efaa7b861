"""Rankers as the race takes them: by name or as functions, each served what it declares that it needs."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.targets import Neuron, Targets
from tl_window.model.features import neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.needs import needs_of
from tl_window.ranking.pools import split_prompts
from tl_window.ranking.rankers import DEFAULT_RACE, RANKERS
from tl_window.ranking.scores import Scores, ranked

Ranking = Scores | Tensor | np.ndarray | Targets
Ranker = Callable[..., Ranking]
Rankers = str | Ranker | Iterable[str | Ranker] | Mapping[str, str | Ranker] | None


def entrants_of(rankers: Rankers) -> dict[str, Ranker]:
    """Each ranker under its label in the race."""
    labelled = dict(rankers) if isinstance(rankers, Mapping) else _labelled(_listed(rankers))
    unknown = [ranker for ranker in labelled.values() if not callable(ranker) and ranker not in RANKERS]
    if unknown or not labelled:
        raise ValueError(f"Cannot race the rankers {unknown}. Choose from {', '.join(RANKERS)}, or pass a function.")
    return {label: ranker if callable(ranker) else RANKERS[ranker] for label, ranker in labelled.items()}


def _listed(rankers: str | Ranker | Iterable[str | Ranker] | None) -> list[str | Ranker]:
    if rankers is None:
        return list(DEFAULT_RACE)
    if rankers == "all":
        return list(RANKERS)
    if isinstance(rankers, str) or callable(rankers):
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


def run_ranker(ranker: Ranker, subject: Subject, behavior: Behavior, k: int, pool: list[Neuron] | None) -> Scores:
    """The ranker's scores. It raises `ValueError` if the behaviour lacks what it needs."""
    needs = needs_of(ranker)
    if needs.margin:
        behavior.need_margin()
    if needs.contrast:
        behavior.need_contrast()
    served: dict[str, object] = {}
    if needs.pool:
        served["pool"] = pool
    if needs.selection_prompts:
        served["prompts"] = split_prompts(behavior, subject.criteria).selection
        if needs.pool and pool is None:
            served["pool"] = max(2 * k, 8)  # each of its neurons costs a whole search
    already_given = ranker.keywords if isinstance(ranker, partial) else {}
    return _as_scores(subject, ranker(subject, behavior, **served | already_given))


def _as_scores(subject: Subject, ranking: Ranking) -> Scores:
    if isinstance(ranking, Scores):
        return ranking
    neurons = neurons_of(subject)
    if isinstance(ranking, Tensor | np.ndarray):
        shape = [subject.n_layers, max(subject.engine.sizes.widths)]
        if list(ranking.shape) != shape:
            raise ValueError(f"It gave scores of shape {list(ranking.shape)}, not {shape}.")
        values = torch.as_tensor(ranking).cpu()[neurons.table["layer"].tolist(), neurons.table["index"].tolist()]
    else:
        best_first = [str(target) for target in subject.targets(ranking) if isinstance(target, Neuron)]
        values = neurons.values_for({name: len(best_first) - place for place, name in enumerate(best_first)})
    return ranked(neurons, {"own": values}, subject.settings("rank", ranker="a ranker of your own"))
