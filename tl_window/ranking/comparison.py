"""The race: each ranker's best picks get the same causal test."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.prompts import Prompt
from tl_window.core.stats import wilson
from tl_window.core.targets import Targets, listed, neurons_only
from tl_window.measure.search import find_windows
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.model.subject import Subject
from tl_window.ranking.entrants import Rankers, entrants_of, run_ranker
from tl_window.ranking.pools import Pool, pool_of, selections
from tl_window.ranking.scores import Scores
from tl_window.storage.result import Result


class Comparison(Result, kind="Comparison"):
    """A row per ranker. Of its `picked` neurons, `controllers` have an open window and `known` are among those
    you named. `best_rate` is the highest peak, and `pairs` counts neuron–prompt successes at each neuron's peak
    dose. `inert` and `collapse_prone` are shares of the picks. `forward`, `backward` and `rollouts` count the
    rows that the ranking ran. A ranker that could not run, or be tested, has a `reason`.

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
        return f"each ranker's top {self.k}, tested on {len(self.settings.behavior.prompts or [])} prompts"

    @property
    def k(self) -> int:
        """How many picks each ranker had."""
        return self.settings.detail("k", int)

    @property
    def funnel(self) -> pd.DataFrame:
        """For each ranker, how many of its picks the window keeps, and for what reason it rejects the others."""
        return self.tables["funnel"]


@checked
def compare(
    subject: Subject,
    behavior: Behavior,
    k: int = 20,
    rankers: Rankers = None,
    known: Targets | None = None,
    *,
    pool: Pool = None,
) -> Comparison:
    """Dose each ranker's top `k` neurons on both signs, and count those that control the behaviour.

    `rankers` is a list of names from `tw.rankers` and functions, a dict of them by label, or `"all"`. A function
    takes (subject, behavior) and gives `Scores`; a list of neurons, best first; or scores, of which the largest in
    size is best, as a `[layer d_mlp]` tensor or a dict by neuron.
    `known` names controllers that you know of. `pool` is for the rankers that need one; by default the causal
    filter takes the screen's top 2k (at least 8) and the others its top 64.
    """
    check_count("k", k)
    behavior.need_detector()
    entrants = entrants_of(rankers)
    known_names = _known_names(subject, known)
    given_pool = None if pool is None else pool_of(subject, behavior, pool)

    rankings: dict[str, Scores] = {}
    reasons: dict[str, str] = {}
    costs = []
    with selections() as selected_on:
        for name, ranker in entrants.items():
            passes_before, began = subject.engine.passes.copy(), time.perf_counter()
            try:
                rankings[name] = run_ranker(ranker, subject, behavior, k, given_pool)
            except ValueError as error:
                reasons[name] = str(error)
            passes = subject.engine.passes - passes_before
            costs.append((passes["forward"], passes["backward"], passes["rollout"], time.perf_counter() - began))
    if not rankings:
        raise ValueError(" ".join(["No ranker could run.", *dict.fromkeys(reasons.values())]))
    tested = _held_out(behavior, selected_on)

    everyones_picks = list(dict.fromkeys(neuron for scores in rankings.values() for neuron in scores.top(k)))
    # Where every ranker came back empty, any neuron gives the tables their columns.
    found = find_windows(subject, everyones_picks or subject.random_neurons(1, seed=0), tested).ranked()
    picks = _picks(rankings, k, found)
    tallies = [_tally(picks[picks.ranker == name], known_names, found) if name in rankings else {} for name in entrants]
    columns = [
        pd.DataFrame({"ranker": list(entrants)}),
        pd.DataFrame(tallies).astype(dict.fromkeys(["picked", "controllers", "known", "pairs", "pairs_of"], "Int64")),
        pd.DataFrame(costs, columns=["forward", "backward", "rollouts", "seconds"]),
        pd.DataFrame({"reason": [reasons.get(name, found.why_unmeasured) for name in entrants]}),
    ]
    return Comparison(
        pd.concat(columns, axis=1),
        found.settings.for_call("compare", k=k, known=known_names),
        picks=picks,
        ranks=_ranks(rankings, list(dict.fromkeys(found.controllers + known_names))),
        funnel=picks.groupby(["ranker", "outcome"], sort=False).size().reset_index(name="neurons"),
        windows=found.to_frame(),
    )


def _known_names(subject: Subject, known: Targets | None) -> list[str]:
    given = [] if known is None else listed(known)
    if not given:
        return []
    refusal = "known holds a direction, which no ranker of neurons can find. Name neurons only."
    return list(map(str, neurons_only(subject.targets(given), refusal)))


def _held_out(behavior: Behavior, selected_on: Sequence[Prompt]) -> Behavior:
    used = set(map(repr, selected_on))
    fresh = [prompt for prompt in behavior.prompts if repr(prompt) not in used]
    if not fresh:
        raise ValueError("A ranker selected on all of the prompts, so none is left to test it on. Give it other ones.")
    return behavior.but(prompts=fresh)


def _picks(rankings: Mapping[str, Scores], k: int, found: Windows) -> pd.DataFrame:
    """Each ranker's picks, with what the window made of them."""
    best = found.best()
    lowest_ceiling = found.to_frame().groupby("target").ceiling.min().reindex(best.index)
    collapses_early = lowest_ceiling < found.settings.behavior.expected_trigger
    best["inert"] = best.peak <= best.baseline
    best["collapse_prone"] = collapses_early & (best.verdict != Verdict.OPEN)
    closed = best.verdict.isin([Verdict.DECOUPLED, Verdict.GEOMETRIC])
    best["outcome"] = best.verdict
    best.loc[closed & best.inert, "outcome"] = "inert"
    best.loc[closed & best.collapse_prone, "outcome"] = "collapse-prone"
    best["leverage"] = 1 / best.budget
    tops = [
        scores.to_frame().head(k)[["rank", "target", "score"]].assign(ranker=name) for name, scores in rankings.items()
    ]
    return pd.concat(tops).join(best[["sign", "outcome", "peak", "leverage", "inert", "collapse_prone"]], on="target")


def _ranks(rankings: Mapping[str, Scores], controllers: Sequence[str]) -> pd.DataFrame:
    """Where each ranker puts each controller."""
    rows = [
        (name, controller, rank, len(scores))
        for name, scores in rankings.items()
        for controller, rank in zip(controllers, scores.ranks(controllers), strict=True)
    ]
    return pd.DataFrame(rows, columns=["ranker", "target", "rank", "of"])


def _tally(picks: pd.DataFrame, known: Sequence[str], found: Windows) -> dict[str, float | None]:
    """One ranker's counts, and its shares with their intervals."""
    n_picks, n_prompts = len(picks), len(found.tables["baseline"])
    hits = (picks.peak * n_prompts).round().astype(int)
    controllers = int((picks.outcome == Verdict.OPEN).sum())
    row = {
        "picked": n_picks,
        "controllers": controllers,
        "known": picks.target.isin(known).sum() if known else None,
        "pairs": hits.sum(),
        "pairs_of": n_picks * n_prompts,
    }
    shares = {
        "controller_rate": (controllers, n_picks),
        "best_rate": (hits.max(), n_prompts) if n_picks else (0, 0),
        "pair_rate": (hits.sum(), n_picks * n_prompts),
        "inert": (picks.inert.sum(), n_picks),
        "collapse_prone": (picks.collapse_prone.sum(), n_picks),
    }
    for name, (count, trials) in shares.items():
        low, high = wilson(count, trials, found.settings.criteria.confidence)
        row |= {name: count / trials if trials else np.nan, f"{name}_low": float(low), f"{name}_high": float(high)}
    if found.why_unmeasured:  # no pick was tested, so none has failed
        return row | dict.fromkeys(set(row) - {"picked", "known"}, np.nan)
    return row
