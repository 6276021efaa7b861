"""A teacher-forced pass that goes token by token, as a rollout does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tl_window.core.stats import Ints
from tl_window.engine.apart import joined
from tl_window.engine.readout import Batch, Readout, Watch
from tl_window.engine.rows import Row


@dataclass(frozen=True)
class SteppedBatch:
    """Forces the `rows` on a batch from `open_batch(rows, horizon)`."""

    rows: Sequence[Row]
    open_batch: Callable[[Sequence[Row], int], Batch]

    def prefill(self, watch: Watch) -> Readout:
        steps = [[position - len(row.prompt) + 1 for position in row.positions] for row in self.rows]
        last_step = max(map(max, steps))
        if min(map(min, steps)) < 0 or last_step == 0:  # it reads the prompt, which a rollout takes whole
            return self.open_batch(self.rows, 0).prefill(watch)

        keep_all = dict.fromkeys(watch, Tensor.contiguous)
        batch = self.open_batch([Row(row.prompt, row.edits) for row in self.rows], last_step)
        readouts = [batch.prefill(keep_all)]
        reads = [(i, 0) for i in range(len(self.rows))]
        for step in range(1, last_step + 1):
            live = [i for i, own in enumerate(steps) if max(own) >= step]
            tokens = [self.rows[i].opening[step - 1] for i in live]
            readouts.append(batch.step(np.array(live), np.array(tokens), keep_all))
            reads += [(i, step) for i in live]
        place = {read: number for number, read in enumerate(reads)}
        return joined(readouts, torch.tensor([place[i, step] for i, own in enumerate(steps) for step in own]), watch)

    def step(self, live: Ints, tokens: Ints, watch: Watch) -> Readout:
        raise TypeError("A forced pass takes no more tokens.")
