"""The time axis: control against dose and reply length, from the prefixes of one sweep."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import linregress

from tl_window.behaviors.behavior import Behavior
from tl_window.core.criteria import Criteria
from tl_window.core.stats import Floats, edge_interval, first_crossing, resampled_rates
from tl_window.measure.experiments import prefixes, scored, with_interval
from tl_window.measure.sweeps import Sweep
from tl_window.measure.verdicts import branches, edges_of
from tl_window.storage.result import Result


class Surface(Result):
    """C(cos θ, τ): a row per branch, dose and horizon `tau`, with the `rate` of prompts whose first τ tokens are
    a hit and whose whole reply is coherent.

    `onsets` has τ* per dose, `triggers` the trigger per horizon, and `boundary` the fit τ* ∝ (cos θ − c*)^−z.
    """

    def summary(self) -> str:
        onset = self.onsets.onset.min()
        return "the behaviour never sets in" if np.isnan(onset) else f"earliest onset at token {onset:.0f}"

    @property
    def onsets(self) -> pd.DataFrame:
        """Per dose, the fewest tokens in which the behaviour reaches its level, with a bootstrap interval."""
        return self.tables["onsets"]

    @property
    def triggers(self) -> pd.DataFrame:
        """Per horizon in tokens, the trigger as a cosine."""
        return self.tables["triggers"]

    @property
    def boundary(self) -> pd.DataFrame:
        """Per branch, the cosine c* at which the onset diverges, and the exponent z."""
        return self.tables["boundary"]


def horizons_up_to(horizon: int, given: Iterable[int] | None) -> list[int]:
    """Readout horizons in tokens: by default every one up to 32, and every eighth after that."""
    taus = (
        sorted(set(given))
        if given is not None
        else sorted({*range(1, min(horizon, 32)), *range(32, horizon, 8), horizon})
    )
    if not taus or taus[0] < 1 or taus[-1] > horizon:
        raise ValueError(f"The horizons {taus} must lie between 1 and the replies' own, {horizon}.")
    return taus


def fit_boundary(cosine: Floats, onset: Floats) -> tuple[float, float]:
    """c* and z of τ* ∝ (cos θ − c*)^−z on the rising edge; NaN with fewer than three distinct onsets there."""
    cosine, onset = cosine[np.isfinite(onset)], onset[np.isfinite(onset)]
    edge = slice(int(onset.argmin()) + 1 if len(onset) else 0)
    if len(set(onset[edge])) < 3:
        return np.nan, np.nan
    candidates = np.linspace(0, cosine[0], 200, endpoint=False)
    fits = [linregress(np.log(cosine[edge] - c), np.log(onset[edge])) for c in candidates]
    best = int(np.argmin([fit.rvalue for fit in fits]))
    return float(candidates[best]), float(-fits[best].slope)


def surface(sweep: Sweep, detect: Any = None, horizons: Sequence[int] | None = None) -> Surface:
    """Read the detector on every prefix of a sweep's replies. No model is needed.

    A sweep that was read from a file has no detector, so give it `detect`: a function or a `Behavior`.
    """
    detect = detect.detect if isinstance(detect, Behavior) else detect or sweep.detect
    if detect is None:
        raise ValueError("The surface reads a detector on prefixes. Pass one: tw.surface(sweep, behavior).")
    criteria, level = Criteria(**sweep.meta["criteria"]), sweep.meta["behavior"]["level"]
    taus = horizons_up_to(sweep.meta["behavior"]["horizon"], horizons)

    def cut(rows: pd.DataFrame, tau: int) -> pd.DataFrame:
        return scored(rows.assign(reply=prefixes(rows, tau)), detect, ["target", "g"])

    table, baseline = sweep.to_frame(), sweep.tables["baseline"]
    by_tau = [
        list(branches(Sweep(cut(table, t), sweep.meta, baseline=cut(baseline, t), targets=sweep.tables["targets"])))
        for t in taus
    ]
    cells, onsets, triggers, boundaries = [], [], [], []
    for same in zip(*by_tau, strict=True):
        branch, outcomes = same[0], np.stack([b.controlled for b in same], 1)  # [rung tau prompt]
        name, rate = {"target": branch.target.target, "sign": branch.sign}, np.nanmean(outcomes, -1)

        def onset_of(rates: Floats) -> Floats:
            first = np.ceil(first_crossing(np.arange(len(taus)), rates, level))
            return np.where(np.isnan(first), np.nan, np.interp(first, np.arange(len(taus)), taus))

        for g, cosine, own, onset in zip(branch.g, branch.cosine, outcomes, onset_of(rate), strict=True):
            dose = name | {"g": g, "cosine": cosine}
            cells.append(
                pd.DataFrame(
                    {**dose, "tau": taus, "n": np.isfinite(own).sum(-1), "count": np.nansum(own, -1).astype(int)}
                )
            )
            low, high = edge_interval(
                onset_of(resampled_rates(own, criteria.resamples, criteria.seed)), criteria.confidence
            )
            onsets.append(dose | {"onset": onset, "onset_low": low, "onset_high": high})
        trigger = edges_of(
            branch.cosine, np.nan_to_num(outcomes).mean(-1).T, np.nanmean(branch.coherent, 1), level, criteria
        )[0]
        triggers.append(pd.DataFrame({**name, "tau": taus, "trigger": trigger}))
        boundaries.append(
            name | dict(zip(("boundary", "exponent"), fit_boundary(branch.cosine[1:], onset_of(rate)[1:]), strict=True))
        )
    return Surface(
        with_interval(pd.concat(cells), criteria.confidence),
        sweep.meta,
        onsets=pd.DataFrame(onsets),
        triggers=pd.concat(triggers),
        boundary=pd.DataFrame(boundaries),
    )
