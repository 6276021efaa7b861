"""How much one call accepts, and the checks that every entry point shares."""

import operator
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from tl_window.core.wording import worded

MAX_FILE_BYTES = 64 * 2**20
MAX_PROMPTS = 100_000
MAX_ROWS = 5_000_000


def check_rows(rows: int) -> None:
    """Refuse a call that would generate more replies than one result should hold."""
    if rows > MAX_ROWS:
        raise ValueError(
            f"This call needs up to {rows:,} replies; the limit is {MAX_ROWS:,}. Use fewer prompts or doses, "
            f"split the neurons over several calls, or let {worded('tw.scan', 'tl-window scan')} narrow them down."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def whole_numbers(name: str, given: int | Iterable[int]) -> list[int]:
    """One whole number or many, sorted and each once. Text is refused, since "21" would be read as 2 and 1."""
    numbers: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    try:
        return sorted(set(map(operator.index, numbers)))
    except TypeError:
        raise ValueError(f"{name} must be whole numbers, such as 21 or range(16, 28); not {given!r:.60}.") from None


def check_share(name: str, value: float, *, or_zero: bool = False) -> None:
    """Refuse anything but a number above 0 and at most 1."""
    if not (isinstance(value, Real) and (0 < value <= 1 or (or_zero and value == 0))):
        least = "at least" if or_zero else "above"
        raise ValueError(f"{name} must be {least} 0 and at most 1, as 0.8 is for 80%; not {value!r}.")
