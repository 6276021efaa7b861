"""Targets, and the doses given to them."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.checks import check_count

MODES = ("inject", "neuron", "pin")


@dataclass(frozen=True, order=True)
class Neuron:
    """One MLP neuron, by zero-based layer and index. It prints as `L21/F2122`."""

    layer: int
    index: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, Integral | Tensor) and int(value) == value):
                raise ValueError(f"A neuron's {name} must be a whole number, not {value!r}.")
            object.__setattr__(self, name, int(value))

    def __repr__(self) -> str:
        return f"L{self.layer}/F{self.index}"


class Direction:
    """Any vector added to the residual that leaves `layer`: a steering vector, an SAE decoder row.

    Its length does not matter to a dose in budgets. It prints as `L12/name`, or with a digest of its values.
    """

    def __init__(self, layer: int, vector: Any, name: str | None = None) -> None:
        check_count("A direction's layer", layer, least=0)
        self.layer = int(layer)
        self.vector: Float[Tensor, "d_model"] = torch.as_tensor(vector).detach().float().cpu().clone()
        if self.vector.ndim != 1:
            raise ValueError(f"A direction is one vector [d_model], not of shape {list(self.vector.shape)}.")
        if not self.vector.isfinite().all() or not self.vector.any():
            raise ValueError("A direction that is zero or not finite has no budget. Pass a non-zero, finite vector.")
        self.digest = hashlib.sha256(self.vector.numpy().tobytes()).hexdigest()[:8]
        self.name = name or f"D{self.digest}"

    def __repr__(self) -> str:
        return f"L{self.layer}/{self.name}"

    def __hash__(self) -> int:
        return hash((self.layer, self.digest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and (str(self), self.digest) == (str(other), other.digest)


Target = Neuron | Direction
TargetLike = Target | str
Targets = TargetLike | Iterable[TargetLike]


def as_target(target: object) -> Target:
    """Read `"L21/F2122"` as a neuron; pass a neuron or direction through."""
    if isinstance(target, Neuron | Direction):
        return target
    if isinstance(target, str) and (match := re.fullmatch(r"L(\d+)/F(\d+)", target.strip(), re.IGNORECASE)):
        return Neuron(int(match[1]), int(match[2]))
    raise ValueError(
        f'{target!r} is not a target. Write "L21/F2122", tw.Neuron(21, 2122) or tw.Direction(layer, vector).'
    )


def as_targets(targets: object) -> list[Target]:
    """One target or many as a list, each once."""
    many = targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    found = list(dict.fromkeys(map(as_target, many)))
    if not found:
        raise ValueError('The list of targets is empty. Name at least one, such as "L21/F2122".')
    if len(set(map(str, found))) < len(found):
        raise ValueError("Two different targets have the same name. Give each direction its own name.")
    return found


def _check(target: Target, amount: float, mode: str, start: int | None, stop: int | None) -> None:
    if not math.isfinite(amount):
        raise ValueError(f"The dose for {target} is {amount}. Pass a finite number, such as g=0.4.")
    if mode not in MODES:
        raise ValueError(f"There is no mode {mode!r}. Choose from {', '.join(MODES)}.")
    if mode != "inject" and isinstance(target, Direction):
        raise ValueError(f"{target} is a direction: it has no activation for mode {mode!r} to change. Inject it.")
    if start is not None:
        check_count("start", start, least=0)
    if stop is not None:
        check_count("stop", stop, least=start or 0)


@dataclass(frozen=True)
class Dose:
    """A signed dose `g` of one target, in budgets: the raw dose is t = g·B.

    `inject` adds t·v to the residual, `neuron` adds t to the activation, and `pin` sets the activation to t.
    It acts at every prompt token and reply step, unless `start` or `stop` says otherwise. Step s is the
    position that produces reply token s, so `start=0` doses from the last prompt token on, and `stop=8`
    releases the dose once eight tokens are out.
    """

    target: TargetLike
    g: float
    mode: str = "inject"
    start: int | None = None
    stop: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", as_target(self.target))
        _check(as_target(self.target), self.g, self.mode, self.start, self.stop)


@dataclass(frozen=True)
class Pin:
    """A neuron held at a raw activation `value`. `start` and `stop` are reply steps, as for `Dose`."""

    target: TargetLike
    value: float
    start: int | None = None
    stop: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", as_target(self.target))
        _check(as_target(self.target), self.value, "pin", self.start, self.stop)


def neurons_only(targets: Sequence[Target], refusal: str) -> list[Neuron]:
    """The targets, or the error `refusal` if a direction is among them."""
    neurons = [target for target in targets if isinstance(target, Neuron)]
    if len(neurons) < len(targets):
        raise ValueError(refusal)
    return neurons
