"""Relevance propagation (RelP): the same forward pass, differentiated as if each block were linear."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

HELD = {"rsqrt", "sqrt", "softmax", "sigmoid"}  # a norm's scale, the attention pattern, and routing weights
ACTIVATIONS = {"silu", "gelu"}


class RelevanceRules(TorchFunctionMode):
    """Inside, norms' scales and attention patterns are constants, an activation is its input times a constant, and
    the two factors of a gated neuron share its relevance equally. `widths` are the numbers of neurons in an MLP."""

    def __init__(self, widths: Collection[int]) -> None:
        super().__init__()
        self._widths = widths

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention":
            query, key, *others = args
            return func(query.detach(), key.detach(), *others, **kwargs)
        output = func(*args, **kwargs)
        if not (isinstance(output, Tensor) and output.requires_grad):
            return output
        if name in HELD or (name == "tanh" and output.shape[-1] in self._widths):  # GPT-2 spells its GELU out
            return output.detach()
        if name in ACTIVATIONS:
            return _with_slope(output, args[0] * (output / args[0]).nan_to_num(0.5).detach())
        if name in ("mul", "__mul__") and self._are_a_neurons_factors(args):
            return _with_slope(output, output / 2)
        if name in ("layer_norm", "rms_norm"):
            return _with_slope(output, _at_fixed_scale(args[0], kwargs, centred=name == "layer_norm"))
        return output

    def _are_a_neurons_factors(self, factors: Sequence[object]) -> bool:
        """Weights may ask for gradients too, but they have no axis of tokens."""
        return all(
            isinstance(own, Tensor) and own.requires_grad and own.ndim > 1 and own.shape[-1] in self._widths
            for own in factors
        )


def _with_slope(value: Tensor, linear: Tensor) -> Tensor:
    """The `value`, with the gradient of `linear`."""
    return value.detach() + (linear - linear.detach())


def _at_fixed_scale(x: Tensor, options: dict[str, Any], centred: bool) -> Tensor:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    scale = (x.detach().square().mean(-1, keepdim=True) + (options.get("eps") or 0)).rsqrt()
    return x * scale * (1 if options.get("weight") is None else options["weight"])
