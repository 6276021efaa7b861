"""From what was typed to the library's own objects."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

import tl_window as tw

if TYPE_CHECKING:
    from tl_window.core.sampling import Sampling
    from tl_window.core.settings import Settings


def numbers_in(text: str | None, option: str) -> list[int] | None:
    if text is None:
        return None
    try:
        spans = [[int(end) for end in part.split(":")] for part in text.split(",")]
        ranges = [range(ends[0], ends[0] + 1) if len(ends) == 1 else range(*ends) for ends in spans]
    except (TypeError, ValueError):
        ranges = []
    if not ranges or not all(0 < len(each) <= 10**6 for each in ranges):
        raise typer.BadParameter(
            f"{text!r} is not a number, a range such as 0:64, or a list of them.", param_hint=option
        )
    return [number for each in ranges for number in each]


def targets_named(names: list[str]) -> "list[tw.Neuron | tw.Direction]":
    from tl_window.core.targets import as_targets
    from tl_window.storage.vector_files import is_vector_file

    return as_targets([tw.read_direction(name) if is_vector_file(name) else name for name in names])


def features_in(folders: list[Path] | None, any_model: bool) -> "list[tw.Features] | None":
    return [tw.Features.from_sae(folder, any_model=any_model) for folder in folders] if folders else None


def peak_dose(run: Path, target: str | None, g: float | None) -> "tuple[tw.Dose, Settings]":
    """A target's dose in a saved run, and that run's settings; by default the best window's peak."""
    saved = tw.read(run)
    found = tw.windows(saved) if isinstance(saved, tw.Sweep) and saved.settings.behavior.detect else saved
    if not isinstance(found, tw.Windows):
        raise ValueError(f"{run} holds no windows. Give the folder of a finished discover, scan or sweep.")
    if target is not None and g is not None:
        return found.sweep.dose(target, g), found.settings
    doses = [dose for dose in found.ranked().doses if target in (None, str(dose.target))]
    if not doses:
        raise ValueError(f"{run} has no open window{f' of {target}' if target else ''}. Name a target, and give -g.")
    return doses[0] if g is None else replace(doses[0], g=g), found.settings


def sampling_of(temperature: float, top_p: float, samples: int, seed: int) -> "Sampling":
    from tl_window.core.sampling import Sampling

    return Sampling.of(temperature, top_p, samples, seed)


def asked_or_named(ask: str | None, regex: str | None, name_or_file: str | None) -> "tw.Behavior":
    if ask is None:
        if regex is not None:
            raise ValueError("--regex is the detector for --ask. A .toml file has a key of that name.")
        return behavior_named(name_or_file or "operator")
    if name_or_file is not None:
        raise ValueError("--ask and --behavior each say what to look for. Keep one.")
    return tw.Behavior.from_instruction(ask, None if regex is None else tw.behaviors.matching(regex))


def behavior_named(name_or_file: str) -> "tw.Behavior":
    is_file = Path(name_or_file).suffix or Path(name_or_file).is_file()
    return tw.read_behavior(name_or_file) if is_file else tw.behaviors.named(name_or_file)


def on_prompts(behavior: "tw.Behavior", file: Path | None, column: str | None, sheet: str | None) -> "tw.Behavior":
    if file is None and (column or sheet):
        raise ValueError(
            "--column and --sheet are for a file given as --prompts. A .toml file has keys of those names."
        )
    return behavior if file is None else behavior.but(prompts=tw.read_prompts(file, column, sheet=sheet))
