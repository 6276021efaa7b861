"""The replies of a batch as they grow, and when each is over. A step takes no work per row."""

from collections.abc import Collection, Sequence

import numpy as np

from tl_window.core.replies import StopReason, Tokens
from tl_window.core.stats import Flags, Ints
from tl_window.engine.readout import NOT_FINITE

TURNS = 3  # that make a loop


class GrowingReplies:
    """Replies that begin with some `openings`. One is cut short once its last `loop_length` tokens or more are one
    loop, unless that is 0."""

    def __init__(self, openings: Sequence[Tokens], horizon: int, end_tokens: Collection[int], loop_length: int) -> None:
        self._horizon = horizon
        self._end_tokens = list(end_tokens)
        self._tokens = np.zeros((len(openings), horizon), np.int64)
        self._periods = np.arange(1, horizon // TURNS + 1 if loop_length else 1)
        self._repeats_in_loop = np.maximum(loop_length, TURNS * self._periods) - self._periods
        # [row period]: how many of the last tokens each equal the one a period before
        self._repeats = np.zeros((len(openings), len(self._periods)), np.int64)
        self.lengths = np.zeros(len(openings), np.int64)
        self.stops = np.full(len(openings), None)

        for step in range(max(map(len, openings))):
            forced = {row: opening[step] for row, opening in enumerate(openings) if step < len(opening)}
            self._append(np.array(list(forced)), np.array(list(forced.values())))

    def extend(self, live: Ints, tokens: Ints) -> Ints:
        """Give a token to each row numbered in `live`, and say which rows go on."""
        overflows, ends = tokens == NOT_FINITE, np.isin(tokens, self._end_tokens)
        self.stops[live[overflows]] = StopReason.NON_FINITE
        self.stops[live[ends]] = StopReason.END
        live, tokens = live[~(overflows | ends)], tokens[~(overflows | ends)]

        self._append(live, tokens)
        is_stuck, is_full = self._is_stuck(live), self.lengths[live] >= self._horizon
        self.stops[live[is_stuck]] = StopReason.COLLAPSE
        self.stops[live[is_full]] = StopReason.HORIZON
        return live[~(is_stuck | is_full)]

    def last_tokens(self, rows: Ints) -> Ints:
        return self._tokens[rows, self.lengths[rows] - 1]

    def tokens_of(self, row: int) -> Tokens:
        return tuple(self._tokens[row, : self.lengths[row]].tolist())

    def _append(self, rows: Ints, tokens: Ints) -> None:
        earlier = self.lengths[rows, None] - self._periods
        is_repeat = (earlier >= 0) & (self._tokens[rows[:, None], earlier] == tokens[:, None])
        self._repeats[rows] = np.where(is_repeat, self._repeats[rows] + 1, 0)
        self._tokens[rows, self.lengths[rows]] = tokens
        self.lengths[rows] += 1

    def _is_stuck(self, rows: Ints) -> Flags:
        return np.asarray((self._repeats[rows] >= self._repeats_in_loop).any(1))
