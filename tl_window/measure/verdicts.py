"""What a branch's outcomes show, and no more than they show."""

import math
from enum import StrEnum

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.replies import StopReason
from tl_window.core.settings import Settings
from tl_window.measure.edges import find_edges, likely_edges
from tl_window.measure.outcomes import first_prompts
from tl_window.measure.responses import DoseResponse
from tl_window.measure.tables import controlled

ROUNDING = 1e-9


class Verdict(StrEnum):
    """What a branch shows. The first that fits applies; the first four mean that nothing could be measured."""

    ALREADY_PRESENT = "already-present"
    COLLAPSED_AT_BASELINE = "collapsed-at-baseline"
    UNREADABLE = "unreadable"
    NON_FINITE = "non-finite"
    OPEN = "open"
    UNDETERMINED = "undetermined"
    DRIVE_CAPPED = "drive-capped"
    GEOMETRIC = "geometric"
    WEAK = "weak"
    DECOUPLED = "decoupled"

    @property
    def reason(self) -> str:
        """The verdict in a sentence, with what to do about it."""
        return _REASONS[self]


UNMEASURED = (Verdict.ALREADY_PRESENT, Verdict.COLLAPSED_AT_BASELINE, Verdict.UNREADABLE, Verdict.NON_FINITE)
UNDECIDED = (*UNMEASURED, Verdict.UNDETERMINED)  # neither open nor closed
_REASONS = {
    Verdict.ALREADY_PRESENT: "The undosed model already shows the behaviour. Choose prompts on which it does not.",
    Verdict.COLLAPSED_AT_BASELINE: "The undosed replies have collapsed. Shorten the horizon or change the prompts.",
    Verdict.UNREADABLE: "The detector cannot read most undosed replies. Lengthen the horizon or mend the detector.",
    Verdict.NON_FINITE: "A pass overflowed before the text collapsed. Load the model in a wider dtype.",
    Verdict.OPEN: "The behaviour appears while the text is still coherent.",
    Verdict.UNDETERMINED: "These replies neither open a window nor rule one out. Sweep the whole ladder.",
    Verdict.DRIVE_CAPPED: "A norm after the MLP keeps the neuron from driving the cosine as far as a trigger.",
    Verdict.GEOMETRIC: "The text collapses below the expected trigger.",
    Verdict.WEAK: "The behaviour rises above its baseline, but not to the level.",
    Verdict.DECOUPLED: "No coherent dose moves the behaviour.",
}


def baseline_fault(baseline: pd.DataFrame, settings: Settings) -> Verdict | None:
    """Why no window can be measured from these undosed replies, if there is a reason."""
    behavior, criteria = settings.behavior, settings.criteria
    finite = baseline[baseline.stop != StopReason.NON_FINITE]
    if finite.empty:
        return Verdict.NON_FINITE
    if controlled(finite).mean() >= behavior.level:
        return Verdict.ALREADY_PRESENT
    if finite.coherent.mean() < criteria.coherent_share:
        return Verdict.COLLAPSED_AT_BASELINE
    if behavior.detect is not None and finite.hit.notna().mean() < criteria.readable_share:
        return Verdict.UNREADABLE
    return Verdict.NON_FINITE if len(finite) < len(baseline) else None


def verdict_of(response: DoseResponse, settings: Settings) -> Verdict:
    """The verdict of a branch whose undosed replies have no fault."""
    outcomes, criteria = response.outcomes, settings.criteria
    level, expected = settings.behavior.level, settings.behavior.expected_trigger
    if response.overflowed(criteria):
        return Verdict.NON_FINITE

    proven = find_edges(outcomes.lowest_control(), outcomes.rate(outcomes.coherent), level, criteria)
    trigger, _, ceiling = likely_edges(outcomes, level, criteria).in_cosine(response.cosine)
    is_proven = not np.isnan(proven.trigger)
    # Injection can go where the neuron's own activation cannot.
    past_drive_limit = is_proven and response.coordinate == "nominal" and trigger > response.drive_limit
    if is_proven and not past_drive_limit:
        return Verdict.OPEN

    settled = settled_doses(response, settings)
    if is_proven:
        is_ruled_out = settled > math.ceil(proven.trigger)
    elif outcomes.first_collapsed(criteria) < outcomes.n_doses:
        is_ruled_out = settled > outcomes.first_collapsed(criteria)
    else:
        is_ruled_out = settled == outcomes.n_doses and _is_close(response.nominal[-1], 1.0, criteria)
    if not is_ruled_out:
        return Verdict.UNDETERMINED

    if past_drive_limit or response.drive_limit < expected:
        return Verdict.DRIVE_CAPPED
    if ceiling < expected:
        return Verdict.GEOMETRIC
    control = outcomes.lowest_control()
    if control[peak_dose(response, criteria)] - control[0] >= criteria.weak_gain - ROUNDING:
        return Verdict.WEAK
    return Verdict.DECOUPLED


def peak_dose(response: DoseResponse, criteria: Criteria) -> int:
    """The first dose, up to the ceiling, at which the most prompts were seen hit and coherent."""
    return int(response.outcomes.lowest_control()[: response.last_that_counts(criteria) + 1].argmax())


def settled_doses(response: DoseResponse, settings: Settings) -> int:
    """How many doses, from 0 outward, leave no room for a window that was not seen.

    That ends at a wide gap between doses, or at a dose where the prompts that were not run could still reach the
    level, unless enough others have tried it and given no lead.
    """
    outcomes, criteria, level = response.outcomes, settings.criteria, settings.behavior.level
    could_go_either_way = (outcomes.lowest_control() < level) & (outcomes.highest_control() >= level)
    too_few = outcomes.prompts_run < first_prompts(settings.behavior, outcomes.n_prompts, criteria)
    in_doubt = could_go_either_way & (outcomes.leads(level, criteria) | too_few)
    for dose in range(1, outcomes.n_doses):
        if in_doubt[dose] or not _is_close(response.nominal[dose - 1], response.nominal[dose], criteria):
            return dose
    return outcomes.n_doses


def _is_close(lower: float, higher: float, criteria: Criteria) -> bool:
    return bool(higher - lower <= criteria.max_gap + ROUNDING)
