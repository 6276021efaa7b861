"""What a branch's outcomes show, and no more than they show."""

import math
from enum import StrEnum

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.replies import StopReason, answer_of
from tl_window.core.settings import Settings
from tl_window.measure.edges import find_edges
from tl_window.measure.evidence import Evidence
from tl_window.measure.responses import ROUNDING, DoseResponse
from tl_window.measure.tables import controlled


class Verdict(StrEnum):
    """What a branch shows. The first that fits applies; the first four mean that nothing could be measured."""

    ALREADY_PRESENT = "already-present"
    COLLAPSED_AT_BASELINE = "collapsed-at-baseline"
    UNREADABLE = "unreadable"
    NON_FINITE = "non-finite"
    OPEN = "open"
    NONSPECIFIC = "nonspecific"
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
    Verdict.UNREADABLE: (
        "The detector gave None for most undosed replies, which means that it cannot read them. Where the behaviour "
        "is just absent it must give False: re.search, and a function that ends without a return, give None."
    ),
    Verdict.NON_FINITE: "A pass overflowed before the text collapsed. Load the model in a wider dtype.",
    Verdict.OPEN: "The behaviour appears while the text is still coherent.",
    Verdict.NONSPECIFIC: "Random neurons show the behaviour at the same doses, so it is damage and not control.",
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
    if behavior.detect is not None and is_unreadable(finite, criteria):
        return Verdict.UNREADABLE
    return Verdict.NON_FINITE if len(finite) < len(baseline) else None


def is_unreadable(replies: pd.DataFrame, criteria: Criteria) -> bool:
    """Whether the detector read too few of these replies for its misses to mean anything."""
    return bool(replies.hit.notna().mean() < criteria.readable_share)


def fault_reason(fault: Verdict, baseline: pd.DataFrame) -> str:
    """A fault's reason, with what else these undosed replies show of its cause."""
    if fault != Verdict.UNREADABLE:
        return fault.reason
    unread = baseline[baseline.hit.isna()]
    if unread.reply.map(answer_of).isna().mean() > 0.5:
        return "Most undosed replies end while the model is still thinking. Lengthen the horizon."
    if (unread.stop == StopReason.HORIZON).mean() > 0.5:
        return f"{fault.reason} If None is meant, the replies may be cut off before their answer."
    return fault.reason


def verdict_of(response: DoseResponse, evidence: Evidence, settings: Settings) -> Verdict:
    """The verdict of a branch whose undosed replies have no fault."""
    outcomes, criteria = response.outcomes, settings.criteria
    level, expected = settings.behavior.level, settings.behavior.expected_trigger
    if response.overflowed(criteria):
        return Verdict.NON_FINITE

    proven = find_edges(outcomes.lowest_control(), outcomes.rate(outcomes.coherent), level, criteria)
    trigger, _, ceiling = proven.in_cosine(response.cosine)
    is_proven = bool(np.ceil(proven.trigger) < evidence.coherence)
    # Injection can go where the neuron's own activation cannot.
    past_drive_limit = is_proven and response.coordinate == "nominal" and trigger > response.drive_limit
    if is_proven and not past_drive_limit:
        return _against_controls(response, level, criteria)

    settled = settled_doses(response, evidence, criteria)
    if is_proven:
        is_ruled_out = settled > math.ceil(proven.trigger)
    elif outcomes.first_collapsed(criteria) < outcomes.n_doses:
        is_ruled_out = settled > outcomes.first_collapsed(criteria)
    else:
        reaches_top = _is_close(response.nominal[-1], 1.0, criteria) and not evidence.lacks_doses
        is_ruled_out = settled == outcomes.n_doses and reaches_top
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


def _against_controls(response: DoseResponse, level: float, criteria: Criteria) -> Verdict:
    """The verdict of a branch that has a trigger."""
    if response.controls.empty or response.is_specific(level, criteria):
        return Verdict.OPEN
    lacks_controls = np.isnan(response.control_rate[response.window_doses(level, criteria)]).any()
    return Verdict.UNDETERMINED if lacks_controls else Verdict.NONSPECIFIC


def peak_dose(response: DoseResponse, criteria: Criteria) -> int:
    """The first dose, up to the ceiling, at which the most prompts were seen hit and coherent."""
    return int(response.outcomes.lowest_control()[: response.last_that_counts(criteria) + 1].argmax())


def settled_doses(response: DoseResponse, evidence: Evidence, criteria: Criteria) -> int:
    """How many doses, from 0 outward, leave no room for a window that was not seen: by missing replies, or in a gap."""
    nominal = response.nominal
    after_gaps = (dose for dose in range(1, evidence.hits) if not _is_close(nominal[dose - 1], nominal[dose], criteria))
    return next(after_gaps, evidence.hits)


def _is_close(lower: float, higher: float, criteria: Criteria) -> bool:
    return bool(higher - lower <= criteria.max_gap + ROUNDING)
