"""Which tokens of a batch need computing: rows share a state wherever it must be equal.

A token's state at a block depends on the tokens up to it, and on the edits below that block. So rows share
their common prefix under one dose, and under different doses they share every block below the dose for as
long as their text agrees. Each distinct state is a *node*. The blocks between two dosed sites are a *stage*.
A token whose state is already known at some block joins there, and that block starts a stage too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tl_window.core.stats import Ints
from tl_window.engine.rows import FOREVER, Edit, Row

BLANK = -1  # fills a short row of tokens


@dataclass
class Nodes:
    """The new nodes of one stage, each after those it attends to. The new tokens are numbered row after row."""

    first: Ints  # for each node, the first new token that has it
    of_token: Ints  # for each new token, its node, or -1 if it joins at a later stage
    token_row: Ints
    token_position: Ints
    offset: int  # the cache slot of node 0

    @cached_property
    def row(self) -> Ints:
        return self.token_row[self.first]

    @cached_property
    def position(self) -> Ints:
        return self.token_position[self.first]


class Trie:
    """Names the states of a batch as its rows grow, to at most `length` tokens."""

    def __init__(self, rows: Sequence[Row], length: int) -> None:
        self._entries = np.array([(len(row.prompt), row.entry_block) for row in rows])
        self.starts = sorted(
            {0, *self._entries[:, 1].tolist()} | {edit.site.first_block for row in rows for edit in row.edits}
        )
        self._lengths = np.zeros(len(rows), np.int64)
        self._used = [0] * len(self.starts)  # each stage's nodes so far
        self._kind, self._depth = _edits_by_position(rows, length)
        self._clean_tips = np.zeros(len(rows), np.int64)  # each row's last state below its doses
        self._dosed_tips = np.zeros(len(rows), np.int64)  # and above them

    def extend(self, live: Ints, tokens: Ints) -> Iterator[Nodes]:
        """Add `tokens` `[live new]` to the rows numbered in `live`, and give each stage's new nodes."""
        is_token = tokens != BLANK
        counts = is_token.sum(1)
        row = np.broadcast_to(live[:, None], tokens.shape)
        position = np.where(is_token, self._lengths[row] + np.arange(tokens.shape[1]), 0)
        clean = _name_prefixes(self._clean_tips[live], tokens)
        edits = np.where(is_token, self._kind[row, position], 0)
        tokens_with_edits = tokens + (tokens.max() + 1) * edits  # one number for each pair
        dosed = _name_prefixes(self._dosed_tips[live], tokens_with_edits)

        last = np.arange(len(live)), counts - 1
        self._clean_tips[live], self._dosed_tips[live] = clean[last], dosed[last]
        self._lengths[live] += counts
        return self._stages(row[is_token], position[is_token], clean[is_token], dosed[is_token] + tokens.size)

    def _stages(self, row: Ints, position: Ints, clean: Ints, dosed: Ints) -> Iterator[Nodes]:
        opening, entry = self._entries[row].T
        depth = self._depth[row, position]
        for stage, start in enumerate(self.starts):
            due = np.flatnonzero((position < opening) | (entry <= start))
            states = np.where(depth <= start, dosed, clean)[due]
            _, first, inverse = np.unique(states, return_index=True, return_inverse=True)
            order = first.argsort()
            of_token = np.full(len(row), -1)
            of_token[due] = order.argsort()[inverse]
            offset = self._used[stage]
            self._used[stage] += len(first)
            yield Nodes(due[first[order]], of_token, row, position, offset)


def _name_prefixes(parents: Ints, keys: Ints) -> Ints:
    """`[row new]`: numbers below `keys.size`, equal only where two rows have one parent and the same keys so far."""
    table = np.column_stack([parents, keys])
    order = np.lexsort(table.T[::-1])
    has_parted = np.logical_or.accumulate(np.diff(table[order], axis=0) != 0, axis=1)[:, 1:]
    names = np.zeros_like(keys)
    names[order[1:]] = has_parted.cumsum(0)
    return names * keys.shape[1] + np.arange(keys.shape[1])


def _edits_by_position(rows: Sequence[Row], length: int) -> tuple[Ints, Ints]:
    """`[row position]`: a number for the set of edits that act there, and the lowest block that any has changed yet."""
    kinds: dict[tuple[Edit, ...], int] = {(): 0}
    kind, lowest = np.zeros((len(rows), length), np.int64), np.full((len(rows), length), FOREVER)
    for i, row in enumerate(rows):
        spans = [row.span(edit) for edit in row.edits]
        for begin, end in pairwise(sorted({max(edge, 0) for span in spans for edge in span})):
            acting = tuple(edit for edit, (start, stop) in zip(row.edits, spans, strict=True) if start < end <= stop)
            kind[i, begin:end] = kinds.setdefault(acting, len(kinds))
            lowest[i, begin:end] = min((edit.site.first_block for edit in acting), default=FOREVER)
    return kind, np.minimum.accumulate(lowest, axis=1)
