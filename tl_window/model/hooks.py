"""Doses as ordinary TransformerLens hooks, for the user's own calls."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.doses import Dose, Pin, as_target
from tl_window.core.geometry import alignment
from tl_window.engine.rows import Site
from tl_window.model.subject import Subject

Hooks = list[tuple[str, Callable[..., Tensor]]]


def inject(subject: Subject, target: object, g: float) -> Hooks:
    """`fwd_hooks` that add g·B·v, for a dose `g` in budgets, to the residual leaving the target's layer.

    They keep no state and dose every position that they are shown, so they work with or without a cache.
    """
    write = subject.write(Dose(as_target(target), g))
    push = write.amount * subject.vector(target)

    def add(resid: Float[Tensor, "*token d_model"], hook: Any) -> Float[Tensor, "*token d_model"]:
        return resid + push.to(resid)

    return [(subject.engine.lens.hook_name(write.site), add)]


def pin(subject: Subject, neuron: object, value: float) -> Hooks:
    """`fwd_hooks` that hold a neuron's activation at the raw `value`, at every position that they are shown."""
    write = subject.write(Pin(as_target(neuron), value))

    def hold(activations: Float[Tensor, "*token d_mlp"], hook: Any) -> Float[Tensor, "*token d_mlp"]:
        return activations.index_fill(-1, torch.tensor([write.source], device=activations.device), write.amount)

    return [(subject.engine.lens.hook_name(write.site), hold)]


def cosine(subject: Subject, target: object, cache: Any) -> Float[Tensor, "*token"]:
    """The measured cos θ between the residual and the target's write, at each token of a `run_with_cache` cache."""
    lens = subject.engine.lens
    resid = cache[lens.hook_name(Site("resid", subject.target(target).layer))]
    return alignment(resid.detach(), subject.vector(target), lens.centred)
