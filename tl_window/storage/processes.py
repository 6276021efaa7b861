"""The processes that torchrun started, or this one alone."""

import os
from typing import Any

import torch


def launched() -> bool:
    """Whether this is one of several processes."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class Team:
    """Every process runs the same search, does its share of each batch, and hears the others' results."""

    def __init__(self, together: bool) -> None:
        self._state: Any = None
        if together and launched():
            from accelerate import PartialState

            self._state = PartialState(cpu=not torch.cuda.is_available())
        self.rank: int = self._state.process_index if self._state else 0
        self.size: int = self._state.num_processes if self._state else 1

    def pool(self, mine: list[Any]) -> list[Any]:
        """Everyone's lists, joined in rank order."""
        if self._state is None:
            return mine
        from accelerate.utils import gather_object

        return gather_object(mine)
