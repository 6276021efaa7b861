"""Random targets that are like a given one, to serve as its controls."""

import random
from collections.abc import Iterable, Sequence

import torch

from tl_window.core.checks import check_count
from tl_window.core.directions import Direction
from tl_window.core.hook_names import hook_leaving
from tl_window.core.targets import Neuron, Target, TargetLike
from tl_window.model.subject import Subject


def peers_of(subject: Subject, target: Target) -> tuple[int, int | None] | None:
    """The layer and expert whose neurons a target is compared with; None if it has no such neighbours."""
    if isinstance(target, Neuron):
        return target.layer, target.expert
    if len(target.vectors) > 1 or target.layer not in subject.engine.readable_layers:
        return None
    return target.layer, subject.engine.sizes.experts(target.layer)[0]


def matched_controls(subject: Subject, target: Target, n: int, avoid: Iterable[Target] = ()) -> Sequence[Target]:
    """Matched neurons; for a target that has none, random directions."""
    check_count("n", n)
    return (
        matched_neurons(subject, target, n, avoid)
        if peers_of(subject, target)
        else random_directions(subject, target, n)
    )


def matched_neurons(subject: Subject, target: TargetLike, n: int, avoid: Iterable[Target] = ()) -> list[Neuron]:
    """`n` random neurons of the target's layer or expert, drawn from those whose budgets are nearest its own."""
    check_count("n", n)
    target = subject.target(target)
    if (peers := peers_of(subject, target)) is None:
        raise ValueError(f"No layer's neurons are like {target}. tw.find_windows gives it random directions.")
    layer, expert = peers
    budgets = subject.budgets(layer, subject.engine.writes(layer, expert))
    distance = (budgets / subject.budget(target)).log().abs()
    by_distance = distance.argsort().tolist()[: int(budgets.isfinite().sum())]
    taken = {target, *avoid}
    free = [neuron for index in by_distance if (neuron := Neuron(layer, index, expert)) not in taken]
    nearest = free[: max(n, int(len(budgets) * subject.criteria.matched_share))]
    return random.Random(f"{subject.criteria.seed} {target}").sample(nearest, min(n, len(nearest)))


def random_directions(subject: Subject, like: Target, n: int) -> list[Direction]:
    """`n` directions, drawn evenly from all that there are, with a target's layers and relative lengths."""
    generator = torch.Generator().manual_seed(subject.criteria.seed)
    writes = subject.writes(like)
    lengths = {hook_leaving(layer): own.norm() / writes[like.layer].norm() for layer, own in writes.items()}
    return [
        Direction({hook: length * vector for hook, length in lengths.items()}, name=f"random {number}")
        for number, vector in enumerate(torch.randn(n, subject.engine.sizes.d_model, generator=generator), 1)
    ]
