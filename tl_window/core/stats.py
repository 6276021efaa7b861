"""Crossings and intervals."""

from statistics import NormalDist

import numpy as np
import scipy  # it loads `scipy.stats` on first use, which a plain sweep never reaches
from numpy.typing import ArrayLike, NDArray

from tl_window.core.batching import even_batches

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

WEIGHTS_AT_ONCE = 2**21  # in a bootstrap: resamples times prompts


def first_crossing(x: ArrayLike, y: ArrayLike, level: float, *, falling: bool = False) -> Floats:
    """The first `x` at which `y` reaches `level` (or, `falling`, drops below it), interpolated.

    Works along the last axis of `y`, and gives NaN where `y` never crosses. Every edge in this
    package is this function: trigger, ceiling, onset, commitment point and margin zero.
    """
    x, y = np.asarray(x, float), np.asarray(y, float)
    crossed = y < level if falling else y >= level
    after = crossed.argmax(-1)
    before = np.maximum(after - 1, 0)
    y0, y1 = (np.take_along_axis(y, np.expand_dims(i, -1), -1)[..., 0] for i in (before, after))
    with np.errstate(invalid="ignore", divide="ignore"):
        share = np.nan_to_num((level - y0) / (y1 - y0), nan=1.0, posinf=1.0, neginf=1.0)
    return np.where(crossed.any(-1), x[before] + share * (x[after] - x[before]), np.nan)


def wilson(successes: ArrayLike, trials: ArrayLike, confidence: float = 0.95) -> tuple[Floats, Floats]:
    """The Wilson interval of a rate, without continuity correction; NaN where there were no trials.

    A trial may succeed in part, as a prompt does whose draws differ. The interval then errs on the wide side.
    """
    k, n = np.broadcast_arrays(np.asarray(successes, float), np.asarray(trials, float))
    n = np.where(n > 0, n, np.nan)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre, spread = (k + z**2 / 2) / (n + z**2), z * np.sqrt(k * (n - k) / n + z**2 / 4) / (n + z**2)
    return np.where(k / n == 0, 0.0, centre - spread), np.where(k / n == 1, 1.0, centre + spread)


def mean_interval(values: ArrayLike, confidence: float = 0.95, seed: int = 0) -> tuple[float, float]:
    """The BCa bootstrap interval of a mean; NaN for fewer than two values."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return np.nan, np.nan
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    low, high = scipy.stats.bootstrap((values,), np.mean, confidence_level=confidence, rng=seed).confidence_interval
    return float(low), float(high)


def resampled_rates(outcomes: ArrayLike, resamples: int, seed: int) -> Floats:
    """Bootstrap over prompts: `[condition prompt]` outcomes become `[resample condition]` rates.

    NaN marks a prompt that was not run in a condition. One draw of prompts serves every condition,
    since they share their prompts.
    """
    outcomes = np.asarray(outcomes, float)
    n, rng = outcomes.shape[-1], np.random.default_rng(seed)
    successes_and_trials = np.stack([np.nan_to_num(outcomes).T, np.isfinite(outcomes).T])
    batches = even_batches(range(resamples), max(WEIGHTS_AT_ONCE // n, 1))
    sums = [rng.multinomial(n, np.full(n, 1 / n), len(batch)) @ successes_and_trials for batch in batches]
    successes, trials = np.concatenate(sums, axis=1)
    rates = successes / np.maximum(trials, 1)
    return np.where(trials > 0, rates, np.nanmean(outcomes, -1))


def edge_interval(edges: ArrayLike, confidence: float) -> tuple[float, float]:
    """The percentile interval of resampled edges. An end is NaN when it lies beyond what was measured."""
    tail = (1 - confidence) / 2
    reached = np.where(np.isnan(edges), np.inf, edges)
    ends = np.quantile(reached, [tail, 1 - tail], method="nearest")
    low, high = np.where(np.isinf(ends), np.nan, ends)
    return float(low), float(high)


def spearman(x: ArrayLike, y: ArrayLike) -> float:
    """The rank correlation of two series."""
    return float(scipy.stats.spearmanr(x, y).statistic)
