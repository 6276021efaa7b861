"""How a result was made. `result.meta` and a folder's `run.json` are the saved form of this."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from tl_window.core.criteria import Criteria
from tl_window.core.doses import Mode
from tl_window.core.prompts import Prompt
from tl_window.core.sampling import GREEDY, Sampling

Json = dict[str, Any]
T = TypeVar("T")
# The details are saved beside these.
SAVED_NAMES = {
    "model",
    "engine",
    "calibration",
    "criteria",
    "versions",
    "behavior",
    "call",
    "gate",
    "mode",
    "start",
    "positions",
    "sampling",
}


@dataclass(frozen=True)
class ModelSettings:
    """Which model it was. `weights` is a digest of a sample of each matrix, and `date` what its template printed."""

    name: str
    revision: str | None
    class_name: str
    dtype: str
    weights: str
    user_hooks: int
    n_layers: int
    chat: bool
    date: str | None = None

    def to_meta(self) -> Json:
        return {"class" if name == "class_name" else name: value for name, value in vars(self).items()}

    @classmethod
    def from_meta(cls, meta: Json) -> "ModelSettings":
        return cls(**{"class_name" if name == "class" else name: value for name, value in meta.items()})


@dataclass(frozen=True)
class EngineSettings:
    """Where the work ran. None of it changes a reply, beyond rounding."""

    route: str
    kernel: str
    device: str


@dataclass(frozen=True)
class CalibrationSettings:
    """What `tw.calibrate` measured, for each layer."""

    norms: list[float]
    participation_ratios: list[float]
    post_norm: bool


@dataclass(frozen=True)
class BehaviorSettings:
    """A behaviour without its code: `detect` and `margin` are names. An audit leaves its prompts out."""

    name: str
    prompts: list[Prompt] | None
    detect: str | None
    contrast: list[list[Prompt]] | None
    margin: str | None
    horizon: int
    level: float
    expected_trigger: float
    system: str | None
    group_detector: bool = False


@dataclass(frozen=True)
class Settings:
    """Everything that a result keeps of the call that made it.

    `mode` None means that each target was dosed in the way that suits the model. `details` are the call's other
    arguments and its single figures, which label the result.
    """

    model: ModelSettings
    engine: EngineSettings
    calibration: CalibrationSettings
    criteria: Criteria
    versions: Mapping[str, str]
    behavior_if_any: BehaviorSettings | None = None
    call: str | None = None
    gate: str | None = None
    mode: Mode | None = None
    start: int | None = None
    positions: tuple[int, ...] | None = None
    sampling: Sampling = GREEDY
    details: Mapping[str, object] = field(default_factory=dict)

    @property
    def behavior(self) -> BehaviorSettings:
        if self.behavior_if_any is None:
            raise ValueError("This result was made without a behaviour.")
        return self.behavior_if_any

    @property
    def candidates(self) -> str:
        """What a search chose among, in a word."""
        return "features" if "among" in self.details else "neurons"

    def detail(self, name: str, kind: type[T]) -> T:
        """One of the details, which must be of this kind."""
        value = self.details[name]
        if not isinstance(value, kind):
            raise TypeError(f"The setting {name} is {value!r}, not a {kind.__name__}.")
        return value

    def with_details(self, **details: object) -> "Settings":
        if taken := sorted(SAVED_NAMES & set(details)):
            raise ValueError(f"The settings already have a {taken[0]!r}. Give this detail another name.")
        return replace(self, details={**self.details, **plain(details)})

    def with_behavior(self, behavior: BehaviorSettings) -> "Settings":
        return replace(self, behavior_if_any=behavior)

    def for_call(self, call: str, **details: object) -> "Settings":
        """These settings, for the result of a `call` that builds on them."""
        return replace(self, call=call).with_details(**details)

    def to_meta(self) -> Json:
        meta: Json = {
            "model": self.model.to_meta(),
            "engine": asdict(self.engine),
            "calibration": asdict(self.calibration),
            "criteria": asdict(self.criteria),
            "versions": self.versions,
        }
        if self.behavior_if_any is not None:
            meta["behavior"] = vars(self.behavior_if_any)
        if not self.sampling.is_greedy:
            meta["sampling"] = asdict(self.sampling)
        if self.positions is not None:
            meta["positions"] = self.positions
        meta.update(call=self.call, gate=self.gate, mode=self.mode, start=self.start, **self.details)
        return plain(meta)

    @classmethod
    def from_meta(cls, meta: Json) -> "Settings":
        rest = plain(meta)
        return cls(
            model=ModelSettings.from_meta(rest.pop("model")),
            engine=EngineSettings(**rest.pop("engine")),
            calibration=CalibrationSettings(**rest.pop("calibration")),
            criteria=Criteria.as_saved(rest.pop("criteria")),
            versions=rest.pop("versions"),
            behavior_if_any=BehaviorSettings(**rest.pop("behavior")) if "behavior" in rest else None,
            call=rest.pop("call", None),
            gate=rest.pop("gate", None),
            mode=rest.pop("mode", None),
            start=rest.pop("start", None),
            positions=tuple(rest.pop("positions", ())) or None,
            sampling=Sampling(**rest.pop("sampling", {})),
            details=rest,
        )


def plain(data: Mapping[str, object]) -> Json:
    """A copy of `data`, as JSON would give it back."""
    return json.loads(json.dumps(data, default=_from_numpy))


def _from_numpy(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved with a result.")
