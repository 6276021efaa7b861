"""Which tokens of a batch need computing: rows share a state wherever it must be equal.

A token's state at a block depends on the tokens up to it, and on the edits below that block. So rows share
their common prefix under one dose, and under different doses they share every block below the dose for as
long as their text agrees. Each distinct state is a *node*. The blocks between two dosed sites are a *stage*.
A token whose state is already known at some block joins there, and that block starts a stage too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from tl_window.core.stats import Ints
from tl_window.engine.rows import FOREVER, Edit, Row


@dataclass
class Nodes:
    """The new nodes of one stage, each after those it attends to."""

    first: Ints  # for each node, the first new token that has it
    of_token: Ints  # for each new token, its node, or -1 if it joins at a later stage
    row: Ints
    position: Ints
    offset: int  # the cache slot of node 0
    slots: Ints  # [row position]: where each token's keys and values are cached


class Trie:
    """Names the states of a batch as its rows grow."""

    def __init__(self, rows: Sequence[Row], horizon: int) -> None:
        self._entries = np.array([(len(row.prompt), row.entry_block) for row in rows])
        self.starts = sorted(
            {0, *self._entries[:, 1].tolist()} | {edit.site.first_block for row in rows for edit in row.edits}
        )
        self.lengths = np.zeros(len(rows), np.int64)
        longest = max(len(row.tokens) for row in rows) + horizon
        self._slots = [np.zeros((len(rows), longest), np.int64) for _ in self.starts]
        self._used = [0] * len(self.starts)
        self._names = count(1)
        kinds: dict[tuple[Edit, ...], int] = {(): 0}
        self._phases = [list(_phases(row, kinds)) for row in rows]
        self._tips = [(0, 0, FOREVER)] * len(rows)

    def extend(self, live: Sequence[int], tokens: Sequence[Sequence[int]]) -> Iterator[Nodes]:
        """Add tokens to the rows numbered in `live`, and give each stage's new nodes."""
        names: dict[tuple[int, int, int], int] = {}

        def name(parent: int, token: int, edits: int) -> int:
            key = parent, token, edits
            if key not in names:
                names[key] = next(self._names)
            return names[key]

        table = []
        for i, new in zip(live, tokens, strict=True):
            clean, dosed, depth = self._tips[i]  # the state below the row's doses, above them, and the border
            phases = self._phases[i]
            for position, token in enumerate(new, int(self.lengths[i])):
                if position >= phases[0][0]:
                    phases.pop(0)
                _, edits, block = phases[0]
                clean = name(clean, token, 0)
                dosed = name(dosed, token, edits)
                depth = min(depth, block)
                table.append((i, position, clean, dosed, depth))
            self._tips[i] = clean, dosed, depth
            self.lengths[i] += len(new)
        return self._stages(*np.array(table, np.int64).T)

    def _stages(self, row: Ints, position: Ints, clean: Ints, dosed: Ints, depth: Ints) -> Iterator[Nodes]:
        opening, entry = self._entries[row].T
        for stage, start in enumerate(self.starts):
            due = np.flatnonzero((position < opening) | (entry <= start))
            states = np.where(depth <= start, dosed, clean)[due]
            _, first, inverse = np.unique(states, return_index=True, return_inverse=True)
            order = first.argsort()
            first = due[first[order]]
            of_token = np.full(len(row), -1)
            of_token[due] = order.argsort()[inverse]
            offset = self._used[stage]
            self._slots[stage][row, position] = offset + of_token
            self._used[stage] += len(first)
            yield Nodes(first, of_token, row[first], position[first], offset, self._slots[stage])


def _phases(row: Row, kinds: dict[tuple[Edit, ...], int]) -> Iterator[tuple[int, int, int]]:
    """A row's stretches of unchanging edits: where each ends, which edits act, and their lowest block."""
    spans = [row.span(edit) for edit in row.edits]
    for end in sorted({FOREVER, *(edge for span in spans for edge in span)} - {0}):
        acting = tuple(edit for edit, (start, stop) in zip(row.edits, spans, strict=True) if start < end <= stop)
        lowest = min((edit.site.first_block for edit in acting), default=FOREVER)
        yield end, kinds.setdefault(acting, len(kinds)), lowest
