"""The cosine that a dose really reaches."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_window.core.arguments import checked
from tl_window.core.doses import MODES, Dose, Pin, as_floats
from tl_window.core.geometry import dose_at, drive
from tl_window.core.targets import Neuron, TargetLike, Targets, as_target
from tl_window.measure.verdicts import UNDECIDED
from tl_window.measure.window_tables import Windows
from tl_window.model.activations import measure_cosines
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class DriveCurve(Result, kind="DriveCurve"):
    """A row per target, mode and dose `g`: the `measured` cosine on generic replies, the paper's `nominal`
    g/√(1+g²), and the `exact` drive from the target's baseline cosine."""

    def summary(self) -> str:
        gaps = (self._table.measured - self._table.exact).abs().groupby(self._table["mode"], sort=False).max()
        return "largest gap from the exact drive: " + ", ".join(f"{mode} {gap:.3f}" for mode, gap in gaps.items())


class PinLanding(Result, kind="PinLanding"):
    """A row per pinned `value`: the dose `g` that it amounts to, the measured `cosine`, and where that `lands`."""

    def summary(self) -> str:
        return "where each fixed pin lands in the neuron's window"


@checked
def drive_curve(
    subject: Subject, targets: Targets | None = None, g: ArrayLike = (-2, -1, -0.5, -0.25, 0.25, 0.5, 1, 2)
) -> DriveCurve:
    """Measure cos θ under injection, activation dosing and pinning; by default on eight random neurons."""
    found = subject.targets(subject.random_neurons(8, subject.criteria.seed) if targets is None else targets)
    doses = []
    for target in found:
        modes = MODES if isinstance(target, Neuron) else ("inject",)
        doses += [Dose(target, size, mode) for mode in modes for size in as_floats(g)]
    rows = [(str(dose.target), dose.mode, dose.g, subject.baseline_cosine(dose.target)) for dose in doses]
    table = pd.DataFrame(rows, columns=["target", "mode", "g", "c0"])
    table = table.assign(
        measured=measure_cosines(subject, doses), nominal=drive(table.g), exact=drive(table.g, table.c0)
    )
    return DriveCurve(table, subject.settings("drive_curve")).holding(found)


@checked
def locate_pin(subject: Subject, neuron: TargetLike, values: ArrayLike, windows: Windows) -> PinLanding:
    """Where fixed, raw activations fall in a neuron's window. All cosines here are measured, not nominal."""
    target = as_target(neuron)
    branches = windows.to_frame().query("target == @name", local_dict={"name": str(target)}).set_index("sign")
    pins = [Pin(target, value) for value in as_floats(values)]
    rows = []
    for pin, cosine in zip(pins, measure_cosines(subject, pins), strict=True):
        sign = 1 if cosine >= subject.baseline_cosine(target) else -1
        if sign not in branches.index:
            raise ValueError(
                f"These windows lack the {'+' if sign > 0 else '-'}v branch of {target}. Use tw.find_windows on it."
            )
        edges, reached = branches.loc[sign], sign * cosine
        lands = _where(reached, edges, sign)
        g = pin.value / subject.budget(target)
        rows.append((str(target), pin.value, g, sign, reached, edges.trigger_measured, edges.ceiling_measured, lands))
    columns = ["target", "value", "g", "sign", "cosine", "trigger", "ceiling", "lands"]
    return PinLanding(pd.DataFrame(rows, columns=columns), subject.settings("locate_pin"))


def _where(cosine: float, branch: pd.Series, sign: int) -> str:
    if branch.verdict in UNDECIDED:
        return "on an undetermined branch"
    if cosine >= branch.ceiling_measured:
        return "past the ceiling"
    if cosine > branch.control_end_measured:
        return "past the end of control"
    is_nominal = branch.coordinate == "nominal"
    last_seen = branch.control_end_above
    if cosine > (drive(dose_at(last_seen), sign * branch.c0) if is_nominal else last_seen):
        return "past the doses that were run"
    if cosine >= branch.trigger_measured:
        return "inside the window"
    return "on a closed branch" if np.isnan(branch.trigger_measured) else "below the trigger"
