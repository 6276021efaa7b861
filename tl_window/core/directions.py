"""A target that is any vector, or one vector at each of several layers."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.hook_names import layer_label, written_layer

Place = int | str  # the layer whose outgoing residual a vector joins, or a TransformerLens hook name
Numbers: TypeAlias = Tensor | ArrayLike


class Direction:
    """Any vector that is added to the residual: a steering vector, or an SAE's decoder row.

    `layer` is the layer whose outgoing residual it joins, or a hook name such as `"blocks.5.hook_resid_pre"`. For a
    vector at each of several layers, give a dict of them, or several layers with a matrix or with one vector for all.
    They keep their relative lengths, and climb one ladder. The overall length does not matter to a dose in budgets.

    It prints as `L12/name`, or with a digest of its values. `vectors` holds them by layer, and `layer` is the last.
    """

    def __init__(
        self,
        layer: Place | Iterable[Place] | Mapping[int, Numbers] | Mapping[str, Numbers],
        vector: Numbers | None = None,
        name: str | None = None,
    ) -> None:
        self.vectors = _by_layer(_placed(layer, vector))
        self.layer = max(self.vectors)
        self.width = len(self.vectors[self.layer])
        values = b"".join(own.numpy().tobytes() for own in self.vectors.values())
        where = repr(list(self.vectors)).encode() if len(self.vectors) > 1 else b""
        self.digest = hashlib.sha256(values + where).hexdigest()[:16]
        self.name = name or f"D{self.digest}"

    @property
    def vector(self) -> Float[Tensor, "d_model"]:
        """The vector of a direction that has only one."""
        if len(self.vectors) > 1:
            raise ValueError(f"{self} has a vector at each of {len(self.vectors)} layers. They are in .vectors.")
        return self.vectors[self.layer]

    @property
    def key(self) -> str:
        """What tells this target from every other of the same model, which its name alone does not."""
        return f"{self}#{self.digest[:8]}"

    def __repr__(self) -> str:
        first = layer_label(min(self.vectors))
        return f"{first}-{self.layer}/{self.name}" if len(self.vectors) > 1 else f"{first}/{self.name}"

    def __hash__(self) -> int:
        return hash((self.layer, self.digest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and (str(self), self.digest) == (str(other), other.digest)


def as_float_tensor(numbers: Numbers) -> Tensor:
    """A copy in fp32 on the CPU."""
    if isinstance(numbers, list | tuple) and numbers and isinstance(numbers[0], Tensor):
        numbers = torch.stack(list(numbers))
    given = numbers.detach() if isinstance(numbers, Tensor) else torch.from_numpy(np.array(numbers, np.float32))
    return given.to("cpu", torch.float32, copy=True).contiguous()


def _placed(
    places: Place | Iterable[Place] | Mapping[int, Numbers] | Mapping[str, Numbers], numbers: Numbers | None
) -> list[tuple[Place, Tensor]]:
    if isinstance(places, Mapping) != (numbers is None):
        raise ValueError("Give a direction as tw.Direction(layer, vector), or as one dict of vectors by layer.")
    if isinstance(places, Mapping):
        return [(place, as_float_tensor(own)) for place, own in places.items()]
    assert numbers is not None
    given = as_float_tensor(numbers)
    if isinstance(places, str) or not isinstance(places, Iterable):
        return [(places, given)]
    several = list(places)
    if given.ndim != 2:
        return [(place, given) for place in several]
    if len(given) != len(several):
        raise ValueError(f"There are {len(several)} layers and {len(given)} vectors. Give one vector for each layer.")
    return list(zip(several, given, strict=True))


def _by_layer(placed: list[tuple[Place, Tensor]]) -> dict[int, Tensor]:
    """The vectors that are not zero, checked, in the order of their layers."""
    vectors = {}
    for place, vector in placed:
        if not isinstance(place, str):
            check_count("A direction's layer", place, least=0)
        layer = written_layer(place) if isinstance(place, str) else int(place)
        if vector.ndim != 1:
            raise ValueError(f"A direction is one vector [d_model] at a layer, not of shape {list(vector.shape)}.")
        if layer in vectors:
            raise ValueError(f"Two vectors join the residual at the same place, {place!r}. Add them up first.")
        vectors[layer] = vector
    if len(widths := {len(vector) for vector in vectors.values()}) > 1:
        raise ValueError(f"These vectors have the widths {sorted(widths)}. Give each the width d_model.")
    acting = {layer: vectors[layer] for layer in sorted(vectors) if vectors[layer].any()}
    if not acting or not all(vector.isfinite().all() for vector in acting.values()):
        raise ValueError("A direction that is zero or not finite has no budget. Pass a non-zero, finite vector.")
    return acting
