"""From every feature to the few branches that deserve a pilot: cheap scores first, then two rounds of probes."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from tl_window.core.progress import Progress
from tl_window.core.prompts import Prompt, is_unfinished
from tl_window.core.stats import Floats
from tl_window.measure.experiments import Experiment
from tl_window.model.features import FeatureSet, FeatureValues
from tl_window.ranking.contrasts import ContrastRows, contrast_rows
from tl_window.ranking.examples import ContrastReplies, Example, examples_of
from tl_window.ranking.margins import MarginRows, margin_rows
from tl_window.ranking.probes import example_shares, margin_shares
from tl_window.ranking.screens import contrast_scores
from tl_window.ranking.slopes import example_slopes, margin_slopes

# How many branches each score sends on, at an effort of 1.
SHORTLISTED = 500
PROBED = {"glance": 150, "sum": 60}
PROBED_BY_OTHERS = 50
MOST_PILOTS = 112
# The ways in take turns to name a pilot, and these go this many times slower than the probes.
PACE = {"glance": 2.0, "sum": 1.5}


class Clues(NamedTuple):
    """What shows the behaviour before any dose. `examples` and `margins` may be empty."""

    contrast: ContrastRows
    examples: Sequence[Example]
    margins: Sequence[MarginRows]


class Shortlist(NamedTuple):
    """`best` has a row per branch, best first, with its score by each way in. The others count branches."""

    best: pd.DataFrame
    shortlisted: int
    probed: int


def margins_on(experiment: Experiment, selection: Sequence[Prompt]) -> list[MarginRows]:
    """The behaviour's margin on a few of the prompts that neurons are chosen on, if it has one that takes them."""
    if experiment.behavior.margin is None:
        return []
    try:
        return margin_rows(experiment.subject, experiment.behavior.but(prompts=selection[:4]))
    except LookupError:  # it knows only the behaviour's own prompts
        return []


def clues_of(experiment: Experiment, replies: ContrastReplies, margins: Sequence[MarginRows]) -> Clues:
    subject, behavior = experiment.subject, experiment.behavior
    # Replies that the detector disowns are a last resort, unless the user began them.
    are_examples = replies.is_shown or not margins or is_unfinished(behavior.need_contrast()[0][0])
    examples = examples_of(subject, behavior, replies) if are_examples else []
    return Clues(contrast_rows(subject, behavior), examples, margins)


def cheap_scores(features: FeatureSet, clues: Clues) -> pd.DataFrame:
    """Scores of every branch, each standardised within its layer. No one of them finds every controller."""
    scores = contrast_scores(features, clues.contrast)
    if clues.examples:
        glances = [example.glance() for example in clues.examples]
        scores["relevance"] = features.standardised(example_slopes(features, clues.examples, relevance=True))
        scores["first relevance"] = features.standardised(example_slopes(features, glances, relevance=True))
        scores["first gradient"] = features.standardised(example_slopes(features, glances))
    elif clues.margins:
        scores["relevance"] = features.standardised(margin_slopes(features, clues.margins, relevance=True))
        scores["first gradient"] = features.standardised(margin_slopes(features, clues.margins))
    # Flattened, so that the sum is led by features on which the scores agree, and not by one score's outliers.
    summed = [torch.asinh(values / 2) for name, values in scores.items() if not name.startswith("first")]
    return _by_branch(features, scores | {"sum": torch.stack(summed).sum(0)})


def shortlist(features: FeatureSet, clues: Clues, table: pd.DataFrame, g: float, effort: float) -> Shortlist:
    """The branches to pilot, from a `table` of their cheap scores. The shortlist grows with `effort`, and the later
    stages with its square root."""
    subject, later = features.subject, effort**0.5

    cheap = list(table.columns.drop(["target", "sign"]))
    if SHORTLISTED * effort * len(cheap) < len(table):
        table = _tops(table, dict.fromkeys(cheap, SHORTLISTED * effort))
    shortlisted, ways = len(table), ["sum"]
    with Progress("probing", 4 if clues.examples and clues.margins else 3) as progress:
        if clues.examples or clues.margins:
            with progress.part(2):
                table["glance"] = _glance(clues, features, table, g)
            ways.append("glance")

        favoured = {way: PROBED[way] * later for way in ways}
        table = _tops(table, dict.fromkeys(cheap, PROBED_BY_OTHERS * later) | favoured)
        if clues.examples:
            # What the glance passed over may reach the behaviour in other words, and a margin sees that better.
            probed = _tops(table, favoured) if clues.margins else table
            with progress.part(1):
                shares = example_shares(subject, clues.examples[:2], features.branches(probed), g)
            table.loc[probed.index, "probe"] = shares
            ways.append("probe")
        if clues.margins:
            with progress.part(1):
                table["margin"] = margin_shares(subject, clues.margins[:1], features.branches(table), g)
            ways.append("margin")

    turns = table[ways].rank(ascending=False, method="first") * [PACE.get(way, 1.0) for way in ways]
    best = table.iloc[np.argsort(turns.min(axis=1).to_numpy(), kind="stable")].head(ceil(MOST_PILOTS * later))
    return Shortlist(best[["target", "sign", *ways]], shortlisted, len(table))


def _glance(clues: Clues, features: FeatureSet, table: pd.DataFrame, g: float) -> Floats:
    """The cheaper probe, of each row's branch. Its dose begins at the last prompt token."""
    subject, branches = features.subject, features.branches(table)
    if not clues.examples:
        return margin_shares(subject, clues.margins[:2], branches, g, in_question=False)
    glances = [example.glance() for example in clues.examples[:2]]
    return example_shares(subject, glances, branches, g, in_question=False)


def _by_branch(features: FeatureSet, scores: Mapping[str, FeatureValues]) -> pd.DataFrame:
    """A row for each sign of each feature that writes something, in the order of their layers."""
    plus = pd.DataFrame({name: values.nan_to_num().numpy() for name, values in scores.items()})
    plus = plus[features.budgets().isfinite().numpy()]
    both = [(sign * plus).assign(target=features.table.target, sign=sign) for sign in (1, -1)]
    return pd.concat(both).sort_index(kind="stable").reset_index(drop=True)


def _tops(table: pd.DataFrame, counts: Mapping[str, float]) -> pd.DataFrame:
    """The rows that are among the best by any of some columns."""
    kept = {row for column, count in counts.items() for row in table[column].nlargest(ceil(count)).index}
    return table.loc[sorted(kept)]
