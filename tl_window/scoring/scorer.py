"""The one interface of gates, detectors and judges."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from tl_window.behaviors.functions import Versioned
from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, StopReason

T = TypeVar("T")


class Scorer(ABC, Generic[T]):
    """Gives a score to each of a batch of replies."""

    name: str  # what results call it
    key: str | None = None  # names all that decides its scores, so that a folder may keep them; None if nothing does
    needs_model: bool = False  # then processes share the work; otherwise the first does it all
    needs_whole_dose: bool = False  # then a batch is all of one dose's replies

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[T | None]:
        """Each reply's score. A reply whose pass overflowed says nothing, and gets None."""
        finite = [i for i, reply in enumerate(replies) if reply.stop != StopReason.NON_FINITE]
        scores: dict[int, T] = {}
        if finite:
            found = self.score([prompts[i] for i in finite], [replies[i] for i in finite])
            scores.update(zip(finite, found, strict=True))
        return [scores.get(i) for i in range(len(replies))]

    @abstractmethod
    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[T]:
        """The scores of replies that are finite."""


def key_of(role: str, function: object) -> str | None:
    """The key for a user's function in some role. Only the user can say when one has changed."""
    return f"{role} {function.name!r} {function.version!r}" if isinstance(function, Versioned) else None
