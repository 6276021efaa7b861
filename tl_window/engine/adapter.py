"""One view of both TransformerLens models, `HookedTransformer` and `TransformerBridge`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import getclosurevars
from pathlib import PurePath
from threading import RLock
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tl_window.core.targets import Neuron
from tl_window.engine.neurons import MERGE, BlockNeurons, is_adapter
from tl_window.engine.rows import Site

# By model and not by subject: the hooks that one subject attaches for a pass would act on another's rows too.
_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[object]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sizes:
    """`widths` has each layer's number of neurons, and `expert_widths` each of its experts', if it is a mixture.

    `context` is in tokens. `centred` says that the model uses LayerNorm, which hides a vector's mean from later layers.
    """

    n_layers: int
    d_model: int
    context: int
    widths: tuple[int, ...]
    expert_widths: tuple[tuple[int, ...], ...]
    centred: bool

    @property
    def dense_widths(self) -> list[int]:
        """Each layer's number of neurons; 0 for a mixture."""
        return [0 if experts else width for width, experts in zip(self.widths, self.expert_widths, strict=True)]

    def experts(self, layer: int) -> Sequence[int | None]:
        """The numbers of a layer's experts. A dense layer has the one expert None."""
        widths = self.expert_widths[layer]
        return range(len(widths)) if widths else [None]

    def column(self, neuron: Neuron) -> int:
        """A neuron's number among all of its layer's."""
        return sum(self.expert_widths[neuron.layer][: neuron.expert]) + neuron.index


class ModelAdapter:
    """A model's sizes, write vectors and hook points. It reads the model and never changes it."""

    def __init__(self, model: Any) -> None:
        _check_model(model)
        self.model = model
        self.wrapped = getattr(model, "original_model", None)  # a bridge's transformers model
        self.neurons = [BlockNeurons(block, layer, model.cfg) for layer, block in enumerate(model.blocks)]
        self.sizes = Sizes(
            n_layers=model.cfg.n_layers,
            d_model=model.cfg.d_model,
            context=model.cfg.n_ctx,
            widths=tuple(neurons.width for neurons in self.neurons),
            expert_widths=tuple(neurons.expert_widths for neurons in self.neurons),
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
        """The dtype in which the model computes. A bridge's blocks may hold only quantised weights."""
        if self.wrapped is not None:
            return self.wrapped.get_input_embeddings().weight.dtype
        return next(p.dtype for p in self.model.blocks.parameters() if p.is_floating_point() and p.ndim > 1)

    def hook_name(self, site: Site) -> str:
        """The hook point at which a site is dosed and read."""
        if site.kind == "hook":
            return site.name
        if site.kind == "mlp":
            return f"blocks.{site.layer}.mlp.hook_post"
        if site.layer == self.sizes.n_layers - 1:
            return f"blocks.{site.layer}.hook_resid_post"
        return f"blocks.{site.layer + 1}.hook_resid_pre"

    def is_in_mixture(self, site: Site) -> bool:
        """Whether a site is among the experts of a mixture, where no hook point is."""
        return site.kind in ("mlp", "routing") and bool(self.sizes.expert_widths[site.layer])

    def is_named(self, name: str) -> bool:
        """Whether a name is this model's, by any of TransformerLens's aliases and whoever its owner."""
        from transformer_lens.supported_models import MODEL_ALIASES

        def short(full: str) -> str:
            return PurePath(full).name.lower()

        both = {short(name), short(self.model.cfg.model_name)}
        synonyms = ({short(own) for own in (official, *aliases)} for official, aliases in MODEL_ALIASES.items())
        return len(both) == 1 or any(both <= names for names in synonyms)

    def modules(self) -> list[nn.Module]:
        seen: set[nn.Module] = set()  # a bridge and the model that it wraps share most of their modules
        roots = (root for root in (self.model, self.wrapped) if root is not None)
        return [module for root in roots for _, module in root.named_modules(seen)]

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter. A bridge's go by their names in transformers, which no TransformerLens release changes."""
        owner = self.model if self.wrapped is None else self.wrapped
        for name, weight in owner.named_parameters():
            yield name.replace("._original_component", ""), weight

    def user_hooks(self, within: nn.Module | None = None) -> list[int]:
        """The ids of the hooks that the user has attached, leaving out those that the libraries install themselves."""
        kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        modules = self.modules() if within is None else within.modules()
        hooks = (entry for module in modules for kind in kinds for entry in vars(module)[kind].items())
        return [number for number, hook in hooks if not _is_library_hook(hook)]

    @contextmanager
    def without_weight(self, layer: int, neuron: int, dimension: int) -> Iterator[None]:
        """Run as if one entry of a down-projection were zero. Hooks do it, so the weights are never touched."""
        weight = float(self.neurons[layer].down_projection()[neuron, dimension])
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


def _is_library_hook(hook: object) -> bool:
    if isinstance(hook, partial):
        return _is_library_hook(hook.func)
    if isinstance(hook, FunctionType) and hook.__module__ == "transformer_lens.hook_points":
        # A bridge joins the hook points of an MLP that is no module, as OPT's, by hooks that look like a user's.
        added = getclosurevars(hook).nonlocals.get("hook")
        return getattr(added, "__qualname__", "").startswith("_wire_symbolic_hooks.")
    return (getattr(hook, "__module__", None) or "").startswith(("transformers.", "transformer_lens.model_bridge"))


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
    adapted = (name for name, module in model.named_modules() if is_adapter(module))
    if any("qkv" in name or "gate_up" in name for name in adapted):
        raise ValueError(f"TransformerLens splits a fused projection, and so drops the adapter that is on it. {MERGE}")
    if hasattr(getattr(model, "original_model", None), "prompt_encoder"):
        raise ValueError(
            "The model has PEFT's prompt or prefix tuning, whose virtual tokens no rollout here would see. Use the "
            "base model, or a fine-tune whose change is in the weights."
        )
    if any(weight.is_floating_point() and weight.element_size() == 1 for weight in model.parameters()):
        raise ValueError(
            "The model is quantised to 8-bit floats, to which TransformerLens would round its activations too. "
            "Load an unquantised model, in bfloat16, float16 or float32."
        )
    if model.tokenizer is None:
        raise ValueError("The model has no tokenizer. Give it one, with model.set_tokenizer(tokenizer).")
