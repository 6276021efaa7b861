"""Undosed replies that outlive their call. In a notebook, one set of prompts meets many doses in turn."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tl_window.core.replies import Reply
from tl_window.engine.rows import Row

MOST_TOKENS = 4096


class UndosedReplies:
    """The latest greedy replies of rows that have no dose, for as long as the model stays the same."""

    def __init__(self) -> None:
        self._model: Hashable = None
        self._replies: dict[tuple[Row, Hashable], Reply] = {}

    def replies(
        self,
        rows: Sequence[Row],
        generate: Callable[[Sequence[Row]], list[Reply]],
        options: Hashable,
        digest_model: Callable[[], Hashable],
    ) -> list[Reply]:
        """Each row's reply, from here or from `generate`, whose `options` are all else that decides it."""
        undosed = {row for row in rows if not row.edits and row.cosine_with is None}
        if undosed and (model := digest_model()) != self._model:
            self._model, self._replies = model, {}
        known = {row: self._replies[row, options] for row in undosed if (row, options) in self._replies}
        made = iter(generate([row for row in rows if row not in known]))
        replies = [known.get(row) or next(made) for row in rows]
        self._keep({(row, options): reply for row, reply in zip(rows, replies, strict=True) if row in undosed})
        return replies

    def _keep(self, replies: dict[tuple[Row, Hashable], Reply]) -> None:
        latest_first = [*replies.items(), *(item for item in self._replies.items() if item[0] not in replies)]
        self._replies, tokens = {}, 0
        for key, reply in latest_first:
            tokens += len(reply.tokens) + 1
            if tokens > MOST_TOKENS:
                break
            self._replies[key] = _apart_from_its_batch(reply) if key in replies else reply


def _apart_from_its_batch(reply: Reply) -> Reply:
    """A reply's residuals are a view, which would hold on to those of every other row."""
    if reply.undosed is None:
        return reply
    return replace(reply, undosed=replace(reply.undosed, resid=reply.undosed.resid.clone()))
