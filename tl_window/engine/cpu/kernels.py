"""The fastest matrix product on this machine."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from timeit import timeit
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Kernel = Literal["torch", "onednn"]

FEW_TOKENS = 64
NARROW = 1024  # up to this many features, any number of tokens is worth turning around
VECTOR = 16  # fp32 numbers in the widest register


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    differentiated = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    dense = weight.is_contiguous() or weight.T.is_contiguous()  # a strided second operand is 1,000 times slower
    return dense and not differentiated and x.is_cpu and x.dtype == weight.dtype == torch.float32


def _onednn(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    """A matrix of tokens that is stored feature by feature gives its output in the same layout."""
    if not _suits_onednn(x, weight):
        return nn.functional.linear(x, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise.default
    by_feature = x.ndim == 2 and x.T.is_contiguous()
    if not (weight.is_contiguous() and (by_feature or x.numel() <= FEW_TOKENS * x.shape[-1])):
        return product(x, weight, bias, "none", [], "")
    # oneDNN repacks its second operand on every call. Passing the tokens there spares the weights, but gives
    # the output feature by feature, and turning that back only pays when the tokens are few.
    y = product(weight, x if by_feature else x.flatten(0, -2).contiguous(), None, "none", [], "").T
    y = y if by_feature else y.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


KERNELS: dict[Kernel, Callable[..., Tensor]] = {"torch": nn.functional.linear, "onednn": _onednn}


def _operands() -> list[Float[Tensor, "_ 768"]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, 768, generator=generator, device="cpu") for n in (128, 2048)]


def _time_ratio(one: Callable[[], Tensor], other: Callable[[], Tensor]) -> float:
    times = [[timeit(job, number=1) for job in (one, other)] for _ in range(8)]
    return min(first for first, _ in times) / min(second for _, second in times)


@cache
def fastest_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Race the kernels once. On some CPUs torch's fp32 default runs at half of oneDNN's rate."""
    if device.type != "cpu" or dtype != torch.float32:
        return "torch"
    x, weight = _operands()
    try:  # the oneDNN operator is not public API, and some builds lack it
        torch.testing.assert_close(_onednn(x, weight), x @ weight.T, atol=1e-3, rtol=1e-4)
    except (AssertionError, AttributeError, RuntimeError):
        return "torch"
    ratio = _time_ratio(partial(_onednn, x, weight), partial(nn.functional.linear, x, weight))
    return "onednn" if ratio < 0.85 else "torch"


@cache
def bfloat16_is_faster() -> bool:
    """Whether this CPU multiplies in bfloat16 fast enough to pay for converting the weights each time."""
    x, weight = _operands()
    exact = partial(KERNELS[fastest_kernel(x.device, x.dtype)], x, weight)
    return _time_ratio(lambda: nn.functional.linear(x.bfloat16(), weight.bfloat16()), exact) < 0.85


class SharedLinear(nn.Module):
    """A linear layer over someone else's weights, with the chosen kernel."""

    def __init__(
        self, weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None, kernel: Kernel
    ) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self._linear = KERNELS[kernel]

    def forward(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        return self._linear(x, self.weight, self.bias)

    def laid_out(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "padded d_in"]:
        """The tokens as a chain of products that starts here reads them fastest. Blank tokens may follow them."""
        pays = len(x) <= FEW_TOKENS or x.shape[1] <= NARROW
        if not (pays and self._linear is _onednn and self.weight.is_contiguous() and _suits_onednn(x, self.weight)):
            return x
        blanks = -len(x) % VECTOR if len(x) > VECTOR else 0
        laid = x.new_empty(x.shape[1], len(x) + blanks).T
        laid[: len(x)] = x
        laid[len(x) :] = 0
        return laid

    def columns(self, x: Float[Tensor, "token d_in"], part: slice | Int[Tensor, "n"]) -> Float[Tensor, "token n"]:
        """Some of the outputs."""
        return self._linear(x, self.weight[part], None if self.bias is None else self.bias[part])


class UseOneDNN(TorchFunctionMode):
    """Send the linear layers of a model that is not ours to change through oneDNN."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        plain = func is nn.functional.linear and not kwargs and args[1].ndim == 2
        return _onednn(*args) if plain else func(*args, **(kwargs or {}))
