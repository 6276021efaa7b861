"""Score whether dosed hits still answer their prompts."""

from collections.abc import Collection

import pandas as pd

from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import Request
from tl_window.measure.responses import TOPICALITY
from tl_window.measure.sweeps import DOSE_COLUMNS, Sweep
from tl_window.measure.tables import controlled, replies_in
from tl_window.scoring.topicality import Topicality

UNDOSED_REPLIES = 5  # that show how much a reply on topic scores


def with_topicality(experiment: Experiment, sweep: Sweep, doses: Collection[tuple[str, float]]) -> Sweep:
    """The sweep with a `topicality`, in nats, for the hits at some doses, each a target's name and its g."""

    def scores(rows: pd.DataFrame, in_full: bool = False) -> pd.Series:
        scorer = Topicality(experiment.subject, experiment.behavior.prompts, experiment.behavior.system, in_full)
        requests = [Request(prompt) for prompt in rows.prompt_index]
        key = None if experiment.keys.hooks else scorer.key
        return pd.Series(experiment.score(scorer, key, requests, replies_in(rows)), rows.index, float)

    table, baseline = sweep.to_frame(), sweep.tables["baseline"].copy()
    table[TOPICALITY] = scores(table[pd.MultiIndex.from_frame(table[DOSE_COLUMNS]).isin(doses) & controlled(table)])
    baseline[TOPICALITY] = scores(baseline.drop_duplicates("prompt_index").head(UNDOSED_REPLIES), in_full=True)
    return Sweep(table, sweep.settings, **sweep.tables | {"baseline": baseline}).scored_by(sweep.detect)
