"""A bare model's RMS norm: the model's own arithmetic, in two passes over the values in place of eight."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


class FusedNorm(nn.Module):
    """Stands for a norm that is written as Llama's, which rounds to the model's dtype before it scales."""

    def __init__(self, own: nn.Module, weight: Float[Tensor, "d"], epsilon: float) -> None:
        super().__init__()
        self.own = own
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Float[Tensor, "*node d"]) -> Float[Tensor, "*node d"]:
        if torch.is_grad_enabled():  # the rules of relevance know a norm by its separate steps
            return self.own(x)
        return self.weight * nn.functional.rms_norm(x, self.weight.shape, eps=self.epsilon)
