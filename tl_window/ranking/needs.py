"""What a ranker declares of itself, so that the race can serve any ranker alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Needs:
    """`margin` and `contrast` are the parts of the behaviour that the ranker cannot do without.

    With `pool`, it takes an argument `pool=` of neurons to rank. With `selection_prompts`, it doses its pool on the
    prompts that it gets as `prompts=`, and the race tests every ranker on other ones.
    """

    margin: bool = False
    contrast: bool = False
    pool: bool = False
    selection_prompts: bool = False

    @property
    def keywords(self) -> list[str]:
        """The arguments that the race passes by name."""
        return [name for name, needed in (("pool", self.pool), ("prompts", self.selection_prompts)) if needed]

    def __call__(self, ranker: F) -> F:
        """As a decorator, declare these as the ranker's needs."""
        vars(ranker)["needs"] = self
        return ranker


def needs_of(ranker: Callable[..., object]) -> Needs:
    """What a ranker has declared; nothing, for a plain function."""
    if isinstance(ranker, partial):
        return needs_of(ranker.func)
    return getattr(ranker, "needs", Needs())
