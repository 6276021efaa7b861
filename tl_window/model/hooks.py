"""Doses as ordinary TransformerLens hooks, for the user's own calls."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.arguments import checked
from tl_window.core.doses import Dose, Pin
from tl_window.core.geometry import alignment
from tl_window.core.targets import TargetLike
from tl_window.engine import Site
from tl_window.model.subject import Subject

Hooks = list[tuple[str, Callable[..., Tensor]]]


@runtime_checkable
class ActivationCache(Protocol):
    """What `run_with_cache` gives: activations by hook name."""

    def __getitem__(self, name: str, /) -> Tensor: ...


@checked
def inject(subject: Subject, target: TargetLike, g: float) -> Hooks:
    """`fwd_hooks` that add g·B·v, for a dose `g` in budgets, to the residual leaving the target's layer.

    They keep no state and dose every position that they are shown, so they work with or without a cache.
    """
    edit = subject.edit(Dose(target, g))
    push = edit.amount * subject.vector(target)

    def add(resid: Float[Tensor, "*token d_model"], hook: object) -> Float[Tensor, "*token d_model"]:
        return resid + push.to(resid)

    return [(subject.engine.hook_name(edit.site), add)]


@checked
def pin(subject: Subject, neuron: TargetLike, value: float) -> Hooks:
    """`fwd_hooks` that hold a neuron's activation at the raw `value`, at every position that they are shown."""
    edit = subject.edit(Pin(neuron, value))

    def hold(activations: Float[Tensor, "*token d_mlp"], hook: object) -> Float[Tensor, "*token d_mlp"]:
        return activations.index_fill(-1, torch.tensor([edit.source], device=activations.device), edit.amount)

    return [(subject.engine.hook_name(edit.site), hold)]


@checked
def cosine(subject: Subject, target: TargetLike, cache: ActivationCache) -> Float[Tensor, "*token"]:
    """The measured cos θ between the residual and the target's write, at each token of a `run_with_cache` cache."""
    name = subject.engine.hook_name(Site("resid", subject.target(target).layer))
    if isinstance(cache, tuple):
        raise TypeError("run_with_cache gives (logits, cache). Pass the cache alone.")
    try:
        resid = cache[name]
    except KeyError:
        raise ValueError(f"The cache lacks {name}, where {target} is read. Add that to its names_filter.") from None
    return alignment(resid.detach(), subject.vector(target), subject.engine.sizes.centred)
