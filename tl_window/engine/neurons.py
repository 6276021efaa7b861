"""A block's neurons and their write vectors, or the reason why it has none that can be read."""

from contextlib import suppress
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from tl_window.core.wording import worded
from tl_window.engine.experts import is_expert_stack, matrices
from tl_window.engine.taps import NeuronModules

MERGE = "Merge it into the weights first, with PEFT's merge_and_unload()."
SHARED_EXPERT = ("shared_expert", "shared_experts", "shared_mlp")
DOWN_PROJECTION = ("down_proj", "output_linear", "c_proj", "dense_4h_to_h", "fc2", "fc_out")


class BlockNeurons:
    """The MLP of one TransformerLens block. `width` counts all its neurons, and is 0 if there are none.

    For a mixture, `expert_widths` counts each expert's. A shared expert comes after the routed ones.
    """

    def __init__(self, block: Any, layer: int, cfg: Any) -> None:
        self._mlp: Any = getattr(block, "mlp", None)
        self._layer = layer
        self._d_model: int = cfg.d_model
        self.expert_widths: tuple[int, ...] = ()
        self.modules = NeuronModules()
        self.width = 0
        if self._mlp is not None and not any("experts" in name for name, _ in self._mlp.named_modules()):
            down = getattr(self._mlp, "out", None) or getattr(self._mlp, "dense_out", None)
            self.modules = NeuronModules(down=down and unwrapped(down))
            weight = self._plain_weight(None)
            self.width = (cfg.d_mlp or 0) if weight is None else len(weight)
        elif self._mlp is not None and (mixture := _mixture_in(block, self._d_model)):
            self.modules, self.expert_widths = mixture
            self.width = sum(self.expert_widths)
        # Granite and MiniCPM scale the MLP's output in the block, and Falcon-H1 at the end of the MLP.
        in_block = getattr(block, "mlp_contribution_scale", getattr(block, "residual_contribution_scale", 1.0))
        self.gain = float(in_block * getattr(self._mlp, "down_multiplier", 1.0))

    @property
    def is_readable(self) -> bool:
        return self.width > 0 and self._plain_weight(0 if self.expert_widths else None) is not None

    def down_projection(self, expert: int | None = None) -> Float[Tensor, "neuron d_model"]:
        """The model's own tensor, of the dense MLP or of one expert."""
        if not self.width:
            raise ValueError(
                f"Layer {self._layer} has no MLP, or a mixture of experts whose weights cannot be read: one that is "
                "quantised, has an adapter, or is in a HookedTransformer. Use another layer, load the plain model"
                f"{worded(' with tw.load, or dose a tw.Direction', '')}."
            )
        if (weight := self._plain_weight(expert)) is not None:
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

    def writes(self, expert: int | None, which: int | slice) -> Float[Tensor, "*neuron d_model"]:
        """What a unit of each neuron's activation adds to the residual. It may share the model's storage."""
        weight = self.down_projection(expert)[which]
        return weight if self.gain == 1 else self.gain * weight.float()

    def _plain_weight(self, expert: int | None) -> Tensor | None:
        """The down-projection's matrix, if that and a bias are all there is to it."""
        experts, down, _ = self.modules
        if expert is not None:
            is_routed = expert < len(experts.down_proj)
            return matrices(experts, "down_proj")[expert].T if is_routed else down.weight.T
        with suppress(NotImplementedError, AttributeError):  # how a bridge says that it cannot read a weight
            if down is None or _computes_with_its_weight(down):
                weight = self._mlp.W_out
                if _holds_numbers(weight) and weight.shape[1:] == (self._d_model,):
                    return weight
        return None


def _mixture_in(block: nn.Module, d_model: int) -> tuple[NeuronModules, tuple[int, ...]] | None:
    """A mixture's modules and its experts' widths, if their weights are plain and write straight to the residual."""
    parts: dict[str, Any] = {name.rpartition(".")[2]: module for name, module in block.named_modules()}
    experts = unwrapped(parts.get("experts", block))
    if not (is_expert_stack(experts) and _holds_numbers(experts.down_proj)):
        return None
    n_experts, d_out, d_expert = matrices(experts, "down_proj").shape
    if d_out != d_model:
        return None
    shared = next((unwrapped(parts[name]) for name in SHARED_EXPERT if name in parts), None)
    down = next((unwrapped(getattr(shared, name)) for name in DOWN_PROJECTION if hasattr(shared, name)), None)
    if down is None or not is_plain_linear(down):
        return NeuronModules(experts), (d_expert,) * n_experts
    gate = parts.get("shared_expert_gate")
    return NeuronModules(experts, down, gate and unwrapped(gate)), (d_expert,) * n_experts + (down.weight.shape[1],)


def unwrapped(module: Any) -> Any:
    """The transformers module inside a bridge's component."""
    while "_original_component" in module._modules:
        module = module._modules["_original_component"]
    return module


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
