"""The margin against dose. These figures explain a trigger; they do not predict one."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import OptimizeWarning, curve_fit

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Dose
from tl_window.core.geometry import drive, signed_dose
from tl_window.core.stats import Floats, first_crossing
from tl_window.core.targets import Branch, Targets, both_signs
from tl_window.measure.sweeps import Coordinate, coordinate_of
from tl_window.measure.window_tables import Windows
from tl_window.model.activations import measure_cosines
from tl_window.model.peers import matched_controls
from tl_window.model.subject import Subject
from tl_window.ranking.attribution import attribute
from tl_window.ranking.margins import MarginRows, after_each_step, dosed_margins, margin_rows
from tl_window.storage.result import Result
from tl_window.studies.offaxis import expected_dose, measured_windows

COSINES = np.linspace(0, 0.7, 15)
FINE_COSINES = np.linspace(0, 1, 201)  # on which the fits' zeros are found
CONTROLS = 3


class MarginCurves(Result, kind="MarginCurves"):
    """A row per branch, with the cosine at which the margin reaches zero: as measured (`margin_zero`), by a
    quadratic at the origin, by a tanh, and by Eq. 7 from β alone; beside the window's own `trigger`. All five are in
    one `coordinate`: nominal, or measured for a neuron under a post-MLP norm.

    `susceptibility` is the mean margin gain per unit cosine below 0.15, in nats, beside that of matched random
    neurons. `free_gain` and `forced_gain` are the dose's effect on the first-token margin at the last step over
    its effect at the first, along the dosed reply and along the undosed one. `tables` has `curves` and `gains`.
    """

    def summary(self) -> str:
        margin = self.settings.detail("margin", float)
        return f"undosed margin {margin:.2f} nats; the zeros explain a trigger, and do not predict it"


def _subthreshold(criteria: Criteria) -> Floats:
    """The cosines at the foot of a branch."""
    return COSINES[: np.searchsorted(COSINES, criteria.subthreshold_cosine + 1e-9)]


def _tanh(c: Floats, middle: float, height: float, knee: float, width: float) -> Floats:
    return middle + height * np.tanh((c - knee) / width)


def fit_curves(margin: Floats, at: Floats, criteria: Criteria) -> tuple[Floats, Floats]:
    """The quadratic through the foot of a branch and the tanh through its rise, each evaluated `at` some cosines."""
    if not np.isfinite(margin).all():
        return np.full_like(at, np.nan), np.full_like(at, np.nan)
    foot = _subthreshold(criteria)
    quadratic = np.asarray(np.polyval(np.polyfit(foot, margin[: len(foot)], 2), at), float)
    rise = slice(max(int(margin.argmax()) + 1, 6))  # past its peak the margin falls with the text
    guess = [margin[rise].mean(), (margin[rise][-1] - margin[0]) / 2, COSINES[rise].mean(), 0.2]
    try:
        with warnings.catch_warnings(action="ignore", category=OptimizeWarning):
            parameters, _ = curve_fit(_tanh, COSINES[rise], margin[rise], guess, maxfev=20_000)
    except RuntimeError:  # no tanh fits
        return quadratic, np.full_like(at, np.nan)
    return quadratic, _tanh(at, *parameters)


def _margins_along(subject: Subject, prompts: Sequence[MarginRows], branch: Branch, cosines: Floats) -> Floats:
    doses = [[subject.dose(branch.target, signed_dose(cosine, branch.sign))] for cosine in cosines]
    return dosed_margins(subject, prompts, doses)


def _in_coordinate(subject: Subject, branch: Branch, nominal: Floats, coordinate: Coordinate) -> Floats:
    """The cosines of the doses that have these `nominal` ones."""
    cosines, is_dose = nominal.copy(), nominal < 1
    if coordinate == "measured":
        doses = [subject.dose(branch.target, signed_dose(cosine, branch.sign)) for cosine in nominal[is_dose]]
        cosines[is_dose] = branch.sign * np.array(measure_cosines(subject, doses))
    return cosines


def _eq7(subject: Subject, branch: Branch, margin: float, beta_budget: float, coordinate: Coordinate) -> float:
    """The cosine of the injection at which the margin's parabola reaches zero."""
    if not margin < 0 < beta_budget:
        return np.nan
    c0 = branch.sign * subject.baseline_cosine(branch.target) if coordinate == "measured" else 0.0
    return float(drive(np.sqrt(-2 * margin / beta_budget), c0))


def _susceptibility(margin: Floats, criteria: Criteria) -> float:
    foot = _subthreshold(criteria)
    return float(np.mean((margin[1 : len(foot)] - margin[0]) / foot[1:]))


def _random_susceptibility(subject: Subject, prompts: Sequence[MarginRows], branch: Branch) -> float:
    controls = [Branch(control, branch.sign) for control in matched_controls(subject, branch.target, CONTROLS)]
    margins = [_margins_along(subject, prompts, control, _subthreshold(subject.criteria)) for control in controls]
    values = [_susceptibility(margin, subject.criteria) for margin in margins]
    return float(np.mean(values)) if values else np.nan


def _margin_by_step(subject: Subject, steps: Sequence[Sequence[MarginRows]], doses: Sequence[Dose]) -> Floats:
    return np.array([dosed_margins(subject, step, [doses])[0] for step in steps])


def _growth(gains: Floats) -> float:
    """The last gain over the first."""
    return float(gains[-1] / gains[0]) if len(gains) and gains[0] else np.nan


@checked
def margin_curves(
    subject: Subject, behavior: Behavior, targets: Targets, *, windows: Windows | None = None, steps: int = 8
) -> MarginCurves:
    """The teacher-forced margin, in nats, against the cosine, on each sign of each target.

    The rollout gains are read over `steps` tokens, at the dose of the behaviour's expected trigger.
    """
    found = subject.targets(targets)
    prompts = margin_rows(subject, behavior)
    at_zero = attribute(subject, behavior, found)
    beta = at_zero.to_frame().set_index("target").beta_budget
    triggers = measured_windows(subject, behavior, found, windows).set_index(["target", "sign"])
    try:
        undosed_steps = after_each_step(subject, behavior, steps)
    except ValueError:  # the two sides begin with the same token, so no step has a margin of its own
        undosed_steps = []
    resting = _margin_by_step(subject, undosed_steps, [])

    rows, curves, gains = [], [], []
    for branch in both_signs(found):
        name = str(branch.target)
        label = {"target": name, "sign": branch.sign}
        margin = _margins_along(subject, prompts, branch, COSINES)
        quadratic, tanh = fit_curves(margin, COSINES, subject.criteria)
        coordinate = coordinate_of(branch.target, subject.mode_for(branch.target), at_zero.settings)
        cosines = _in_coordinate(subject, branch, COSINES, coordinate)
        curves.append(
            pd.DataFrame({**label, "cosine": cosines, "margin": margin, "quadratic": quadratic, "tanh": tanh})
        )

        doses = [subject.dose(branch.target, expected_dose(behavior, branch.sign))]
        dosed_steps = after_each_step(subject, behavior, steps, doses) if undosed_steps else []
        free = _margin_by_step(subject, dosed_steps, doses) - resting
        forced = _margin_by_step(subject, undosed_steps, doses) - resting
        gains.append(pd.DataFrame({**label, "step": np.arange(len(free)), "free": free, "forced": forced}))

        fine_quadratic, fine_tanh = fit_curves(margin, FINE_COSINES, subject.criteria)
        curves_on = (COSINES, margin), (FINE_COSINES, fine_quadratic), (FINE_COSINES, fine_tanh)
        zeros = np.array([first_crossing(x, y, 0) for x, y in curves_on])
        margin_zero, quadratic_zero, tanh_zero = _in_coordinate(subject, branch, zeros, coordinate)
        rows.append(
            {
                **label,
                "trigger": float(triggers[coordinate].get((name, branch.sign), np.nan)),
                "margin_zero": margin_zero,
                "quadratic_zero": quadratic_zero,
                "tanh_zero": tanh_zero,
                "eq7": _eq7(subject, branch, at_zero.margin, beta[name], coordinate),
                "susceptibility": _susceptibility(margin, subject.criteria),
                "random_susceptibility": _random_susceptibility(subject, prompts, branch),
                "free_gain": _growth(free),
                "forced_gain": _growth(forced),
                "coordinate": coordinate,
            }
        )
    settings = subject.settings("margin_curves", behavior, margin=at_zero.margin)
    return MarginCurves(pd.DataFrame(rows), settings, curves=pd.concat(curves), gains=pd.concat(gains)).holding(found)
