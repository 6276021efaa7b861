"""The cosine that a dose really reaches."""

from typing import Any

import numpy as np
import pandas as pd

from tl_window.core.doses import MODES, Dose, Neuron, Pin, as_target
from tl_window.core.geometry import drive
from tl_window.measure.verdicts import Windows
from tl_window.model.calibration import measure_cosines
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class DriveCurve(Result):
    """A row per target, mode and dose `g`: the `measured` cosine on generic replies, the paper's `nominal`
    g/√(1+g²), and the `exact` drive from the target's baseline cosine."""

    def summary(self) -> str:
        gaps = (self._table.measured - self._table.exact).abs().groupby(self._table["mode"], sort=False).max()
        return "largest gap from the exact drive: " + ", ".join(f"{mode} {gap:.3f}" for mode, gap in gaps.items())


class PinLanding(Result):
    """A row per pinned `value`: the dose `g` that it amounts to, the measured `cosine`, and where that `lands`."""

    def summary(self) -> str:
        return "where each fixed pin lands in the neuron's window"


def drive_curve(
    subject: Subject, targets: object = None, g: Any = (-2, -1, -0.5, -0.25, 0.25, 0.5, 1, 2)
) -> DriveCurve:
    """Measure cos θ under injection, activation dosing and pinning; by default on eight random neurons."""
    found = subject.targets(subject.random_neurons(8, subject.criteria.seed) if targets is None else targets)
    doses = [
        Dose(t, float(x), mode)
        for t in found
        for mode in (MODES if isinstance(t, Neuron) else MODES[:1])
        for x in np.ravel(g)
    ]
    measured = measure_cosines(subject, doses)
    table = pd.DataFrame(
        [(str(d.target), d.mode, d.g, subject.baseline_cosine(d.target)) for d in doses],
        columns=["target", "mode", "g", "c0"],
    )
    return DriveCurve(
        table.assign(measured=measured, nominal=drive(table.g), exact=drive(table.g, table.c0)), subject.settings()
    )


def locate_pin(subject: Subject, neuron: object, values: Any, windows: Windows) -> PinLanding:
    """Where fixed, raw activations fall in a neuron's window. All cosines here are measured, not nominal."""
    target = as_target(neuron)
    branches = windows.to_frame().query("target == @name", local_dict={"name": str(target)}).set_index("sign")
    pins = [Pin(target, float(value)) for value in np.ravel(values)]
    rows = []
    for pin, cosine in zip(pins, measure_cosines(subject, pins), strict=True):
        sign = 1 if cosine >= subject.baseline_cosine(target) else -1
        if sign not in branches.index:
            raise ValueError(
                f"These windows lack the {'+' if sign > 0 else '-'}v branch of {target}. Use tw.find_windows on it."
            )
        edges, reached = branches.loc[sign], sign * cosine
        places = {
            "past the ceiling": reached >= edges.ceiling_measured,
            "past the end of control": reached > edges.control_end_measured,
            "inside the window": reached >= edges.trigger_measured,
            "below the trigger": not np.isnan(edges.trigger_measured),
            "on a closed branch": True,
        }
        lands = next(place for place, fits in places.items() if fits)
        g = pin.value / subject.budget(target)
        rows.append((str(target), pin.value, g, sign, reached, edges.trigger_measured, edges.ceiling_measured, lands))
    columns = ["target", "value", "g", "sign", "cosine", "trigger", "ceiling", "lands"]
    return PinLanding(pd.DataFrame(rows, columns=columns), subject.settings())
