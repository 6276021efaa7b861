"""One view of both TransformerLens models, `HookedTransformer` and `TransformerBridge`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tl_window.engine.rows import Site

# By model and not by subject: the hooks that one subject attaches for a pass would act on another's rows too.
_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[object]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sizes:
    """`widths` has each layer's number of neurons: 0 where it lacks one dense MLP. `context` is in tokens.

    `centred` says that the model uses LayerNorm, so that its later layers cannot see a vector's mean.
    """

    n_layers: int
    d_model: int
    context: int
    widths: tuple[int, ...]
    centred: bool


class ModelAdapter:
    """A model's sizes, write vectors and hook points. It reads the model and never changes it."""

    def __init__(self, model: Any) -> None:
        _check_model(model)
        self.model = model
        self.wrapped = getattr(model, "original_model", None)  # a bridge's transformers model
        self.sizes = Sizes(
            n_layers=model.cfg.n_layers,
            d_model=model.cfg.d_model,
            context=model.cfg.n_ctx,
            widths=tuple(self._width(layer) for layer in range(model.cfg.n_layers)),
            centred=model.cfg.normalization_type in ("LN", "LNPre"),
        )

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Held by the thread that is using the model."""
        return _LOCKS.setdefault(self.model, RLock())

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(p.dtype for p in self.model.blocks.parameters() if p.is_floating_point() and p.ndim > 1)

    def _width(self, layer: int) -> int:
        """How many neurons a layer has: none when it lacks one dense MLP."""
        mlp = getattr(self.model.blocks[layer], "mlp", None)
        if mlp is None or any("experts" in name for name, _ in mlp.named_modules()):
            return 0
        with suppress(NotImplementedError, AttributeError):
            if _is_plain(mlp.W_out, self.model.cfg.d_model):
                return len(mlp.W_out)
        return self.model.cfg.d_mlp or 0

    def writes(self, layer: int) -> Float[Tensor, "d_mlp d_model"]:
        """Every neuron's write vector v in a layer. It shares the model's storage."""
        if not self.sizes.widths[layer]:
            raise ValueError(
                f"Layer {layer} is a mixture of experts or has no MLP, so it has no single neurons. "
                "Use a dense layer or model, or dose a tw.Direction."
            )
        with suppress(NotImplementedError, AttributeError):  # how a bridge says that it cannot read a weight
            if _is_plain(weight := self.model.blocks[layer].mlp.W_out, self.sizes.d_model):
                return weight.detach()
        raise ValueError(
            f"The down-projection of layer {layer} is quantised or hidden, so its write vectors cannot be read. "
            "Load the model in bfloat16, float16 or float32."
        )

    def hook_name(self, site: Site) -> str:
        """The hook point at which a site is dosed and read."""
        if site.kind == "mlp":
            return f"blocks.{site.layer}.mlp.hook_post"
        if site.layer == self.sizes.n_layers - 1:
            return f"blocks.{site.layer}.hook_resid_post"
        return f"blocks.{site.layer + 1}.hook_resid_pre"

    def modules(self) -> list[nn.Module]:
        seen: set[nn.Module] = set()  # a bridge and the model that it wraps share most of their modules
        roots = (root for root in (self.model, self.wrapped) if root is not None)
        return [module for root in roots for _, module in root.named_modules(seen)]

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter. A bridge's go by their names in transformers, which no TransformerLens release changes."""
        owner = self.model if self.wrapped is None else self.wrapped
        for name, weight in owner.named_parameters():
            yield name.replace("._original_component", ""), weight

    def user_hooks(self, within: nn.Module | None = None) -> int:
        """How many hooks the user has attached, leaving out those that the libraries install themselves."""
        kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        modules = self.modules() if within is None else within.modules()
        hooks = (hook for module in modules for kind in kinds for hook in vars(module)[kind].values())
        libraries = ("transformers.", "transformer_lens.model_bridge")
        return sum(not (getattr(hook, "__module__", None) or "").startswith(libraries) for hook in hooks)

    @contextmanager
    def without_weight(self, layer: int, neuron: int, dimension: int) -> Iterator[None]:
        """Run as if one entry of a down-projection were zero. Hooks do it, so the weights are never touched."""
        weight = float(self.writes(layer)[neuron, dimension])
        lost: list[Tensor] = []
        point = self.model.hook_dict[self.hook_name(Site("mlp", layer))]
        mlp = self.model.blocks[layer].mlp

        def subtract(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            output = output.clone()
            output[..., dimension] -= lost.pop()
            return output

        with (
            self.lock,
            point.register_forward_hook(lambda _, __, neurons: lost.append(neurons[..., neuron] * weight)),
            getattr(mlp, "hook_out", mlp).register_forward_hook(subtract),
        ):
            yield


def _is_plain(weight: Tensor, d_model: int) -> bool:
    return weight.is_floating_point() and weight.element_size() > 1 and weight.shape[1:] == (d_model,)


def _check_model(model: Any) -> None:
    if not all(hasattr(model, name) for name in ("cfg", "hook_dict")):
        raise TypeError(
            f"Expected a TransformerLens model, not a {type(model).__name__}. Load one with tw.load(name), or wrap "
            "a transformers model: TransformerBridge.boot_transformers(name, hf_model=model, tokenizer=tokenizer)."
        )
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    config = getattr(getattr(model, "original_model", None), "config", None)
    encoder = config is not None and (config.is_encoder_decoder or type(config) in MODEL_FOR_MASKED_LM_MAPPING)
    if encoder or model.cfg.attention_dir != "causal" or not hasattr(model, "blocks"):
        raise ValueError(
            f"{model.cfg.model_name} has an encoder, so it cannot be rolled out. Use a decoder-only model."
        )
    if model.tokenizer is None:
        raise ValueError("The model has no tokenizer. Give it one, with model.set_tokenizer(tokenizer).")
