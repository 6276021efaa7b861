"""Cutting work into pieces, and putting the answers back in order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import ceil
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def even_slices(length: int, pieces: int) -> list[slice]:
    """`pieces` slices that cover a sequence, and differ in size by at most one."""
    return [slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)]


def even_batches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """The fewest batches of at most `most` items, so that the last is no small remainder."""
    return [items[part] for part in even_slices(len(items), ceil(len(items) / most))]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items under each key, both in their order of appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
