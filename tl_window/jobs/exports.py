"""Write a dose in a form that other programs run."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from tl_window.core.arguments import checked
from tl_window.core.doses import Dose, Pin, as_doses
from tl_window.core.hook_names import EMBEDDING
from tl_window.core.targets import expert_of
from tl_window.model.subject import Subject
from tl_window.storage.files import PathLike, new_folder, write_atomically
from tl_window.storage.vector_files import GGUF, as_gguf, as_safetensors, is_vector_file, read_direction

OTHER_FILES = (".pt", ".pth", ".bin", ".npy", ".npz", ".json", ".csv", ".parquet", ".onnx", ".zip", ".safetensor")


@checked
def export(subject: Subject, dose: Dose | Pin | Iterable[Dose | Pin], path: PathLike) -> Path:
    """Write a dose, or several that act at once, for use outside this library. The `path` says how.

    `.gguf` is a llama.cpp control vector, to be run at a scale of 1. `.safetensors` has the vector to add, under the
    name of its hook point. Any other path is a new folder with a checkpoint, which plain transformers loads already
    steered. Each acts at every token, so a pin or a schedule is refused.
    """
    path = Path(path).expanduser()
    doses = _constant(as_doses(dose))
    _check_destination(subject, path)
    about = {
        "model": subject.model.cfg.model_name,
        "doses": [
            {"target": str(own.target), "g": own.g, "mode": own.mode, "budget": subject.budget(own.target)}
            for own in doses
        ],
    }
    if path.suffix.lower() == GGUF:
        write_atomically(path, as_gguf(_pushes(subject, doses), subject.engine.family))
    elif is_vector_file(path):
        write_atomically(path, as_safetensors(_pushes(subject, doses), {"tl_window": json.dumps(about)}))
    else:
        _check_reaches_residual(subject, doses)
        with new_folder(path) as draft:
            subject.engine.save_steered(subject.edits(doses), draft)
            (draft / "dose.json").write_text(json.dumps(about, indent=2), encoding="utf-8")
    return path


def _constant(doses: Sequence[Dose | Pin]) -> list[Dose]:
    """The doses that do something, each checked to add the same at every token."""
    acting = []
    for dose in doses:
        if isinstance(dose, Pin) or dose.mode == "pin":
            raise ValueError(
                f"A pin of {dose.target} adds a different amount at each token, and an export adds one vector. Export "
                "an injection, or use tw.pin as a hook."
            )
        if (dose.start, dose.stop, dose.positions) != (None, None, None):
            raise ValueError(
                f"The dose of {dose.target} has a schedule, and an export acts at every token. Leave out start, stop "
                "and positions, and check the replies again."
            )
        if dose.g:
            acting.append(dose)
    if not acting:
        raise ValueError("There is nothing to export: no dose has a g other than 0.")
    return acting


def _check_destination(subject: Subject, path: Path) -> None:
    if path.suffix.lower() in OTHER_FILES:
        raise ValueError(f"A dose is not exported as {path.suffix}. Name a .gguf or .safetensors file, or a folder.")
    source = Path(subject.engine.source).expanduser()
    if subject.engine.source and source.is_dir() and path.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{path} is in the checkpoint that the model was loaded from. Export to another place.")
    if is_vector_file(path) and path.exists():
        try:
            read_direction(path)
        except ValueError:
            raise ValueError(f"{path} exists, and is no steering vector, so it is kept. Choose another name.") from None


def _pushes(subject: Subject, doses: Sequence[Dose]) -> dict[int, Tensor]:
    """What the doses together add to the residual leaving each layer."""
    for dose in doses:
        if dose.mode == "neuron" and (subject.post_norm or expert_of(dose.target) is not None):
            why = "a norm follows the MLP" if subject.post_norm else "it acts only where its expert is routed"
            raise ValueError(
                f"The dose of {dose.target} changes an activation, which adds no fixed vector here: {why}. Export an "
                'injection, whose window tw.find_windows gives with mode="inject".'
            )
    pushes: dict[int, Tensor] = {}
    for edit in subject.edits(replace(dose, mode="inject") for dose in doses):
        assert edit.vector is not None
        pushes[edit.site.layer] = edit.amount * edit.vector + pushes.get(edit.site.layer, 0)
    if not all(push.isfinite().all() for push in pushes.values()):
        raise ValueError("This dose is too large for 32-bit floats. Lower g.")
    return dict(sorted(pushes.items()))


def _check_reaches_residual(subject: Subject, doses: Sequence[Dose]) -> None:
    injected = [dose for dose in doses if dose.mode == "inject" and dose.target.layer != EMBEDDING]
    if subject.post_norm and injected:
        raise ValueError(
            "In this model a norm follows the MLP, so no bias adds a vector to the residual, and a checkpoint has no "
            "place for this dose. Export a .gguf or .safetensors file."
        )
