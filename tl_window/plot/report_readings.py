"""What a report needs the model for: whether each hit is on topic, and each controller's card."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from tl_window.core.progress import Progress
from tl_window.core.prompts import Prompt
from tl_window.core.settings import Json
from tl_window.core.targets import Target
from tl_window.measure.experiments import Experiment
from tl_window.measure.sweeps import DOSE_COLUMNS, Sweep
from tl_window.measure.topics import with_topicality
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.plot.cards import SHOWN_CONTEXTS, quoted_tokens
from tl_window.plot.token_views import line_of
from tl_window.storage.keys import digest
from tl_window.studies.contexts import Activity, activities
from tl_window.studies.vocabulary import promoted_tokens

BEST_CLOSED = 8  # the branches that are not open, and whose replies are shown all the same
CARD_TEXTS = 12  # from the prompts, and from each contrast list
CARD_TOKENS = 8
# Raise this with any change to what a card holds, so that folders do not keep their old ones.
CARD_VERSION = 1


class Readings(NamedTuple):
    """The replies of a report, and its cards by target."""

    sweep: Sweep
    cards: Mapping[str, Json]


def explored(result: Windows) -> pd.DataFrame:
    """The branches whose replies a report shows: every open one, and then the best of the others."""
    table = result.ranked().to_frame()
    return table.head((table.verdict == Verdict.OPEN).sum() + BEST_CLOSED)


def read_by_model(experiment: Experiment, result: Windows) -> Readings:
    """The store keeps these readings, so a run that is repeated does not make them again."""
    replies = result.tables["replies"]
    shown = replies[replies.target.isin(explored(result).target) & (replies.g != 0)]
    doses = list(shown[DOSE_COLUMNS].drop_duplicates().itertuples(index=False, name=None))
    if not doses:
        return Readings(result.sweep, {})
    names = list(map(str, result.controllers))
    with Progress("writing the report", 2) as progress:
        with progress.part(1):
            sweep = with_topicality(experiment, result.sweep, doses)
        with progress.part(1):
            cards = _cards(experiment, list(map(result.target, names)), _own_texts(result)) if names else []
    return Readings(sweep, dict(zip(names, cards, strict=True)))


def _own_texts(result: Windows) -> list[Prompt]:
    behavior = result.settings.behavior
    return [text for texts in (*(behavior.contrast or ()), behavior.prompts or ()) for text in texts[:CARD_TEXTS]]


def _cards(experiment: Experiment, targets: Sequence[Target], texts: Sequence[Prompt]) -> list[Json]:
    subject, system = experiment.subject, experiment.behavior.system
    prompts = subject.encode(texts, system=system)
    # A contrast prompt may be longer than those that the horizon was checked against.
    horizon = min(experiment.behavior.horizon, subject.engine.sizes.context - max(map(len, prompts)))

    def compute() -> list[Json]:
        found = activities(subject, targets, texts, horizon, SHOWN_CONTEXTS, system)
        tokens = [promoted_tokens(subject, target, CARD_TOKENS) for target in targets]
        return list(map(_card, found, tokens))

    keys = [target.key for target in targets]
    return experiment.store.remember(
        digest("cards", CARD_VERSION, experiment.keys.hooks, keys, prompts, horizon), compute
    )


def _card(activity: Activity, promoted: pd.DataFrame) -> Json:
    ranges, contexts = activity.ranges(), activity.contexts().groupby("sign").head(SHOWN_CONTEXTS)
    strongest = contexts.activation.abs().max()
    return {
        "texts": activity.texts,
        "lowest": float(ranges.g_lowest.min()),
        "highest": float(ranges.g_highest.max()),
        "tokens": quoted_tokens(promoted),
        "contexts": [
            line_of(f"{row.place}, g = {row.g:+.2f}", row.text, row.cuts, [a / strongest for a in row.activations])
            for row in contexts.itertuples()
        ],
    }
