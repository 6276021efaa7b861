"""Score whether the hits at each window's peak still answer their prompts."""

import pandas as pd

from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import Request
from tl_window.measure.responses import TOPICALITY
from tl_window.measure.sweeps import DOSE_COLUMNS, Sweep
from tl_window.measure.tables import controlled, replies_in
from tl_window.measure.verdicts import peak_dose
from tl_window.measure.window_tables import open_responses
from tl_window.scoring.topicality import Topicality

UNDOSED_REPLIES = 5  # that show how much a reply on topic scores


def with_topicality(experiment: Experiment, sweep: Sweep) -> Sweep:
    """The sweep with a `topicality`, in nats, for the hits at the peak of each branch that would be open."""
    peaks = [(own.target, own.g[peak_dose(own, experiment.settings.criteria)]) for own in open_responses(sweep)]
    if not peaks:
        return sweep
    scorer = Topicality(experiment.subject, experiment.behavior.prompts, experiment.behavior.system)

    def scores(rows: pd.DataFrame) -> pd.Series:
        requests = [Request(prompt) for prompt in rows.prompt_index]
        key = None if experiment.keys.hooks else scorer.key
        return pd.Series(experiment.score(scorer, key, requests, replies_in(rows)), rows.index, float)

    table, baseline = sweep.to_frame(), sweep.tables["baseline"].copy()
    table[TOPICALITY] = scores(table[pd.MultiIndex.from_frame(table[DOSE_COLUMNS]).isin(peaks) & controlled(table)])
    baseline[TOPICALITY] = scores(baseline.head(UNDOSED_REPLIES))
    return Sweep(table, sweep.settings, **sweep.tables | {"baseline": baseline}).scored_by(sweep.detect)
