"""A block's neurons and their write vectors, or the reason why it has none that can be read."""

from contextlib import suppress
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from tl_window.core.wording import worded

MERGE = "Merge it into the weights first, with PEFT's merge_and_unload()."


class BlockNeurons:
    """The dense MLP of one TransformerLens block. `width` is 0 if there is none."""

    def __init__(self, block: Any, layer: int, cfg: Any) -> None:
        self._mlp: Any = getattr(block, "mlp", None)
        self._layer = layer
        self._d_model: int = cfg.d_model
        is_dense = self._mlp is not None and not any("experts" in name for name, _ in self._mlp.named_modules())
        weight = self._plain_weight() if is_dense else None
        self.width: int = len(weight) if weight is not None else (cfg.d_mlp or 0) if is_dense else 0
        # Granite and MiniCPM scale the MLP's output in the block, and Falcon-H1 at the end of the MLP.
        in_block = getattr(block, "mlp_contribution_scale", getattr(block, "residual_contribution_scale", 1.0))
        self._gain = float(in_block * getattr(self._mlp, "down_multiplier", 1.0))

    @property
    def is_readable(self) -> bool:
        return self.width > 0 and self._plain_weight() is not None

    def down_projection(self) -> Float[Tensor, "d_mlp d_model"]:
        """The model's own tensor."""
        if not self.width:
            raise ValueError(
                f"Layer {self._layer} is a mixture of experts or has no MLP that TransformerLens can read, so it has "
                f"no single neurons. Use a dense layer or model{worded(', or dose a tw.Direction', '')}."
            )
        if (weight := self._plain_weight()) is not None:
            return weight.detach()
        if any(map(is_adapter, self._mlp.modules())):
            raise ValueError(
                f"The down-projection of layer {self._layer} has an adapter, such as a LoRA, so its weights are not "
                f"what its neurons write. {MERGE}"
            )
        raise ValueError(
            f"The down-projection of layer {self._layer} is quantised or hidden, so its write vectors cannot be read. "
            "Load an unquantised model, in bfloat16, float16 or float32."
        )

    def writes(self, which: int | slice) -> Float[Tensor, "*neuron d_model"]:
        """What a unit of each neuron's activation adds to the residual. It may share the model's storage."""
        weight = self.down_projection()[which]
        return weight if self._gain == 1 else self._gain * weight.float()

    def _plain_weight(self) -> Tensor | None:
        """The down-projection's matrix, if that and a bias are all there is to it."""
        with suppress(NotImplementedError, AttributeError):  # how a bridge says that it cannot read a weight
            bridged = getattr(self._mlp, "out", None)
            if bridged is None or _computes_with_its_weight(bridged.original_component):
                weight = self._mlp.W_out
                if _holds_numbers(weight) and weight.shape[1:] == (self._d_model,):
                    return weight
        return None


def is_adapter(module: nn.Module) -> bool:
    """Whether PEFT has wrapped a layer in this one."""
    return "base_layer" in module._modules


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a layer is its weight and bias alone, with no adapter, packed weights or scales."""
    tensors = dict(module.named_parameters())
    return "weight" in tensors and set(tensors) <= {"weight", "bias"} and _holds_numbers(tensors["weight"])


def _computes_with_its_weight(module: nn.Module) -> bool:
    """Whether `module.weight` is all that multiplies the input, as it still is after pruning or a merge in place."""
    if is_adapter(module):
        return set(module.active_adapters) <= set(module.merged_adapters)  # type: ignore[arg-type]
    return not any("scale" in name for name in module.state_dict())


def _holds_numbers(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and weight.element_size() > 1
