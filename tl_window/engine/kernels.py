"""The fastest matrix product on this machine."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FEW_TOKENS = 64


def _onednn(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    differentiated = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if differentiated or not (x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return nn.functional.linear(x, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise.default
    if x.numel() > FEW_TOKENS * x.shape[-1] or not weight.is_contiguous():
        return product(x, weight, bias, "none", [], "")
    # oneDNN repacks its second operand on every call, so with few tokens that should be the tokens.
    y = product(weight, x.flatten(0, -2), None, "none", [], "").T.contiguous().view(*x.shape[:-1], -1)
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
        self.kernel = kernel

    def forward(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        return (_onednn if self.kernel == "onednn" else nn.functional.linear)(x, self.weight, self.bias)


class UseOneDNN(TorchFunctionMode):
    """Send the linear layers of a model that is not ours to change through oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        plain = func is nn.functional.linear and not kwargs and args[1].ndim == 2
        return _onednn(*args) if plain else func(*args, **(kwargs or {}))
