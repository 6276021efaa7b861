"""Replies and kept scores, in memory or in a run's folder."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from tl_window.core.batching import grouped
from tl_window.core.replies import Reply, StopReason
from tl_window.storage.batches import Batches
from tl_window.storage.keys import ReplyKey
from tl_window.storage.processes import Processes

T = TypeVar("T")


class Store:
    """What has been worked out so far, so that nothing is worked out twice. Only the first process holds it.

    `lasts` says that a folder holds it, and `folder` is that folder on the first process. `targets` and `scanned`
    are the present call's progress, from which its unfinished result can be read with no model.
    """

    def __init__(self, processes: Processes, folder: Path | None = None, *, read_only: bool = False) -> None:
        self.processes = processes
        self.folder = folder
        self.lasts = folder is not None or processes.count > 1

        def batches(name: str) -> Batches:
            return Batches(None if folder is None else folder / name, set_aside=not read_only)

        self._parts = batches("parts")
        self._score_batches = batches("scores")
        self.targets = batches("progress/targets")
        self.scanned = batches("progress/scanned")
        self._part_of: dict[str, str] = {}
        for name, part in self._reply_parts():
            self._part_of.update(dict.fromkeys(part.key, name))
        self._scores: dict[str, str] = {}
        for _, table in self._score_batches:
            self._scores.update(zip(table.key, table.score, strict=True))

    def has_replies(self, keys: Sequence[ReplyKey]) -> list[bool]:
        return self.processes.on_first(lambda: [self._find(key) is not None for key in keys])

    def replies(self, keys: Sequence[ReplyKey], generate: Callable[[Sequence[int]], list[Reply]]) -> list[Reply]:
        """The reply under each key. The processes share out `generate`, which gets the numbers of missing keys."""
        found = self.processes.on_first(lambda: self._load(keys))
        missing = [i for i in range(len(keys)) if i not in found]
        if missing:
            made = dict(zip(missing, self.processes.in_shares(generate, missing, without_residuals), strict=True))
            self.add_replies({keys[i]: reply for i, reply in made.items()})
            found |= made
        return [found[i] for i in range(len(keys))]

    def forget_stale(
        self, keys: Sequence[ReplyKey], are_current: Callable[[Sequence[int], Sequence[Reply]], list[bool]]
    ) -> None:
        """Have each stored reply made again unless `are_current` passes it. That gets keys' numbers, and replies."""
        found = self.processes.on_first(lambda: self._load(keys))
        if found:
            passed = self.processes.in_shares(lambda own: are_current(own, [found[i] for i in own]), list(found))
            for stale in (keys[i] for i, is_current in zip(found, passed, strict=True) if not is_current):
                for name in (stale.digest(), stale.uncut().digest()):
                    self._part_of.pop(name, None)

    def add_replies(self, replies: Mapping[ReplyKey, Reply]) -> None:
        if replies and self.processes.is_first:
            part = pd.DataFrame([_as_row(key, reply) for key, reply in replies.items()])
            self._part_of.update(dict.fromkeys(part.key, self._parts.add(part)))

    def all_replies(self, wanted: Callable[[ReplyKey], bool]) -> Iterator[tuple[ReplyKey, Reply]]:
        """Every stored reply whose key is `wanted`."""
        for _, part in self._reply_parts():
            for row in part.itertuples():
                opening = tuple(json.loads(row.opening))
                sampling = getattr(row, "sampling", "")
                key = ReplyKey(row.prompt, row.doses, row.horizon, row.loop_length, row.draw, opening, sampling)
                if wanted(key):
                    yield key, _as_reply(row)

    def scores(self, keys: Sequence[str], compute: Callable[[Sequence[int]], list[T]]) -> list[T]:
        """The score under each key, as JSON gives it back. `compute` gets the numbers of the missing keys, one for
        each that is distinct, and must give the same answers on every process."""
        found = self.processes.on_first(lambda: {key: self._scores[key] for key in keys if key in self._scores})
        by_key = grouped(range(len(keys)), keys.__getitem__)
        missing = [numbers[0] for key, numbers in by_key.items() if key not in found]
        if missing:
            made = {keys[i]: json.dumps(score) for i, score in zip(missing, compute(missing), strict=True)}
            if self.processes.is_first:
                self._scores |= made
            if self.folder is not None:
                self._score_batches.add(pd.DataFrame({"key": list(made), "score": list(made.values())}))
            found |= made
        return [json.loads(found[key]) for key in keys]

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """One value, which the first process computes if it is missing."""
        (value,) = self.scores([key], lambda missing: [self.processes.on_first(compute)])
        return value

    def kept_verdict(self, key: str) -> bool | None:
        """A gate's verdict, or None if it has given none."""
        return json.loads(self._scores.get(key, "null"))

    def _reply_parts(self) -> Iterator[tuple[str, pd.DataFrame]]:
        # A part of format 1 has no text column. One is here only if its migration was cut short.
        return ((name, part) for name, part in self._parts if "text" in part)

    def _find(self, key: ReplyKey) -> str | None:
        """The digest under which a reply is stored. One that ran to its end also serves where it may be cut short."""
        return next((name for name in map(ReplyKey.digest, (key, key.uncut())) if name in self._part_of), None)

    def _load(self, keys: Sequence[ReplyKey]) -> dict[int, Reply]:
        stored = {i: name for i, key in enumerate(keys) if (name := self._find(key))}
        found = {}
        for part_name, numbers in grouped(stored, lambda i: self._part_of[stored[i]]).items():
            rows = {row.key: row for row in self._parts.get(part_name).itertuples()}
            for i in numbers:
                row = rows[stored[i]]
                found[i] = _as_reply(row)
        return found


def without_residuals(reply: Reply) -> Reply:
    return replace(reply, undosed=None)


def _as_row(key: ReplyKey, reply: Reply) -> dict[str, object]:
    if reply.stop != StopReason.COLLAPSE:
        key = key.uncut()
    return {
        "key": key.digest(),
        **key._asdict(),
        "opening": json.dumps(key.opening),
        "text": reply.text,
        "stop": str(reply.stop),
        "tokens": json.dumps(reply.tokens),
        "cuts": json.dumps(reply.cuts),
        "cosine": reply.cosine,
        "routed": reply.routed,
    }


def _as_reply(row: Any) -> Reply:
    tokens, cuts = (tuple(json.loads(cell)) for cell in (row.tokens, row.cuts))
    return Reply(row.text, StopReason(row.stop), tokens, cuts, row.cosine, getattr(row, "routed", math.nan))
