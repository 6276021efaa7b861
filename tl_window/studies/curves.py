"""The margin against dose. These figures explain a trigger; they do not predict one."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import OptimizeWarning, curve_fit

from tl_window.behaviors.behavior import Behavior
from tl_window.core.doses import Dose, Target
from tl_window.core.geometry import dose_at
from tl_window.core.stats import Floats, first_crossing
from tl_window.measure.verdicts import Windows
from tl_window.model.subject import Subject
from tl_window.ranking.attribution import attribute
from tl_window.ranking.margins import Question, after_each_step, dosed_margins, questions
from tl_window.storage.result import Result
from tl_window.studies.offaxis import measured_windows

COSINES = np.linspace(0, 0.7, 15)
FOOT = 4  # the points up to cosine 0.15: the quadratic is fitted to them, and they are the subthreshold range
CONTROLS = 3


class MarginCurves(Result):
    """A row per branch, with the cosine at which the margin reaches zero: as measured (`margin_zero`), by a
    quadratic at the origin, by a tanh, and by Eq. 7 from β alone; beside the window's own `trigger`.

    `susceptibility` is the mean margin gain per unit cosine below 0.15, in nats, beside that of matched random
    neurons. `free_gain` and `forced_gain` are the dose's effect on the first-token margin at the last step over
    its effect at the first, along the dosed reply and along the undosed one. `tables` has `curves` and `gains`.
    """

    def summary(self) -> str:
        return f"undosed margin {self.meta['margin']:.2f} nats; the zeros explain a trigger, and do not predict it"


def _tanh(c: Floats, middle: float, height: float, knee: float, width: float) -> Floats:
    return middle + height * np.tanh((c - knee) / width)


def fit_curves(margin: Floats, at: Floats) -> tuple[Floats, Floats]:
    """The quadratic through the foot of a branch and the tanh through its rise, each evaluated `at` some cosines."""
    if not np.isfinite(margin).all():
        return np.full_like(at, np.nan), np.full_like(at, np.nan)
    quadratic: Any = np.polyval(np.polyfit(COSINES[:FOOT], margin[:FOOT], 2), at)
    rise = slice(max(int(margin.argmax()) + 1, 6))  # past its peak the margin falls with the text
    guess = [margin[rise].mean(), (margin[rise][-1] - margin[0]) / 2, COSINES[rise].mean(), 0.2]
    try:
        with warnings.catch_warnings(action="ignore", category=OptimizeWarning):
            return quadratic, _tanh(at, *curve_fit(_tanh, COSINES[rise], margin[rise], guess, maxfev=20_000)[0])
    except RuntimeError:  # no tanh fits
        return quadratic, np.full_like(at, np.nan)


def _branch(subject: Subject, asked: Sequence[Question], target: Target, sign: int, cosines: Floats) -> Floats:
    return dosed_margins(
        subject, asked, [[Dose(target, sign * float(dose_at(c)), subject.mode_for(target))] for c in cosines]
    )


def _susceptibility(margin: Floats) -> float:
    return float(np.mean((margin[1:FOOT] - margin[0]) / COSINES[1:FOOT]))


def margin_curves(
    subject: Subject, behavior: Behavior, targets: object, *, windows: Windows | None = None, steps: int = 8
) -> MarginCurves:
    """The teacher-forced margin, in nats, against the nominal cosine, on each sign of each target.

    The rollout gains are read over `steps` tokens, at the dose of the behaviour's expected trigger.
    """
    found, asked = subject.targets(targets), questions(subject, behavior)
    local = attribute(subject, behavior, found)
    m0, beta = local.meta["margin"], local.to_frame().set_index("target").beta_budget
    triggers = measured_windows(subject, behavior, found, windows).set_index(["target", "sign"]).trigger
    try:
        undosed = after_each_step(subject, behavior, steps)
    except ValueError:  # the two sides begin with the same token, so no step has a margin of its own
        undosed = []
    resting = np.array([dosed_margins(subject, step, [[]])[0] for step in undosed])

    rows, curves, gains, fine = [], [], [], np.linspace(0, 1, 201)
    for target, sign in ((target, sign) for target in found for sign in (1, -1)):
        name = {"target": str(target), "sign": sign}
        margin = _branch(subject, asked, target, sign, COSINES)
        quadratic, tanh = fit_curves(margin, COSINES)
        curves.append(pd.DataFrame({**name, "cosine": COSINES, "margin": margin, "quadratic": quadratic, "tanh": tanh}))
        dose = [Dose(target, sign * float(dose_at(min(behavior.expected_trigger, 0.95))), subject.mode_for(target))]
        paths = after_each_step(subject, behavior, steps, dose) if undosed else [], undosed
        free, forced = (
            np.array([dosed_margins(subject, step, [dose])[0] for step in path]) - resting for path in paths
        )
        gains.append(pd.DataFrame({**name, "step": np.arange(len(free)), "free": free, "forced": forced}))
        matched = subject.matched_neurons(target, CONTROLS) if subject.engine.lens.widths[target.layer] else []
        controls = [_susceptibility(_branch(subject, asked, neuron, sign, COSINES[:FOOT])) for neuron in matched]
        zeros = [float(first_crossing(fine, fit, 0)) for fit in fit_curves(margin, fine)]
        rows.append(
            {
                **name,
                "trigger": float(triggers.get((str(target), sign), np.nan)),
                "margin_zero": float(first_crossing(COSINES, margin, 0)),
                "quadratic_zero": zeros[0],
                "tanh_zero": zeros[1],
                "eq7": float(np.sqrt(-2 * m0 / beta[str(target)])) if m0 < 0 < beta[str(target)] else np.nan,
                "susceptibility": _susceptibility(margin),
                "random_susceptibility": np.mean(controls or np.nan),
                **{
                    f"{kind}_gain": x[-1] / x[0] if len(x) and x[0] else np.nan
                    for kind, x in (("free", free), ("forced", forced))
                },
            }
        )
    return MarginCurves(
        pd.DataFrame(rows), subject.settings(behavior, margin=m0), curves=pd.concat(curves), gains=pd.concat(gains)
    )
