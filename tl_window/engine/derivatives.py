"""Slopes and curvatures in the residual stream, from one graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.progress import report
from tl_window.engine.adapter import Sizes
from tl_window.engine.rows import Edit, Site

PRODUCTS_AT_ONCE = 4


@dataclass(frozen=True)
class Derivatives:
    """An objective's value, its gradient in the residual leaving each layer, and vᵀHv for some vectors v."""

    value: float
    gradient: Float[Tensor, "layer d_model"]
    curvature: Float[Tensor, "vector"]

    def __add__(self, other: "Derivatives") -> "Derivatives":
        return Derivatives(self.value + other.value, self.gradient + other.gradient, self.curvature + other.curvature)


class Pushes:
    """A zero push δ on the residual at each of some layers, so that one backward pass gives every ∂M/∂δ."""

    def __init__(self, sizes: Sizes, device: torch.device, layers: Sequence[int], start: int | None) -> None:
        self._sizes = sizes
        self._device = device
        self._pushes = {layer: torch.zeros(sizes.d_model, device=device, requires_grad=True) for layer in layers}
        self.edits = tuple(
            Edit(Site("resid", layer), "push", 1.0, push, start=start) for layer, push in self._pushes.items()
        )

    def derivatives(
        self, objective: Float[Tensor, ""], curved: Sequence[tuple[int, Float[Tensor, "d_model"]]]
    ) -> Derivatives:
        """Each Hessian-vector product differentiates the same graph again, and only above its own layer."""
        found = torch.autograd.grad(objective, list(self._pushes.values()), create_graph=bool(curved))
        slopes = dict(zip(self._pushes, found, strict=True))
        gradient = torch.zeros(self._sizes.n_layers, self._sizes.d_model)
        gradient[list(slopes)] = torch.stack([slope.detach().cpu() for slope in slopes.values()])

        curvature = torch.zeros(len(curved))
        done = 0
        for layer, numbers in grouped(range(len(curved)), lambda i: curved[i][0]).items():
            for first in range(0, len(numbers), PRODUCTS_AT_ONCE):
                chunk = numbers[first : first + PRODUCTS_AT_ONCE]
                v = torch.stack([curved[i][1] for i in chunk]).to(self._device)
                push = self._pushes[layer]
                (hv,) = torch.autograd.grad(slopes[layer], push, v, retain_graph=True, is_grads_batched=True)
                curvature[chunk] = (v * hv).sum(-1).cpu()
                done += len(chunk)
                report(done / len(curved))
        return Derivatives(float(objective.detach()), gradient, curvature)
