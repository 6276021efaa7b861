"""Doses as ordinary TransformerLens hooks, for the user's own calls."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.arguments import checked
from tl_window.core.doses import Dose, Pin
from tl_window.core.geometry import alignment
from tl_window.core.targets import TargetLike, expert_of
from tl_window.engine import Site
from tl_window.model.subject import Subject

Hooks = list[tuple[str, Callable[..., Tensor]]]


@runtime_checkable
class ActivationCache(Protocol):
    """What `run_with_cache` gives: activations by hook name."""

    def __getitem__(self, name: str, /) -> Tensor: ...


@checked
def inject(subject: Subject, target: TargetLike, g: float) -> Hooks:
    """`fwd_hooks` that add g·B·v, for a dose `g` in budgets, to the residual leaving each of the target's layers.

    They keep no state and dose every position that they are shown, so they work with or without a cache.
    """
    dose = Dose(target, g)
    amount = subject.raw_amount(dose)

    def adding(push: Float[Tensor, "d_model"]) -> Callable[..., Tensor]:
        def add(resid: Float[Tensor, "*token d_model"], hook: object) -> Float[Tensor, "*token d_model"]:
            return resid + push.to(resid)

        return add

    writes = subject.writes(dose.target).items()
    return [(subject.engine.hook_name(Site("resid", layer)), adding(amount * write)) for layer, write in writes]


@checked
def pin(subject: Subject, neuron: TargetLike, value: float) -> Hooks:
    """`fwd_hooks` that hold a neuron's activation at the raw `value`, at every position that they are shown."""
    (edit,) = subject.edits([Pin(neuron, value)])
    if expert_of(neuron) is not None:
        raise ValueError(
            f"TransformerLens has no hook point inside an expert, so no hook can pin {neuron}. Give a tw.Pin to "
            "tw.generate, or use tw.inject."
        )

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
