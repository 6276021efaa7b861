"""The fastest matrix product on this machine."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from timeit import timeit
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

Kernel = Literal["torch", "turned", "onednn", "upcast"]

CPU = torch.device("cpu")
VECTOR = 16  # fp32 numbers in the widest register
FEW_TOKENS = 64
MOST_TURNED = 128  # tokens
FEWEST_UPCAST = 4  # tokens
UPCAST_AT_ONCE = 2**20  # numbers that stay in the processor's cache
CLEAR_WIN = 0.85  # of another kernel's time


def is_plain_product(x: Tensor, weight: Tensor) -> bool:
    """Whether a product may leave torch's own kernel: it is on the CPU, in one dtype, and needs no derivative."""
    differentiated = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    dense = weight.is_contiguous() or weight.T.is_contiguous()  # a strided operand makes oneDNN 1,000 times slower
    return dense and not differentiated and x.is_cpu and x.dtype == weight.dtype


def count_tokens(x: Float[Tensor, "*token d_in"]) -> int:
    return x.numel() // x.shape[-1]


def _turned(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    """BLAS libraries repack their second operand on every call, so a few tokens go there in place of the weights."""
    if not (count_tokens(x) <= MOST_TURNED and weight.is_contiguous() and is_plain_product(x, weight)):
        return linear(x, weight, bias)
    tokens = x.flatten(0, -2).contiguous()
    blanks = -len(tokens) % VECTOR if len(tokens) > VECTOR // 2 else 0
    y = linear(weight, pad(tokens, (0, 0, 0, blanks)) if blanks else tokens)
    y = y.T[: len(tokens)].contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _onednn(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    """The same with oneDNN. A matrix of tokens that is stored feature by feature gives its output in that layout."""
    if not (is_plain_product(x, weight) and x.dtype == torch.float32):
        return linear(x, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise.default
    by_feature = x.ndim == 2 and x.T.is_contiguous()
    if not (weight.is_contiguous() and (by_feature or count_tokens(x) <= FEW_TOKENS)):
        return product(x, weight, bias, "none", [], "")
    y = product(weight, x if by_feature else x.flatten(0, -2).contiguous(), None, "none", [], "").T
    y = y if by_feature else y.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _upcast(
    x: Float[Tensor, "*token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*token d_out"]:
    """For a CPU with no half-precision arithmetic. Like torch's own product, it sums in fp32 and rounds once."""
    if not (count_tokens(x) >= FEWEST_UPCAST and is_plain_product(x, weight)):
        return linear(x, weight, bias)
    product, wide = KERNELS[fastest_kernel(CPU, torch.float32)], x.float()
    y = x.new_empty(*x.shape[:-1], len(weight))
    width = max(UPCAST_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        y[..., part] = product(wide, weight[part].float(), None if bias is None else bias[part].float())
    return y


KERNELS: dict[Kernel, Callable[..., Tensor]] = {
    "torch": linear,
    "turned": _turned,
    "onednn": _onednn,
    "upcast": _upcast,
}


def _operands(tokens: int, dtype: torch.dtype) -> list[Float[Tensor, "_ 768"]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, 768, generator=generator, device="cpu").to(dtype) for n in (tokens, 2048)]


def _clearly_beats(one: Callable[[], Tensor], other: Callable[[], Tensor]) -> bool:
    times = [[timeit(job, number=1) for job in (one, other)] for _ in range(8)]
    return min(first for first, _ in times) < CLEAR_WIN * min(second for _, second in times)


def _beats_torch(kernel: Kernel, tokens: int, dtype: torch.dtype) -> bool:
    operands = _operands(tokens, dtype)
    ours, torchs = partial(KERNELS[kernel], *operands), partial(linear, *operands)
    try:  # the oneDNN operator is not public API, and some builds lack it
        torch.testing.assert_close(ours(), torchs(), atol=1e-3, rtol=max(2 * torch.finfo(dtype).eps, 1e-4))
    except (AssertionError, AttributeError, RuntimeError):
        return False
    return _clearly_beats(ours, torchs)


@cache
def fastest_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Race the kernels once, each at a number of tokens that it is meant for."""
    entrants: dict[torch.dtype, dict[Kernel, int]] = {
        torch.float32: {"onednn": 256, "turned": 16},
        torch.bfloat16: {"upcast": 48},
        torch.float16: {"upcast": 48},
    }
    own = entrants.get(dtype, {}) if device.type == "cpu" else {}
    return next((kernel for kernel, tokens in own.items() if _beats_torch(kernel, tokens, dtype)), "torch")


@cache
def bfloat16_is_faster() -> bool:
    """Whether this CPU multiplies in bfloat16 fast enough to pay for converting the weights each time."""
    x, weight = _operands(128, torch.float32)
    exact = partial(KERNELS[fastest_kernel(CPU, torch.float32)], x, weight)
    return _clearly_beats(lambda: linear(x.bfloat16(), weight.bfloat16()), exact)


class UseProduct(TorchFunctionMode):
    """Send the linear layers of a model that is not ours to change through another `product`."""

    def __init__(self, product: Callable[..., Tensor]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        plain = func is linear and not kwargs and args[0].ndim > 1 and args[1].ndim == 2
        return self._product(*args) if plain else func(*args, **(kwargs or {}))
