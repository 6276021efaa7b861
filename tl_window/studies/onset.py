"""The time axis: control against dose and reply length, from the prefixes of one sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import linregress

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.functions import Detector
from tl_window.core.arguments import checked
from tl_window.core.stats import Floats, edge_interval, first_crossing, resampled_rates
from tl_window.measure.responses import DoseResponse, dose_responses
from tl_window.measure.sweeps import DOSE_COLUMNS, Sweep
from tl_window.measure.tables import prefixes, with_interval, with_texts
from tl_window.measure.verdicts import UNDECIDED, Verdict
from tl_window.measure.window_tables import fault_of, window_row
from tl_window.scoring.detectors import DetectorScorer
from tl_window.storage.result import Result


class Surface(Result, kind="Surface"):
    """C(cos θ, τ): a row per branch, dose and horizon `tau`, with the `rate` of prompts whose first τ tokens are
    a hit and whose whole reply is coherent.

    `onsets` has τ* per dose, `triggers` the trigger per horizon, and `boundary` the fit τ* ∝ (cos θ − c*)^−z.
    """

    def summary(self) -> str:
        onset = self.onsets.onset.min()
        if doubt := self.settings.details.get("doubt"):
            return f"no onset can be given. {doubt}" if np.isnan(onset) else f"an onset at token {onset:.0f}. {doubt}"
        return "the behaviour never sets in" if np.isnan(onset) else f"earliest onset at token {onset:.0f}"

    @property
    def onsets(self) -> pd.DataFrame:
        """Per dose, the fewest tokens in which the behaviour reaches its level, with a bootstrap interval.

        It is NaN for a dose that did not get every prompt.
        """
        return self.tables["onsets"]

    @property
    def triggers(self) -> pd.DataFrame:
        """Per horizon in tokens, the trigger as a cosine, with its interval."""
        return self.tables["triggers"]

    @property
    def boundary(self) -> pd.DataFrame:
        """Per branch, the cosine c* at which the onset diverges, and the exponent z."""
        return self.tables["boundary"]


def horizons_up_to(horizon: int, given: Iterable[int] | None) -> list[int]:
    """Readout horizons in tokens: by default every one up to 32, and every eighth after that."""
    if given is None:
        given = [*range(1, min(horizon, 32)), *range(32, horizon, 8), horizon]
    horizons = sorted(set(given))
    if not horizons or horizons[0] < 1 or horizons[-1] > horizon:
        raise ValueError(f"The horizons {horizons} must lie between 1 and the replies' own, {horizon}.")
    return horizons


def fit_boundary(cosine: Floats, onset: Floats) -> tuple[float, float]:
    """c* and z of τ* ∝ (cos θ − c*)^−z on the rising edge; NaN with fewer than three distinct onsets there."""
    cosine, onset = cosine[np.isfinite(onset)], onset[np.isfinite(onset)]
    if len(onset) == 0:
        return np.nan, np.nan
    edge = slice(int(onset.argmin()) + 1)
    if len(set(onset[edge])) < 3:
        return np.nan, np.nan
    candidates = np.linspace(0, cosine[0], 200, endpoint=False)
    fits = [linregress(np.log(cosine[edge] - c), np.log(onset[edge])) for c in candidates]
    best = int(np.argmin([fit.rvalue for fit in fits]))
    return float(candidates[best]), float(-fits[best].slope)


@checked
def surface(sweep: Sweep, detect: Detector | Behavior | None = None, horizons: Sequence[int] | None = None) -> Surface:
    """Read the detector on every prefix of a sweep's replies. No model is needed.

    A sweep that was read from a file has no detector, so give it `detect`: a function or a `Behavior`.
    """
    chosen = detect.detect if isinstance(detect, Behavior) else detect or sweep.detect
    if chosen is None:
        raise ValueError("The surface reads a detector on prefixes. Pass one: tw.surface(sweep, behavior).")
    detector = DetectorScorer(chosen)
    settings = sweep.settings.with_behavior(replace(sweep.settings.behavior, detect=detector.name))
    criteria, level = settings.criteria, settings.behavior.level
    lengths = horizons_up_to(settings.behavior.horizon, horizons)

    def read_at(rows: pd.DataFrame, horizon: int) -> pd.DataFrame:
        return with_texts(rows, prefixes(rows, horizon), detector, DOSE_COLUMNS)

    def responses_at(horizon: int) -> list[DoseResponse]:
        table, baseline = read_at(sweep.to_frame(), horizon), read_at(sweep.tables["baseline"], horizon)
        return list(dose_responses(Sweep(table, settings, baseline=baseline, targets=sweep.tables["targets"])))

    fault = fault_of(read_at(sweep.tables["baseline"], settings.behavior.horizon), settings)

    def onset_of(rates: Floats) -> Floats:
        """The first horizon at which the rates `[... horizon]` reach the level."""
        numbers = np.arange(len(lengths))
        first = np.ceil(first_crossing(numbers, rates, level))
        return np.where(np.isnan(first), np.nan, np.interp(first, numbers, lengths))

    counts_by_dose, onsets, triggers, boundaries, verdicts = [], [], [], [], []
    for by_horizon in zip(*map(responses_at, lengths), strict=True):
        response = by_horizon[0]
        branch = {"target": response.target, "sign": response.sign}
        outcomes = [each.outcomes for each in by_horizon]
        shares = np.stack([each.shares(each.controlled) for each in outcomes], 1)  # [dose horizon prompt]
        onset_by_dose = onset_of(np.nan_to_num(shares.mean(-1)))
        for g, cosine, own, onset in zip(response.g, response.cosine, shares, onset_by_dose, strict=True):
            dose = {**branch, "g": g, "cosine": cosine}
            counts = {"n": np.isfinite(own).sum(-1), "count": np.nansum(own, -1)}
            counts_by_dose.append(pd.DataFrame({**dose, "tau": lengths, **counts}))
            drawn = onset_of(resampled_rates(own, criteria.resamples, criteria.seed))
            low, high = edge_interval(drawn, criteria.confidence) if np.isfinite(own).all() else (np.nan, np.nan)
            onsets.append({**dose, "onset": onset, "onset_low": low, "onset_high": high})
        edges = pd.DataFrame([window_row(each, fault, settings) for each in by_horizon])
        triggers.append(edges.assign(tau=lengths)[[*branch, "tau", "trigger", "trigger_low", "trigger_high"]])
        verdicts.append(Verdict(edges.verdict.iloc[-1]))
        boundary, exponent = fit_boundary(response.cosine[1:], onset_by_dose[1:])
        boundaries.append({**branch, "boundary": boundary, "exponent": exponent})
    return Surface(
        with_interval(pd.concat(counts_by_dose), criteria.confidence),
        settings.for_call("surface", doubt=next((each.reason for each in verdicts if each in UNDECIDED), "")),
        onsets=pd.DataFrame(onsets),
        triggers=pd.concat(triggers),
        boundary=pd.DataFrame(boundaries),
    )
