"""A few short replies for each branch, to see which deserve a window search."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tl_window.core.progress import Progress
from tl_window.core.stats import Floats, Ints
from tl_window.core.targets import Branch
from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import Request

MULTIPLES = (0.55, 0.8, 1.15, 1.65)  # the doses, as multiples of the probe's
FIRST_PROMPTS = 2  # for each of them
MOST_PROMPTS = 8  # for the middle of those at which a branch hit
SLACK = 4  # tokens beyond those in which the behaviour shows when it is asked for
HORIZONS_TRIED = 4
FIRST_WAVE = 0.4  # of the branches
WAVE = 0.2  # and then this share at a time
SMALLEST_WAVE = 16
RICH_SHARE = 0.25  # for as long as this share of the last wave hit
ENOUGH, PROMISING_HITS = 3, 3  # or until this many branches have this many hits
RETRIED = 0.45  # the largest share of the branches that is tried again


def pilot(selection: Experiment, branches: Sequence[Branch], g: float, onset: int | None) -> pd.DataFrame:
    """A row for each of the first `branches`, which come best first: its coherent `hits` over a few doses around `g`,
    and the middle dose `g` of those. For the best that hit, `rate` is their share of coherent hits at that dose.

    `onset` is in how many tokens the behaviour shows, if that is known.
    """
    prompts, horizon = _telling_prompts(selection, onset)
    short = selection.asking([selection.behavior.prompts[i] for i in prompts[:MOST_PROMPTS]], horizon)
    doses = g * np.array(MULTIPLES)

    wave = max(round(WAVE * len(branches)), SMALLEST_WAVE)
    first_wave = max(round(FIRST_WAVE * len(branches)), 2 * wave)
    with Progress("piloting", len(branches) + wave) as progress:
        with progress.part(min(first_wave, len(branches))):
            hits = _hits(short, branches[:first_wave], doses)
        while len(hits) < len(branches) and _is_worth_going_on(hits, wave):
            with progress.part(min(wave, len(branches) - len(hits))):
                hits = np.concatenate([hits, _hits(short, branches[len(hits) :][:wave], doses)])
        table = _tally(hits, branches, doses)

        best = table[table.hits > 0].sort_values("hits", ascending=False, kind="stable")
        chosen = best.index[: max(round(RETRIED * len(branches)), 2 * wave)]
        longer = short.asking(short.behavior.prompts, min(horizon + SLACK, selection.behavior.horizon))
        middles = [longer.dose(branches[i].target, table.g[i]) for i in chosen]
        again = [request for dose in middles for request in longer.on_every_prompt(dose)]
        progress.expect(len(chosen))
        with progress.part(len(chosen)):
            passed = longer.controlled(again, "piloting again")
    table.loc[chosen, "rate"] = np.reshape(passed, (-1, len(longer.prompt_ids))).mean(1)
    return table


def _tally(hits: Ints, branches: Sequence[Branch], doses: Floats) -> pd.DataFrame:
    middle = np.exp(hits @ np.log(doses) / np.where(hits.any(1), hits.sum(1), np.nan))
    signs = np.array([branch.sign for branch in branches[: len(hits)]])
    return pd.DataFrame({"hits": hits.sum(1), "g": (signs * middle).round(3), "rate": np.nan})


def _is_worth_going_on(hits: Ints, wave: int) -> bool:
    return bool(hits[-wave:].any(1).mean() >= RICH_SHARE or (hits.sum(1) >= PROMISING_HITS).sum() < ENOUGH)


def _hits(short: Experiment, branches: Sequence[Branch], doses: Floats) -> Ints:
    """`[branch dose]`: the coherent hits. Each dose takes the next few prompts."""
    n_prompts = len(short.prompt_ids)
    per_dose = n_prompts if short.settings.behavior.group_detector else min(FIRST_PROMPTS, n_prompts)
    requests = [
        Request((number * per_dose + turn) % n_prompts, (short.dose(branch.target, branch.sign * size),))
        for branch in branches
        for number, size in enumerate(doses)
        for turn in range(per_dose)
    ]
    return np.reshape(short.controlled(requests, "piloting"), (len(branches), len(doses), per_dose)).sum(-1)


def _telling_prompts(selection: Experiment, onset: int | None) -> tuple[list[int], int]:
    """The prompts that do not hit undosed, and the shortest horizon that will do for them."""
    requests, whole = selection.on_every_prompt(), selection.behavior.horizon
    replies = selection.replies(requests)
    misses = [i for i, hit in enumerate(selection.hits(requests, replies)) if not hit]
    if not misses:
        return list(range(len(requests))), whole
    if not onset:
        return misses, whole
    for horizon in range(onset + SLACK, whole, 2 * SLACK)[:HORIZONS_TRIED]:
        hits = selection.hits(requests, [reply.opening(horizon) for reply in replies])
        if not any(hits[i] for i in misses):
            return misses, horizon
    return misses, whole
