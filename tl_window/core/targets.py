"""What can be dosed: a neuron, or any direction."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from torch import Tensor

from tl_window.core.directions import Direction
from tl_window.core.wording import worded


@dataclass(frozen=True, order=True)
class Neuron:
    """One MLP neuron, by zero-based layer and index. It prints as `L21/F2122`.

    In a mixture it is a neuron of one `expert`, and prints as `L12/E3/F40`. A shared expert follows the routed ones.
    """

    layer: int
    index: int
    expert: int | None = None

    def __post_init__(self) -> None:
        for name in ("layer", "index") if self.expert is None else ("layer", "index", "expert"):
            value = getattr(self, name)
            if not (isinstance(value, Integral | Tensor) and int(value) == value):
                raise ValueError(f"A neuron's {name} must be a whole number, not {value!r}.")
            object.__setattr__(self, name, int(value))

    @property
    def key(self) -> str:
        """What tells this target from every other of the same model."""
        return str(self)

    def __repr__(self) -> str:
        return f"{neuron_prefix(self.layer, self.expert)}{self.index}"


class DirectionName(str):
    """A direction's name that brings the direction along, so that it serves as a target just as a neuron's does."""

    direction: Direction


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


def name_of(target: Target) -> str:
    """A target's name, which `as_target` turns back into it."""
    if isinstance(target, Neuron):
        return str(target)
    name = DirectionName(target)
    name.direction = target
    return name


def neuron_prefix(layer: int, expert: int | None) -> str:
    """A neuron's name without its index."""
    return f"L{layer}/F" if expert is None else f"L{layer}/E{expert}/F"


def neuron_named(name: str) -> Neuron | None:
    """The neuron that a name such as `"L21/F2122"` or `"L12/E3/F40"` stands for, if it is such a name."""
    match = re.fullmatch(r"L(\d+)(?:/E(\d+))?/F(\d+)", name.strip(), re.IGNORECASE)
    return None if match is None else Neuron(int(match[1]), int(match[3]), int(match[2]) if match[2] else None)


def expert_of(target: TargetLike) -> int | None:
    """The expert that a neuron belongs to; None for any other target."""
    neuron = neuron_named(target) if isinstance(target, str) else target
    return neuron.expert if isinstance(neuron, Neuron) else None


def as_target(target: TargetLike) -> Target:
    """Read `"L21/F2122"` as a neuron; pass a neuron or direction through."""
    if isinstance(target, Neuron | Direction):
        return target
    if isinstance(target, DirectionName):
        return target.direction
    if isinstance(target, str) and (neuron := neuron_named(target)):
        return neuron
    examples = worded(
        '"L21/F2122", "L12/E3/F40" or tw.Direction(layer, vector); a result gives its own with .target(name)',
        "a neuron such as L21/F2122 or L12/E3/F40, or a vector's .gguf or .safetensors file",
    )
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
