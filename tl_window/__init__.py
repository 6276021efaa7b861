"""Find the single neurons that control a language model's behaviour, and the doses at which they do.

Names load on first use, so that `import tl_window` and `tl-window --help` do not wait for torch.
"""

from importlib import import_module
from typing import Any

_PUBLIC = {
    "geometry": "drive dose_at ladder participation_ratio",
    "criteria": "Criteria",
    "doses": "Neuron Direction Dose Pin",
    "behaviors.behavior": "Behavior Margin GroupDetector",
    "behaviors.prompt_files": "read_prompts",
    "behaviors.behavior_files": "read_behavior",
    "storage.result": "Result",
    "engine.loading": "load",
    "subject": "Subject",
    "calibration": "calibrate",
    "hooks": "inject pin cosine",
    "coherence": "coherent",
    "trials": "generate",
    "sweeps": "sweep Sweep",
    "edges": "windows Windows Verdict",
    "search": "find_windows",
    "ranking.scores": "Scores",
    "ranking.screens": "screen",
    "ranking.attribution": "attribute Attribution",
    "ranking.comparison": "compare Comparison",
    "ranking.offaxis": "write_geometry WriteGeometry",
    "ranking.curves": "margin_curves MarginCurves",
    "studies.ceilings": "fit_ceiling find_ceilings paper_m_star Forecast",
    "studies.predictions": "Predictions",
    "studies.drives": "drive_curve locate_pin",
    "studies.onset": "surface Surface",
    "studies.schedules": "release durations",
    "studies.controls": "random_controls positive_control affordance capability",
    "studies.mechanism": "stack search_pair base_vs_instruct super_weight",
    "studies.judges": "local_judge endpoint_judge JudgeRefused",
    "studies.audits": "audit Audit",
    "runs.discovery": "discover",
    "runs.scans": "scan",
    "runs.reading": "read",
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
_MODULES = {"behaviors": "behaviors", "plot": "plot", "rankers": "ranking.rankers", "stats": "stats"}
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
