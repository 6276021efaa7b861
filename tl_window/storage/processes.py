"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import TypeVar

from torch import distributed

from tl_window.core.batching import even_slices

T = TypeVar("T")
R = TypeVar("R")
# One process may screen, or wait for a detector, for hours. If one dies, torchrun ends the others.
PATIENCE = timedelta(days=20)


def launched() -> bool:
    """Whether this is one of several processes."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


@cache
def _group() -> "distributed.ProcessGroup | None":
    """Our own group, whatever the script has set up. Only small objects travel, so it uses Gloo and no GPU."""
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=PATIENCE)
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


class Processes:
    """All processes run the same call. Each answer is worked out by one of them and told to the rest, so that
    they never choose different work. With `together` false, this process works alone."""

    def __init__(self, together: bool) -> None:
        self._rank = 0
        self.count = 1
        if together and launched():
            self._rank = distributed.get_rank(_group())
            self.count = distributed.get_world_size(_group())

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
        lists: list[list[T]] = [[] for _ in range(self.count)]
        distributed.all_gather_object(lists, mine, _group())
        return [item for own in lists for item in own]
