"""Whose replies a folder holds. Their keys leave the model out, so a folder serves one calibrated model only."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tl_window.behaviors.behavior import Behavior
from tl_window.core.prompts import Prompt
from tl_window.core.settings import Json, Settings
from tl_window.engine import Fingerprint
from tl_window.model.subject import Subject
from tl_window.storage.keys import digest

CHECKED_PROMPTS = 12


@dataclass(frozen=True)
class Identity:
    """A model's `fingerprint`, with what it was taken on, and a digest of the `calibration` prompts."""

    prompts: list[Prompt]
    system: str | None
    horizon: int
    fingerprint: Fingerprint
    calibration: str

    @classmethod
    def of(cls, subject: Subject, behavior: Behavior) -> "Identity":
        return cls._taken_on(subject, behavior.prompts[:CHECKED_PROMPTS], behavior.system, behavior.horizon)

    @classmethod
    def from_json(cls, saved: Json) -> "Identity":
        fingerprint = Fingerprint(**saved["fingerprint"])
        return cls(saved["prompts"], saved["system"], saved["horizon"], fingerprint, saved["calibration"])

    @classmethod
    def _taken_on(cls, subject: Subject, prompts: list[Prompt], system: str | None, horizon: int) -> "Identity":
        fingerprint = subject.engine.fingerprint(subject.encode(prompts, horizon, system), horizon)
        return cls(prompts, system, horizon, fingerprint, digest([row.prompt for row in subject.generic]))

    def changes(self, subject: Subject) -> Iterator[str]:
        """How a subject differs from the one that this was taken of."""
        now = self._taken_on(subject, self.prompts, self.system, self.horizon)
        yield from now.fingerprint.changes_from(self.fingerprint)
        if now.calibration != self.calibration:
            yield "it was calibrated on other prompts, or in another chat format"


def setting_changes(last: Settings, now: Settings) -> Iterator[str]:
    """The differences in the settings under which the same dose would give another reply."""
    if _is_another_model(last, now):
        yield f"the model was {last.model.name}, now {now.model.name}"
    if last.model.dtype != now.model.dtype:
        yield f"the dtype was {last.model.dtype}, now {now.model.dtype}"
    rounding = 1e-3 if now.model.dtype == "float32" else 0.02  # ‖r‖ is measured, so another machine rounds it otherwise
    for layer, (old, new) in enumerate(zip(last.calibration.norms, now.calibration.norms, strict=False)):
        if not math.isclose(old, new, rel_tol=rounding):
            yield f"the calibrated ‖r‖ of layer {layer} was {old:.5g}, now {new:.5g}"
            break


def refuse_if_changed(folder: Path, changes: Sequence[str]) -> None:
    if changes:
        raise ValueError(
            f"{folder} holds the replies of another model: {'; '.join(changes)}. "
            "Restore the model to build on them, or use another folder."
        )


def check_same_model(found_on: Settings, now: Settings) -> None:
    """Refuse to carry a result's neurons to another model. Its dtype may differ."""
    if _is_another_model(found_on, now):
        raise ValueError(
            f"These windows were found on {found_on.model.name}, and this subject is {now.model.name}, whose neurons "
            "are others. Load that model, or give the doses themselves to tw.sweep."
        )


def _is_another_model(last: Settings, now: Settings) -> bool:
    return last.model.weights != now.model.weights and last.model.name != now.model.name
