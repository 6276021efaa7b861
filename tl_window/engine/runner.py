"""The engine's two operations, in batches sized to the memory at hand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, TypeVar

import torch

from tl_window.core.progress import Progress
from tl_window.engine.adapter import Lens
from tl_window.engine.decoding import GiveUp, Rollout, decode
from tl_window.engine.memory import Footprint, available, is_out_of_memory
from tl_window.engine.precision import widened
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.routing import Router
from tl_window.engine.rows import Row
from tl_window.engine.text import Codec

T = TypeVar("T")
KEPT_SHARE = 1 / 8  # of the memory budget, for residuals that outlive their batch
SCRATCH_SHARE = {"cpu": 1 / 4}  # and for memory that is reused; a GPU's allocator does that itself
WORKSPACE = 2**25  # bytes that a pass takes however few its rows


class Engine:
    """Rolls rows out greedily, or runs them teacher-forced.

    `passes` counts the rows run `forward`, `backward` and as a `rollout`.
    """

    def __init__(self, model: Any, *, chat: bool | None, memory: float | None, fast: bool, cache: bool) -> None:
        self.lens = Lens(model)
        self.codec = Codec(self.lens, chat)
        self.router = Router(
            self.lens, self.codec.encode("A dose of one neuron turns it, as 1 + 2 = 3.")[:10], fast, cache
        )
        self.memory = memory
        self.passes: dict[str, int] = dict.fromkeys(("forward", "backward", "rollout"), 0)
        self.batch_rows = 640 if self.lens.device.type == "cpu" else 4096

    def batches(
        self,
        groups: Sequence[Sequence[Row]],
        work: Callable[[slice], T],
        description: str,
        *,
        steps: int = 0,
        graphs: int = 0,
        held: int = 0,
    ) -> Iterator[T]:
        """Call `work` on slices of `groups` that fit in memory. A group's rows always stay together.

        Rows will grow by `steps` tokens, autograd will keep `graphs` passes' worth of activations, and `held`
        bytes of the budget are spoken for.

        When memory runs out all the same, the slice is halved and run again, so `work` must return its
        results and leave no trace of a failed try.
        """
        footprint = Footprint(self.lens, self.router.why_padded() is not None, graphs)
        budget, start = self._budget(), 0
        scratch = self.router.scratch.allow(SCRATCH_SHARE.get(self.lens.device.type, 0) * budget)
        budget -= held + scratch + min(WORKSPACE, budget / 4)
        with Progress(description, len(groups)) as progress:
            while start < len(groups):
                stop, cost = self._fit(groups, start, footprint, steps, budget)
                try:
                    with progress.part(stop - start):
                        result = work(slice(start, stop))
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if stop - start == 1:
                        raise MemoryError(
                            "One row alone does not fit in memory. Shorten the prompts or the horizon, or load the "
                            "model in bfloat16."
                        ) from error
                    self.memory = budget = cost / 2
                    self.router.scratch.allow(0)
                    continue
                start = stop
                yield result

    def _budget(self) -> float:
        return self.memory or available(self.lens.device)

    def _fit(
        self, groups: Sequence[Sequence[Row]], start: int, footprint: Footprint, steps: int, budget: float
    ) -> tuple[int, int]:
        """Where the batch that begins at `start` ends, and its bytes. Every row counts as the longest."""
        rows = longest = reads = cost = 0
        for stop in range(start, len(groups)):
            rows += len(groups[stop])
            longest = max(longest, *(len(row.prompt) + len(row.opening) for row in groups[stop]))
            reads = max(reads, *(len(row.reads) for row in groups[stop]))
            wanted = rows * footprint(longest, steps, reads)
            if stop > start and (wanted > budget or rows > self.batch_rows):
                return stop, cost
            cost = wanted
        return len(groups), cost

    def forward(self, rows: Sequence[Row], watch: Watch | None = None) -> Readout:
        """One teacher-forced pass over rows that fit in one batch."""
        self.passes["forward"] += len(rows)
        return self.router.open(rows, 0).prefill(watch or {})

    def forced(self, rows: Sequence[Row], work: Callable[[Sequence[Row]], T], description: str) -> Iterator[T]:
        """Call `work`, with no gradients, on batches of rows."""
        return self.batches([[row] for row in rows], torch.no_grad()(lambda part: work(rows[part])), description)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Passes inside record gradients and run in fp32 or wider, whatever the caller has switched off."""
        self.router.why_padded()  # any twin is built from the weights as they are stored
        self.router.frozen = True
        try:
            with torch.inference_mode(False), torch.enable_grad(), widened(self.lens.dtype):
                yield
        finally:
            self.router.frozen = False

    def rollout(
        self, rows: Sequence[Row], horizon: int, give_up: GiveUp | None = None, *, keep: bool = False
    ) -> list[Rollout]:
        """Each row's greedy reply of up to `horizon` tokens, its forced opening included.

        `keep` asks for what an undosed pass over the replies could use again, if that takes little memory.
        """
        kept = len(rows) * horizon * self.lens.d_model * self.lens.dtype.itemsize
        if not (keep and kept <= KEPT_SHARE * self._budget() and self.router.why_padded() is None):
            kept = 0

        # Without a cache, a user's hook may index positions, so only rows of one length go together.
        def length(i: int) -> int:
            return 0 if self.router.cache else len(rows[i].tokens)

        done: dict[int, Rollout] = {}
        for _, group in groupby(sorted(range(len(rows)), key=length), length):
            numbers = list(group)
            done.update(zip(numbers, self._rollout([rows[i] for i in numbers], horizon, give_up, kept), strict=True))
        self.passes["rollout"] += len(rows)
        return [done[i] for i in range(len(rows))]

    def _rollout(self, rows: Sequence[Row], horizon: int, give_up: GiveUp | None, kept: int) -> list[Rollout]:
        @torch.no_grad()
        def work(part: slice) -> list[Rollout]:
            batch = self.router.open(rows[part], horizon)
            return decode(batch, self.lens, rows[part], horizon, self.codec.ends, give_up, kept > 0)

        batches = self.batches([[row] for row in rows], work, "generating", steps=horizon, held=kept)
        rollouts = [rollout for batch in batches for rollout in batch]
        # An overflow can reach other rows through a state they share, so only a row's own run convicts it.
        suspects = [i for i, rollout in enumerate(rollouts) if rollout.stop == "non-finite" and len(rows) > 1]
        for i in suspects:
            rollouts[i] = work(slice(i, i + 1))[0]
        return rollouts
