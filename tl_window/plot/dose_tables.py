"""A sweep as the figures and pages show it: a row for each dose, and a word for each reply."""

from enum import StrEnum
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from tl_window.core.replies import StopReason
from tl_window.core.stats import Floats
from tl_window.measure.peaks import topic_bar
from tl_window.measure.responses import TOPICALITY
from tl_window.measure.sweeps import Sweep, coordinate_of
from tl_window.measure.tables import controlled, rates

SHARES = ("hit", "coherent", "rate")
PINNED = 1e12  # the weight of a point that a fit may not move


class State(StrEnum):
    """What a reply is. The first that fits applies."""

    NOT_FINITE = "not finite"
    NOT_GATED = "not gated"
    COLLAPSED = "collapsed"
    OFF_TOPIC = "hit, off topic"
    ON_TOPIC = "hit, on topic"
    HIT = "hit"  # whose topic was not read
    UNREADABLE = "unreadable"
    NO_HIT = "no hit"


def states_of(replies: pd.DataFrame, sweep: Sweep) -> pd.Series:
    """The state of each of some of a sweep's replies, dosed or not."""
    settings, baseline = sweep.settings, sweep.tables["baseline"]
    hits = controlled(replies)
    topicality = replies.get(TOPICALITY, np.nan)
    bar = topic_bar(baseline, settings.criteria) if TOPICALITY in baseline else np.nan
    fits = {
        State.NOT_FINITE: replies.stop == StopReason.NON_FINITE,
        State.NOT_GATED: replies.coherent.isna(),
        State.COLLAPSED: ~replies.coherent.fillna(True),
        State.OFF_TOPIC: hits & (topicality <= bar),
        State.ON_TOPIC: hits & (topicality > bar),
        State.HIT: hits,
        State.UNREADABLE: replies.hit.isna() & (settings.behavior.detect is not None),
    }
    words = np.select([flags.to_numpy(bool) for flags in fits.values()], list(map(str, fits)), str(State.NO_HIT))
    return pd.Series(words, replies.index)


def dose_table(sweep: Sweep) -> pd.DataFrame:
    """`sweep.rates()` by target and rising dose, in which dose 0 is the undosed model.

    `cosine` is the signed dose in the coordinate of the target's edges. Each share also has a `_line` to draw.
    """
    settings, targets = sweep.settings, sweep.tables["targets"]
    dosed = sweep.rates().query("g != 0")
    is_measured = [coordinate_of(row.target, row.mode, settings) == "measured" for row in targets.itertuples()]
    resting = pd.DataFrame({"target": targets.target, "cosine": targets.c0.where(is_measured, 0.0)})
    undosed = rates(sweep.tables["baseline"].assign(g=0.0), ["g"], settings.criteria.confidence)

    both = [resting.merge(undosed, how="cross"), dosed.assign(cosine=sweep.cosines_of(dosed))]
    table = pd.concat(both).sort_values(["target", "g"], ignore_index=True)
    n = table.n.to_numpy(float)
    for share in SHARES:
        values = table[share].to_numpy(float, copy=True)
        for rows in table.groupby("target").indices.values():
            values[rows] = steady_line(values[rows], n[rows])
        table[f"{share}_line"] = values
    return table


def steady_line(shares: Floats, n: Floats) -> Floats:
    """A line through the doses that ran on all `n` prompts, which only rises or only falls from one to the next.

    A search tries the doses between on a few prompts, other ones each time, so their shares jump by chance.
    """
    is_whole = n == n.max()
    weights, line = np.where(is_whole, PINNED, n), shares.copy()
    for first, last in pairwise(np.union1d(np.flatnonzero(is_whole), [0, len(n) - 1])):
        stretch = slice(first, last + 1)
        if not is_whole[stretch].all():
            line[stretch] = _monotone_fit(shares[stretch], weights[stretch])
    return np.where(is_whole, shares, line)


def _monotone_fit(shares: Floats, weights: Floats) -> Floats:
    fits = [isotonic_regression(shares, weights=weights, increasing=rises).x for rises in (True, False)]
    return min(fits, key=lambda fit: weights @ (fit - shares) ** 2)
