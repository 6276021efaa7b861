"""The race: each ranker's best picks get the same causal test."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count
from tl_window.core.doses import Neuron
from tl_window.core.stats import wilson
from tl_window.measure.search import find_windows
from tl_window.measure.verdicts import Verdict, Windows
from tl_window.model.subject import Subject
from tl_window.ranking.rankers import DEFAULT_RACE, POOLED, RANKERS, causal_filter, pool_of, split_prompts
from tl_window.ranking.scores import Scores, blank_grid, grid_of, ranked
from tl_window.storage.result import Result


class Comparison(Result):
    """A row per ranker. Of its `picked` neurons, `controllers` have an open window and `known` are among those
    you named. `best_rate` is the highest peak, and `pairs` counts neuron–prompt successes at each neuron's peak
    dose. `inert` and `collapse_prone` are shares of the picks. `forward`, `backward` and `rollouts` count the
    rows that the ranking ran. A ranker that could not run has a `reason`.

    `tables` has the `picks`, where each ranker `ranks` each controller, the `funnel`, and the `windows`.
    """

    shown = (
        "ranker",
        "picked",
        "controllers",
        "known",
        "best_rate",
        "pairs",
        "inert",
        "collapse_prone",
        "seconds",
        "reason",
    )

    def summary(self) -> str:
        return f"each ranker's top {self.meta['k']}, tested on {len(self.meta['behavior']['prompts'])} prompts"

    @property
    def funnel(self) -> pd.DataFrame:
        """For each ranker, how many of its picks the window keeps, and for what reason it rejects the others."""
        return self.tables["funnel"]


def _entrants(rankers: Any) -> dict[str, Callable[..., Any]]:
    if rankers is None or isinstance(rankers, str) or callable(rankers):
        rankers = {None: DEFAULT_RACE, "all": RANKERS}.get(rankers, [rankers])
    if not isinstance(rankers, Mapping):
        names = [r if isinstance(r, str) else getattr(getattr(r, "func", r), "__name__", "ranker") for r in rankers]
        rankers = {
            f"{n} {i + 1}" if names.count(n) > 1 else n: r for i, (n, r) in enumerate(zip(names, rankers, strict=True))
        }
    unknown = [ranker for ranker in rankers.values() if not callable(ranker) and ranker not in RANKERS]
    if unknown or not rankers:
        raise ValueError(f"Cannot race the rankers {unknown}. Choose from {', '.join(RANKERS)}, or pass a function.")
    return {name: ranker if callable(ranker) else RANKERS[ranker] for name, ranker in rankers.items()}


def _as_scores(subject: Subject, ranking: Any) -> Scores:
    if isinstance(ranking, Scores):
        return ranking
    if isinstance(ranking, torch.Tensor | np.ndarray):
        if ranking.shape != blank_grid(subject).shape:
            raise ValueError(f"It gave scores of shape {list(ranking.shape)}, not {list(blank_grid(subject).shape)}.")
        grid = torch.as_tensor(ranking)
    else:
        neurons = [target for target in subject.targets(ranking) if isinstance(target, Neuron)]
        grid = grid_of(subject, {neuron: len(neurons) - i for i, neuron in enumerate(neurons)})
    return ranked({"own": grid}, {"ranker": "a ranker of your own"})


def compare(
    subject: Subject, behavior: Behavior, k: int = 20, rankers: Any = None, known: object = None, *, pool: Any = None
) -> Comparison:
    """Dose each ranker's top `k` neurons on both signs, and count those that control the behaviour.

    `rankers` is a list of names from `tw.rankers` and functions, a dict of them by label, or `"all"`. A function
    takes (subject, behavior) and gives `Scores`, a `[layer d_mlp]` tensor, or a list of neurons, best first.
    `known` names controllers that you know of. `pool` is for the rankers that need one; by default the causal
    filter takes the screen's top 2k (at least 8) and the others its top 64.
    """
    check_count("k", k)
    behavior.need("detect")
    entrants = _entrants(rankers)
    named = [str(target) for target in subject.targets(known)] if known else []
    pool = pool if pool is None else pool_of(subject, behavior, pool)
    tested = behavior
    if causal_filter in entrants.values():
        with suppress(ValueError):  # the filter gives this reason itself when its turn comes
            tested = behavior.but(prompts=split_prompts(behavior)[1])

    rows, rankings = [], {}
    for name, ranker in entrants.items():
        if ranker in POOLED:
            own_pool = max(2 * k, 8) if ranker is causal_filter else None
            ranker = partial(ranker, pool=pool or own_pool)
        before, began, reason = dict(subject.engine.passes), time.perf_counter(), ""
        try:
            rankings[name] = _as_scores(subject, ranker(subject, behavior))
        except ValueError as error:
            reason = str(error)
        forward, backward, rollouts = (count - before[kind] for kind, count in subject.engine.passes.items())
        cost = {"forward": forward, "backward": backward, "rollouts": rollouts, "seconds": time.perf_counter() - began}
        rows.append({"ranker": name, **cost, "reason": reason})

    union = list(dict.fromkeys(neuron for scores in rankings.values() for neuron in scores.top(k)))
    if not rankings:
        raise ValueError(" ".join(["No ranker could run.", *dict.fromkeys(str(row["reason"]) for row in rows)]))
    found = find_windows(subject, union or subject.random_neurons(1, 0), tested)
    picks = _picks(rankings, k, found, tested.expected_trigger)
    tallies = [
        _tally(picks[picks.ranker == name], named, len(tested.prompts), subject) if name in rankings else {}
        for name in entrants
    ]
    table = pd.concat(
        [pd.DataFrame(rows).ranker, pd.DataFrame(tallies), pd.DataFrame(rows).drop(columns="ranker")], axis=1
    )
    table = table.astype(dict.fromkeys(["picked", "controllers", "known", "pairs", "pairs_of"], "Int64"))
    controllers = list(dict.fromkeys([*found.ranked().controllers, *named]))
    places = [
        (name, *pair, len(s))
        for name, s in rankings.items()
        for pair in zip(controllers, s.ranks(controllers), strict=True)
    ]
    return Comparison(
        table,
        found.meta | {"call": "compare", "k": k, "known": named},
        picks=picks,
        ranks=pd.DataFrame(places, columns=["ranker", "target", "rank", "of"]),
        funnel=picks.groupby(["ranker", "outcome"], sort=False).size().reset_index(name="neurons"),
        windows=found.ranked().to_frame(),
    )


def _picks(rankings: Mapping[str, Scores], k: int, found: Windows, expected_trigger: float) -> pd.DataFrame:
    """Each ranker's picks, with what the window made of them."""
    branches, best = found.to_frame(), found.best()
    lowest = branches.groupby("target").ceiling.min().reindex(best.index)
    best["inert"] = best.peak <= best.baseline
    best["collapse_prone"] = (lowest < expected_trigger) & (best.verdict != Verdict.OPEN)
    closed = best.verdict.isin([Verdict.DECOUPLED, Verdict.GEOMETRIC])
    best["outcome"] = best.verdict.mask(closed & best.inert, "inert").mask(
        closed & best.collapse_prone, "collapse-prone"
    )
    best["leverage"] = 1 / best.budget
    tops = [
        scores.to_frame().head(k)[["rank", "target", "score"]].assign(ranker=name) for name, scores in rankings.items()
    ]
    return pd.concat(tops).join(best[["sign", "outcome", "peak", "leverage", "inert", "collapse_prone"]], on="target")


def _tally(picks: pd.DataFrame, known: Iterable[str], prompts: int, subject: Subject) -> dict[str, Any]:
    n, hits = len(picks), (picks.peak * prompts).round().astype(int)
    controllers = int((picks.outcome == Verdict.OPEN).sum())
    row = {
        "picked": n, "controllers": controllers, "known": picks.target.isin(known).sum() if known else None,
        "pairs": hits.sum(), "pairs_of": n * prompts,
    }  # fmt: skip
    shares = {
        "controller_rate": (controllers, n),
        "best_rate": (max(hits, default=0), prompts * bool(n)),
        "pair_rate": (hits.sum(), n * prompts),
        "inert": (picks.inert.sum(), n),
        "collapse_prone": (picks.collapse_prone.sum(), n),
    }
    for name, (count, trials) in shares.items():
        low, high = wilson(count, trials, subject.criteria.confidence)
        row |= {name: count / trials if trials else np.nan, f"{name}_low": float(low), f"{name}_high": float(high)}
    return row
