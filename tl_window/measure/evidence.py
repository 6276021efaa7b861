"""How far up a branch its replies go before some are missing, as in a run that was interrupted or rescored."""

from typing import NamedTuple

import numpy as np

from tl_window.core.settings import Settings
from tl_window.core.stats import Flags
from tl_window.measure.outcomes import Outcomes, first_prompts
from tl_window.measure.policy import DOSES, Policy
from tl_window.measure.responses import DoseResponse


class Evidence(NamedTuple):
    """For how many doses, from 0 outward, no missing reply could change the `hits`, or whether the text has
    `coherence`. `lacks_doses` says that the call meant to give a dose that has no reply at all."""

    hits: int
    coherence: int
    lacks_doses: bool


def evidence_of(response: DoseResponse, settings: Settings) -> Evidence:
    """A sweep means to run every prompt at each of its doses, and a search whatever its policy asks for."""
    outcomes, sizes = response.outcomes, np.abs(response.g)
    if settings.call == "sweep":
        meant = response.sign * np.array(settings.details.get("g", []), float)
        hits_in_doubt, coherence_in_doubt = _doubts_in_sweep(outcomes, settings)
    else:
        meant = np.array(DOSES)
        hits_in_doubt, coherence_in_doubt = _doubts_in_search(outcomes, settings)
    absent = meant[(meant > 0) & ~np.isclose(meant[:, None], sizes, rtol=1e-9, atol=0).any(1)]
    follows_absent = sizes > absent.min(initial=np.inf)

    def doses_before(in_doubt: Flags) -> int:
        return next((dose for dose in range(1, outcomes.n_doses) if in_doubt[dose]), outcomes.n_doses)

    coherence = doses_before(coherence_in_doubt | follows_absent)
    return Evidence(min(doses_before(hits_in_doubt), coherence), coherence, lacks_doses=len(absent) > 0)


def _doubts_in_sweep(outcomes: Outcomes, settings: Settings) -> tuple[Flags, Flags]:
    is_partial = outcomes.prompts_run < outcomes.n_prompts
    surely_coherent = outcomes.count(outcomes.coherent) / outcomes.n_prompts >= settings.criteria.coherent_share
    # A ceiling is interpolated from the dose below it.
    return is_partial, ~surely_coherent & (is_partial | np.roll(is_partial, 1))


def _doubts_in_search(outcomes: Outcomes, settings: Settings) -> tuple[Flags, Flags]:
    first = first_prompts(settings.behavior, outcomes.n_prompts, settings.criteria)
    policy, doses = Policy(first, settings.behavior.level, settings.criteria), np.arange(outcomes.n_doses)
    hits_in_doubt = np.isin(doses, list(policy.wanted(outcomes))) | (outcomes.prompts_run < first)
    return hits_in_doubt, np.isin(doses, list(policy.wanted_for_ceiling(outcomes)))
