"""One progress bar for long work, however deeply its parts are nested."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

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

    def __init__(self, description: str, total: int) -> None:
        self._total = max(total, 1)
        self._done = 0
        self._outer = _listener.get()
        self._bar: tqdm | None = None
        if self._outer is None and os.environ.get("RANK", "0") == "0":
            layout = "{l_bar}{bar}| {elapsed} so far, {remaining} left"
            self._bar = tqdm(
                desc=description, total=1, delay=2, leave=False, smoothing=0, miniters=0, bar_format=layout
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, done: float) -> None:
        share = min(done / self._total, 1 - 1e-9)
        if self._bar is not None:
            self._bar.update(max(share - self._bar.n, 0))
        elif self._outer:
            self._outer(share)

    @contextmanager
    def part(self, size: int) -> Iterator[None]:
        token = _listener.set(lambda share: self._show(self._done + share * size))
        try:
            yield
        finally:
            _listener.reset(token)
        self._done += size
        self._show(self._done)
