"""Slopes and curvatures in the residual stream, from one graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.progress import report
from tl_window.engine.adapter import Sizes
from tl_window.engine.rows import Edit, Site

PRODUCTS_AT_ONCE = 4
Write = Mapping[int, Float[Tensor, "d_model"]]  # a vector at each of one or more layers


@dataclass(frozen=True)
class Derivatives:
    """An objective's value, its gradient in the residual leaving each layer, and vᵀHv for some writes v.

    The gradient's last row is the embedding's, so that its layer number, −1, indexes it.
    """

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

    def derivatives(self, objective: Float[Tensor, ""], curved: Sequence[Write]) -> Derivatives:
        """Each Hessian-vector product differentiates the same graph again, and only above its own layers."""
        found = torch.autograd.grad(objective, list(self._pushes.values()), create_graph=bool(curved))
        slopes = dict(zip(self._pushes, found, strict=True))
        gradient = torch.zeros(self._sizes.n_layers + 1, self._sizes.d_model)
        gradient[list(slopes)] = torch.stack([slope.detach().cpu() for slope in slopes.values()])

        curvature = torch.zeros(len(curved))
        done = 0
        for layers, numbers in grouped(range(len(curved)), lambda i: tuple(curved[i])).items():
            for first in range(0, len(numbers), PRODUCTS_AT_ONCE):
                chunk = numbers[first : first + PRODUCTS_AT_ONCE]
                vs = [torch.stack([curved[i][layer] for i in chunk]).to(self._device) for layer in layers]
                outputs, pushes = ([own[layer] for layer in layers] for own in (slopes, self._pushes))
                hvs = torch.autograd.grad(outputs, pushes, vs, retain_graph=True, is_grads_batched=True)
                curvature[chunk] = (torch.cat(vs, -1) * torch.cat(hvs, -1)).sum(-1).cpu()
                done += len(chunk)
                report(done / len(curved))
        return Derivatives(float(objective.detach()), gradient, curvature)
