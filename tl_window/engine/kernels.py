"""The fastest matrix product on this machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FEW_TOKENS = 64
NARROW = 1024  # up to this many features, any number of tokens is worth turning around
VECTOR = 16  # fp32 numbers in the widest register
SLAB = 2**20  # outputs that stay in the processor's cache


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    differentiated = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    dense = weight.is_contiguous() or weight.T.is_contiguous()  # on a strided weight it is 1,000 times slower
    return dense and not differentiated and x.is_cpu and x.dtype == weight.dtype == torch.float32


def _onednn(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    """A matrix of tokens that is stored feature by feature gives its output in the same layout."""
    if not _suits_onednn(x, weight):
        return nn.functional.linear(x, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise.default
    by_feature = x.ndim == 2 and x.stride(0) == 1
    if not (weight.is_contiguous() and (by_feature or x.numel() <= FEW_TOKENS * x.shape[-1])):
        return product(x, weight, bias, "none", [], "")
    # oneDNN repacks its second operand on every call. Passing the tokens there spares the weights, but gives
    # the output feature by feature, and turning that back only pays when the tokens are few.
    y = product(weight, x.flatten(0, -2), None, "none", [], "").T
    y = y if by_feature else y.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


KERNELS: dict[str, Callable[..., Tensor]] = {"torch": nn.functional.linear, "onednn": _onednn}


@cache
def fastest_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """Race the kernels once. On some CPUs torch's fp32 default runs at half of oneDNN's rate."""
    if device.type != "cpu" or dtype != torch.float32:
        return "torch"
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 768, generator=generator) for n in (128, 2048))

    def seconds(kernel: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        kernel(x, weight)
        return time.perf_counter() - start

    try:  # the oneDNN operator is not public API, and some builds lack it
        torch.testing.assert_close(_onednn(x, weight), x @ weight.T, atol=1e-3, rtol=1e-4)
    except (AssertionError, AttributeError, RuntimeError):
        return "torch"
    default, onednn = map(min, zip(*([seconds(k) for k in KERNELS.values()] for _ in range(8)), strict=True))
    return "onednn" if onednn < 0.85 * default else "torch"


class Product(nn.Module):
    """A linear layer over someone else's weights, with the chosen kernel."""

    def __init__(self, weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None, kernel: str) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._linear = KERNELS[kernel]

    def forward(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        return self._linear(x, self.weight, self.bias)

    def laid_out(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "padded d_in"]:
        """The tokens as a chain of products that starts here reads them fastest. Blank tokens may follow them."""
        pays = len(x) <= FEW_TOKENS or x.shape[1] <= NARROW
        if not (pays and self._linear is _onednn and self.weight.is_contiguous() and _suits_onednn(x, self.weight)):
            return x
        blanks = -len(x) % VECTOR if len(x) > VECTOR else 0
        return (nn.functional.pad(x, (0, 0, 0, blanks)) if blanks else x).T.contiguous().T

    def slabs(self, x: Float[Tensor, "token d_in"]) -> Iterator[Float[Tensor, "token slab"]]:
        """The outputs, a few columns at a time."""
        width = len(self.weight) if x.requires_grad else 256 * -(-SLAB // (256 * len(x)))
        for start in range(0, len(self.weight), width):
            part = slice(start, start + width)
            yield self._linear(x, self.weight[part], None if self.bias is None else self.bias[part])


class UseOneDNN(TorchFunctionMode):
    """Send the linear layers of a model that is not ours to change through oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        plain = func is nn.functional.linear and not kwargs and args[1].ndim == 2
        return _onednn(*args) if plain else func(*args, **(kwargs or {}))
