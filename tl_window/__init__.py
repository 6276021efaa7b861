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
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
_MODULES = ("behaviors", "plot", "stats")
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
