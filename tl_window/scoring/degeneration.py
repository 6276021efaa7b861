"""Signs of collapse that the text alone shows. None of them depends on a tokenizer."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import regex

WINDOW = 32
BROKEN = "\ufffd"
_IDEOGRAPH = r"\p{Han}\p{Hiragana}\p{Katakana}"
_UNSPACED = regex.compile(rf"[{_IDEOGRAPH}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]")
# A word here is an ideograph, a short number, or a few letters or marks, so that a loop with no spaces shows.
_WORD = regex.compile(
    rf"[{_IDEOGRAPH}]|(?:[^\P{{L}}{_IDEOGRAPH}]\p{{M}}*){{1,6}}|(?<!\d)\d{{1,4}}(?!\d)|\d|[^\s\p{{L}}\d]{{1,3}}"
)


def repetition(text: str) -> float:
    """The share of word pairs that repeat one in the same window, averaged over windows; 1 for plain collapse.

    Windows keep the figure from growing with length, which is what makes a whole-text ratio fail long replies.
    """
    text = text.rstrip(BROKEN)  # the horizon may cut a character in two
    words = _WORD.findall(text)
    blank = not words or sum(map(str.isspace, text)) > max(16, 0.75 * len(text))
    if blank or text.count(BROKEN) > 0.03 * len(words) or _ends_in_loop(text) or _says_nothing_new(words):
        return 1.0
    pairs = list(pairwise(words))
    last = max(len(pairs) - WINDOW, 0)
    windows = [pairs[start : start + WINDOW] for start in (*range(0, last, WINDOW // 2), last)]
    return fmean((len(window) - len(set(window))) / max(len(window), 8) for window in windows)


def _ends_in_loop(text: str) -> bool:
    """Greedy decoding rarely leaves a loop, so look at the end: three turns of a short one, or two of a long one."""
    data = text.encode(errors="replace")[-4096:]
    spans = ((period, max(16, period * (3 if period < 40 else 2))) for period in range(1, len(data) // 2 + 1))
    return any(span <= len(data) and data[-span:-period] == data[period - span :] for period, span in spans)


def _says_nothing_new(words: Sequence[str]) -> bool:
    """A loop with a counter in it never repeats exactly, but nearly all of its last word pairs are old."""
    pairs = list(pairwise("0" if word.isdigit() else word for word in words))
    lettered = [pair for pair in pairs[-2 * WINDOW :] if any(word[0].isalpha() for word in pair)]
    new = set(pairs[-2 * WINDOW :]) - set(pairs[: -2 * WINDOW])
    return len(lettered) >= WINDOW and len(pairs) > 2 * WINDOW and len(new) <= 2


def is_stuck(horizon: int, tokens: list[int]) -> bool:
    """Whether a reply in progress has plainly collapsed: a third of its horizon is spent in one loop."""
    least = max(10, horizon // 3)
    for period in range(1, len(tokens) // 3 + 1):
        span = max(least, 3 * period)
        if (
            span <= len(tokens)
            and tokens[-1] == tokens[-1 - period]
            and tokens[-span:-period] == tokens[period - span :]
        ):
            return True
    return False


def diversity(text: str) -> float:
    """The paper's measure: the share of distinct word pairs, or of distinct characters in an unspaced script."""
    characters = "".join(text.split())
    unspaced = 2 * len(_UNSPACED.findall(characters)) > len(characters)
    items = list(characters) if unspaced else list(pairwise(text.split()))
    return len(set(items)) / len(items) if items else float(bool(characters))
