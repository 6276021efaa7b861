"""What can be dosed: a neuron, or any direction."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.wording import worded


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

    @property
    def key(self) -> str:
        """What tells this target from every other of the same model."""
        return str(self)

    def __repr__(self) -> str:
        return f"L{self.layer}/F{self.index}"


class Direction:
    """Any vector added to the residual that leaves `layer`: a steering vector, an SAE decoder row.

    Its length does not matter to a dose in budgets. It prints as `L12/name`, or with a digest of its values.
    """

    def __init__(self, layer: int, vector: Tensor | ArrayLike, name: str | None = None) -> None:
        check_count("A direction's layer", layer, least=0)
        self.layer = int(layer)
        self.vector: Float[Tensor, "d_model"] = torch.as_tensor(vector).detach().float().cpu().clone()
        if self.vector.ndim != 1:
            raise ValueError(f"A direction is one vector [d_model], not of shape {list(self.vector.shape)}.")
        if not self.vector.isfinite().all() or not self.vector.any():
            raise ValueError("A direction that is zero or not finite has no budget. Pass a non-zero, finite vector.")
        self.digest = hashlib.sha256(self.vector.numpy().tobytes()).hexdigest()[:16]
        self.name = name or f"D{self.digest}"

    @property
    def key(self) -> str:
        """What tells this target from every other of the same model, which its name alone does not."""
        return f"{self}#{self.digest[:8]}"

    def __repr__(self) -> str:
        return f"L{self.layer}/{self.name}"

    def __hash__(self) -> int:
        return hash((self.layer, self.digest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and (str(self), self.digest) == (str(other), other.digest)


Target = Neuron | Direction
TargetLike = Target | str
Targets = TargetLike | Iterable[TargetLike]


@dataclass(frozen=True)
class Branch:
    """One sign of one target. Each has its own window."""

    target: Target
    sign: int


def both_signs(targets: Iterable[Target]) -> list[Branch]:
    return [Branch(target, sign) for target in targets for sign in (1, -1)]


def as_target(target: TargetLike) -> Target:
    """Read `"L21/F2122"` as a neuron; pass a neuron or direction through."""
    if isinstance(target, Neuron | Direction):
        return target
    if isinstance(target, str) and (match := re.fullmatch(r"L(\d+)/F(\d+)", target.strip(), re.IGNORECASE)):
        return Neuron(int(match[1]), int(match[2]))
    examples = worded('"L21/F2122", tw.Neuron(21, 2122) or tw.Direction(layer, vector)', "a neuron such as L21/F2122")
    raise ValueError(f"{target!r:.80} is not a target. Write {examples}.")


def listed(targets: Targets) -> list[TargetLike]:
    """One target or many as a list, as they were given."""
    if isinstance(targets, str) or not isinstance(targets, Iterable):
        return [targets]
    return list(targets)


def as_targets(targets: Targets) -> list[Target]:
    """One target or many as a list, each once."""
    found = list(dict.fromkeys(map(as_target, listed(targets))))
    if not found:
        raise ValueError('The list of targets is empty. Name at least one, such as "L21/F2122".')
    if len(set(map(str, found))) < len(found):
        raise ValueError("Two different targets have the same name. Give each direction its own name.")
    return found


def neurons_only(targets: Sequence[Target], refusal: str) -> list[Neuron]:
    """The targets, or the error `refusal` if a direction is among them."""
    neurons = [target for target in targets if isinstance(target, Neuron)]
    if len(neurons) < len(targets):
        raise ValueError(refusal)
    return neurons
