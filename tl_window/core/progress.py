"""One progress bar for long work, however deeply its parts are nested."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from tqdm.auto import tqdm

LAYOUT = "{l_bar}{bar}| {elapsed} so far, about {remaining} left"
_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


def report(share: float) -> None:
    """Say how much of the current part is done, from 0 to 1."""
    if listener := _listener.get():
        listener(share)


def announce(line: str) -> None:
    """Show a finding while the work goes on, above any bar. What turns the bar off silences this too."""
    if os.environ.get("RANK", "0") == "0" and not os.environ.get("TQDM_DISABLE"):
        tqdm.write(line, file=sys.stderr)


class Progress:
    """Work of size `total`. The outermost draws a bar after two seconds; one inside it moves that bar.

    `TQDM_DISABLE=1` turns the bar off.
    """

    def __init__(self, description: str, total: float) -> None:
        self._total = total
        self._finished = 0.0  # the parts that have ended
        self._reached = 0.0  # and the most that the present one has reported, on top of those
        self._outer = _listener.get()
        self._bar: tqdm | None = None
        if self._outer is None and os.environ.get("RANK", "0") == "0":
            self._bar = tqdm(
                desc=description, total=1, delay=2, leave=False, smoothing=0, miniters=0, bar_format=LAYOUT
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def expect(self, rest: float) -> None:
        """Revise how much work is left. Only this can set the bar back."""
        self._total = self._finished + rest

    @contextmanager
    def part(self, size: float, description: str | None = None) -> Iterator[None]:
        """Some of the work. If the bar is this one's own, it takes the `description`."""
        if description and self._bar is not None:
            self._bar.set_description_str(description, refresh=False)
        token = _listener.set(lambda share: self._reach(self._finished + share * size))
        try:
            yield
        finally:
            _listener.reset(token)
        self._finished += size
        self._reach(self._finished)

    def _reach(self, done: float) -> None:
        self._reached = max(self._reached, done)
        share = min(self._reached / self._total, 1 - 1e-9) if self._total else 0
        if self._bar is not None:
            self._bar.update(share - self._bar.n)
        elif self._outer:
            self._outer(share)
