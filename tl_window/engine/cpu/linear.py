"""A bare model's linear layer."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.cpu.kernels import (
    FEW_TOKENS,
    KERNELS,
    MOST_TURNED,
    VECTOR,
    Kernel,
    count_tokens,
    is_plain_product,
)

NARROW = 1024  # up to this many features, any number of tokens is worth turning around


class SharedLinear(nn.Module):
    """A linear layer over someone else's weights, with the chosen kernel. A rollout may use a `compact` copy."""

    def __init__(
        self, weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None, kernel: Kernel
    ) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.compact: torch.ScriptObject | None = None
        self._kernel = kernel

    def forward(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        if not self._uses_compact(x):
            return KERNELS[self._kernel](x, self.weight, self.bias)
        y = torch.ops.quantized.linear_dynamic_fp16.default(x.float(), self.compact)
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)

    def _uses_compact(self, x: Float[Tensor, "*token d_in"]) -> bool:
        """A kernel that won its race at many tokens keeps those."""
        return self.compact is not None and (self._kernel != "onednn" or count_tokens(x) <= MOST_TURNED)

    def laid_out(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "padded d_in"]:
        """The tokens as a chain of products that starts here reads them fastest. Blank tokens may follow them."""
        if self._kernel != "onednn" or self._uses_compact(x):
            return x
        pays = len(x) <= FEW_TOKENS or x.shape[1] <= NARROW
        if not (pays and self.weight.is_contiguous() and is_plain_product(x, self.weight)):
            return x
        blanks = -len(x) % VECTOR if len(x) > VECTOR else 0
        laid = x.new_empty(x.shape[1], len(x) + blanks).T
        laid[: len(x)] = x
        laid[len(x) :] = 0
        return laid

    def columns(self, x: Float[Tensor, "token d_in"], part: slice | Int[Tensor, "n"]) -> Float[Tensor, "token n"]:
        """Some of the outputs."""
        return KERNELS[self._kernel](x, self.weight[part], None if self.bias is None else self.bias[part])
