"""A bare model's MLP: the model's own arithmetic, with the fewest passes over its widest tensors."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor, nn

from tl_window.engine.cpu.linear import SharedLinear


class MLP(nn.Module):
    """`down(activation(first(x)) * up(x) + shift)`, where `up` and `shift` may be missing."""

    def __init__(
        self,
        activation: Callable[[Tensor], Tensor],
        first: SharedLinear,
        up: SharedLinear | None,
        down: SharedLinear,
        shift: Float[Tensor, "d_mlp"] | None = None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.first = first
        self.up = up
        self.down = down
        self.shift = shift
        self._is_silu = activation is nn.functional.silu or type(activation).__name__ in ("SiLU", "SiLUActivation")

    def forward(self, x: Float[Tensor, "*node d_model"]) -> Float[Tensor, "*node d_model"]:
        nodes = x.flatten(0, -2)
        laid = self.first.laid_out(nodes)
        in_place = not x.requires_grad  # autograd needs what in-place work destroys
        neurons = self.first(laid)
        neurons = nn.functional.silu(neurons, inplace=in_place) if self._is_silu else self.activation(neurons)
        if self.up is not None:
            neurons = neurons.mul_(self.up(laid)) if in_place else neurons * self.up(laid)
        return self.down(neurons if self.shift is None else neurons + self.shift)[: len(nodes)].view_as(x)
