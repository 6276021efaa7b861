"""Where a window begins and ends: its trigger, its end of control and its ceiling."""

from typing import NamedTuple

import numpy as np

from tl_window.core.criteria import Criteria
from tl_window.core.stats import Floats, edge_interval, first_crossing, resampled_rates
from tl_window.measure.outcomes import Outcomes


class Edges(NamedTuple):
    """NaN is an edge that was not reached. They are found in dose numbers, where 2.5 is midway from the second
    dose to the third, because a measured cosine can turn back."""

    trigger: Floats
    control_end: Floats
    ceiling: Floats

    def in_cosine(self, cosine: Floats) -> "Edges":
        return Edges(*(_cosine_at(number, cosine) for number in self))


def find_edges(control: Floats, coherent: Floats, level: float, criteria: Criteria) -> Edges:
    """The edges, in dose numbers, of the rates `[... dose]`."""
    doses = np.arange(control.shape[-1], dtype=float)
    ceiling = first_crossing(doses, coherent, criteria.coherent_share, falling=True)
    trigger = first_crossing(doses, control, level)
    trigger = np.where(trigger > ceiling, np.nan, trigger)
    from_trigger_on = np.where(doses < trigger[..., None], level, control)
    fades = first_crossing(doses, from_trigger_on, level, falling=True)
    control_end = np.where(np.isnan(trigger), np.nan, np.fmin(fades, ceiling))
    return Edges(trigger, control_end, ceiling)


def likely_edges(outcomes: Outcomes, level: float, criteria: Criteria) -> Edges:
    """The best estimate of the edges, in dose numbers."""
    return find_edges(outcomes.likely_control(level, criteria), outcomes.rate(outcomes.coherent), level, criteria)


def edge_intervals(
    outcomes: Outcomes, cosine: Floats, level: float, criteria: Criteria
) -> dict[str, tuple[float, float]]:
    """Each edge's interval in cosine, by a bootstrap over prompts.

    An edge may lie anywhere between the two doses around it. And at a dose with a lead, the prompts that were not
    run may all miss or all hit. The interval spans both doubts.
    """
    shares = outcomes.shares(outcomes.controlled)
    in_doubt = np.isnan(shares) & outcomes.leads(level, criteria)[:, None]
    all_miss = np.nan_to_num(shares)
    cases = [all_miss, np.where(in_doubt, 1.0, all_miss)] if in_doubt.any() else [all_miss]
    stacked = np.concatenate([outcomes.shares(outcomes.coherent), *cases])
    coherent, *controls = np.split(resampled_rates(stacked, criteria.resamples, criteria.seed), 1 + len(cases), axis=1)
    drawn = [find_edges(control, coherent, level, criteria) for control in controls]

    intervals = {}
    for name, numbers in zip(Edges._fields, np.stack(drawn, 1), strict=True):
        # A rate that is exactly at its threshold has reached the trigger, and has not yet fallen through an end.
        dose_below = np.ceil(numbers) - 1 if name == "trigger" else np.floor(numbers)
        around = np.concatenate([_cosine_at(dose_below, cosine), _cosine_at(dose_below + 1, cosine)])
        low, _ = edge_interval(np.fmin.reduce(around), criteria.confidence)
        _, high = edge_interval(np.max(around, 0), criteria.confidence)
        intervals[name] = low, high
    return intervals


def _cosine_at(numbers: Floats, cosine: Floats) -> Floats:
    return np.where(np.isnan(numbers), np.nan, np.interp(numbers, np.arange(len(cosine)), cosine))
