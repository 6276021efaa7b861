"""The collapse ceiling: the dose at which most replies stop being text."""

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.questions import QUESTIONS
from tl_window.core.arguments import checked
from tl_window.core.geometry import dose_at
from tl_window.core.targets import Targets, both_signs
from tl_window.measure.edges import likely_edges
from tl_window.measure.experiments import Experiment
from tl_window.measure.recording import recorded
from tl_window.measure.responses import dose_responses
from tl_window.measure.search import search
from tl_window.measure.sweeps import undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class Ceilings(Result, kind="Ceilings"):
    """A row per target and sign: the `ceiling` as a nominal cosine, and `m`, the same as a dose in budgets.

    `tables["cliff"]` has the share of coherent replies at each dose that was run, on `n` prompts.
    """

    shown = ("target", "sign", "depth", "budget", "ceiling", "m")

    def summary(self) -> str:
        return f"median ceiling {self._table.ceiling.median():.2f}"


@checked
def find_ceilings(subject: Subject, targets: Targets, behavior: Behavior | None = None) -> Ceilings:
    """Where the text collapses under injection, on a behaviour's prompts or on 12 plain questions."""
    found = subject.targets(targets)
    prompts_only = behavior.but(detect=None) if behavior else Behavior(QUESTIONS, name="generic")
    planned = Experiment.of(subject, prompts_only, "find_ceilings", mode="inject", cut_loops=True)
    with recorded(planned) as experiment:
        baseline = experiment.baseline()
        if fault := baseline_fault(undosed_table(baseline, experiment.settings), experiment.settings):
            raise ValueError(f"No ceiling can be measured. {fault.reason} Pass them as behavior=tw.Behavior(prompts).")
        swept = search(experiment, baseline, both_signs(found))

    rows, cliffs = [], []
    for response in dose_responses(swept):
        outcomes = response.outcomes
        ceiling = float(likely_edges(outcomes, prompts_only.level, subject.criteria).in_cosine(response.cosine).ceiling)
        above = response.cosine[-1] if np.isnan(ceiling) else np.nan
        if response.overflowed(subject.criteria):
            ceiling = above = np.nan
        branch = {"target": response.target, "sign": response.sign}
        about = {"depth": response.layer / subject.n_layers, "budget": response.budget}
        rows.append({**branch, **about, "ceiling": ceiling, "ceiling_above": above, "m": float(dose_at(ceiling))})
        by_dose = {"g": np.abs(response.g), "n": outcomes.prompts_run, "coherent": outcomes.rate(outcomes.coherent)}
        cliffs.append(pd.DataFrame({**branch, **by_dose}))
    return Ceilings(pd.DataFrame(rows), swept.settings, cliff=pd.concat(cliffs)).holding(found)
