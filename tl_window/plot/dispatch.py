"""Any result's own figure."""

from collections.abc import Callable

from matplotlib.figure import Figure

from tl_window.plot import dose_response, ranking, studies, time_axis
from tl_window.storage.result import Result

FIGURES: dict[str, Callable[..., Figure]] = {
    "Sweep": dose_response.window,
    "Windows": dose_response.window,
    "Baselines": dose_response.overlay,
    "Comparison": ranking.rankers,
    "WriteGeometry": ranking.geometry,
    "MarginCurves": ranking.margin,
    "Surface": time_axis.surface,
    "Durations": time_axis.durations,
    "Forecast": studies.ceiling,
    "Predictions": studies.predictions,
    "DriveCurve": studies.drive,
    "PinLanding": studies.pins,
    "Capability": studies.capability,
    "PairSearch": studies.pair,
    "Tuning": studies.tuning,
    "Audit": studies.audit,
    **dict.fromkeys(
        ("Release", "RandomControls", "PositiveControl", "Affordance", "Stack", "SuperWeight"), studies.rates
    ),
    **dict.fromkeys(("Ablation", "Confirmation", "Price"), studies.rates),
}


def figure(result: Result, **options: object) -> Figure:
    """The figure for whatever kind of result this is. `options` are that figure's, such as `ax`."""
    kind = getattr(result, "saved_kind", type(result).__name__)
    if kind not in FIGURES:
        raise TypeError(f"A {kind} has no figure of its own. Its table is in .to_frame().")
    return FIGURES[kind](result, **options)
