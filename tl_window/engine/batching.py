"""Run a call's rows in batches that fit in memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tl_window.core.batching import grouped
from tl_window.core.progress import Progress
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.apart import rotation_switch
from tl_window.engine.memory import Footprint, is_out_of_memory
from tl_window.engine.packed.hooks import StateWasSplit
from tl_window.engine.routes import Route
from tl_window.engine.routing import Router
from tl_window.engine.rows import Row

T = TypeVar("T")
Groups = Sequence[Sequence[Row]]

WORKSPACE = 2**25  # bytes that a pass takes however few its rows


@dataclass(frozen=True)
class Batcher:
    """Makes batches of at most `most_rows` rows, which take no more than `limit` bytes less those already `held`."""

    adapter: ModelAdapter
    router: Router
    most_rows: int
    limit: float
    held: int = 0

    def for_each_row(
        self,
        rows: Sequence[Row],
        work: Callable[[Route, Sequence[Row]], list[T]],
        route: Route,
        description: str,
        horizon: int,
    ) -> list[T]:
        """One answer for each row, from batches that will grow by `horizon` tokens."""
        switch = rotation_switch(self.adapter)

        def route_for(row: Row) -> Route:
            passes_switch = len(row.tokens) <= switch < len(row.prompt) + horizon - 1
            return self.router.uncached() if passes_switch else route

        def answers(numbers: list[int]) -> Iterator[T]:
            alike = [rows[i] for i in numbers]
            way, groups = route_for(alike[0]), [[row] for row in alike]
            for batch in self.in_batches(groups, lambda own, part: work(own, alike[part]), way, description, horizon):
                yield from batch

        def company(number: int) -> Hashable:
            way = route_for(rows[number])
            return way is route, way.company(rows[number], horizon)

        found: dict[int, T] = {}
        for numbers in grouped(range(len(rows)), company).values():
            found.update(zip(numbers, answers(numbers), strict=True))
        return [found[i] for i in range(len(rows))]

    def in_batches(
        self,
        groups: Groups,
        work: Callable[[Route, slice], T],
        route: Route,
        description: str,
        horizon: int = 0,
        graphs: int = 0,
        watched: int = 0,
    ) -> Iterator[T]:
        """Call `work` on slices of `groups`, sized by their `Footprint`. One that runs out of memory is halved."""
        footprint = Footprint(self.adapter, route, horizon, graphs, watched)
        limit = self.limit - self.held - min(WORKSPACE, self.limit / 4)
        start = 0
        with Progress(description, len(groups)) as progress:
            while start < len(groups):
                stop, cost = footprint.largest_batch(groups, start, limit, self.most_rows)
                with self.adapter.lock:
                    try:
                        with progress.part(stop - start):
                            result = self._run(work, route, slice(start, stop))
                    except (MemoryError, RuntimeError) as error:
                        if not is_out_of_memory(error):
                            raise
                        if stop - start == 1:
                            raise MemoryError(
                                "One row alone does not fit in memory. Shorten the prompts or the horizon, or load "
                                "the model in bfloat16."
                            ) from error
                        limit = cost / 2
                        continue
                start = stop
                yield result

    def _run(self, work: Callable[[Route, slice], T], route: Route, part: slice) -> T:
        try:
            return work(route, part)
        except StateWasSplit:
            return work(self.router.unshared(), part)
