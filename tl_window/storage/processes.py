"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from tl_window.core.batching import even_slices

T = TypeVar("T")
R = TypeVar("R")


def launched() -> bool:
    """Whether this is one of several processes."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class Processes:
    """All processes run the same call. Each answer is worked out by one of them and told to the rest, so that
    they never choose different work. With `together` false, this process works alone."""

    def __init__(self, together: bool) -> None:
        self._rank = 0
        self.count = 1
        if together and launched():
            from accelerate import PartialState

            state = PartialState(cpu=not torch.cuda.is_available())
            self._rank = state.process_index
            self.count = state.num_processes

    @property
    def is_first(self) -> bool:
        return self._rank == 0

    def on_first(self, work: Callable[[], T]) -> T:
        """What `work` gives on the first process, which alone runs it."""
        (answer,) = self._gather([work()] if self.is_first else [])
        return answer

    def in_shares(
        self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T], to_send: Callable[[R], R] | None = None
    ) -> list[R]:
        """An answer for each item, where each process works on its share. The others get `to_send` of its answers."""
        if self.count == 1:
            return work(items)
        share = even_slices(len(items), self.count)[self._rank]
        mine = work(items[share]) if items[share] else []
        answers = self._gather(mine if to_send is None else list(map(to_send, mine)))
        answers[share] = mine
        return answers

    def _gather(self, mine: list[T]) -> list[T]:
        """Everyone's lists, joined in rank order."""
        if self.count == 1:
            return mine
        from accelerate.utils import gather_object

        return gather_object(mine)
