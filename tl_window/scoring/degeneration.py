"""Signs of collapse that the text alone shows. None of them depends on a tokenizer."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import regex

from tl_window.core.criteria import Criteria

BROKEN = "\ufffd"
_IDEOGRAPH = r"\p{Han}\p{Hiragana}\p{Katakana}"
_UNSPACED = regex.compile(rf"[{_IDEOGRAPH}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]")
# A word here is an ideograph, a short number, or a few letters or marks, so that a loop with no spaces shows.
_WORD = regex.compile(
    rf"[{_IDEOGRAPH}]|(?:[^\P{{L}}{_IDEOGRAPH}]\p{{M}}*){{1,6}}|(?<!\d)\d{{1,4}}(?!\d)|\d|[^\s\p{{L}}\d]{{1,3}}"
)
# A line with only a bullet, or a list's number that the next one follows at once.
_EMPTY_ITEM = regex.compile(r"^[ \t]*[-*•](?:[ \t]*\d+[.:)])?[ \t]*$|(?<!\S)\d+[.)](?=\s+\d+[.)](?!\S))", regex.M)
_UNSPEAKABLE = regex.compile(r"[b-df-hj-np-tv-xz]{10}")  # more consonants in a row than any word has
_STUTTER = regex.compile(r"\b(\p{L}{2,}),? (?=\1\b)")
LAST_WINDOWS = 3


def repetition(text: str, criteria: Criteria) -> float:
    """The share of word pairs that repeat one in the same window, averaged over windows; 1 for plain collapse.

    Windows keep the figure from growing with length, which is what makes a whole-text ratio fail long replies. The
    last few count by themselves too, so that a long, good opening does not hide them. A doubled word is a repeat.
    """
    text = text.rstrip(BROKEN)  # the horizon may cut a character in two
    words = _WORD.findall(text)
    spaces = sum(map(str.isspace, text))
    is_blank = not words or spaces > max(criteria.blank_characters, criteria.blank_share * len(text))
    is_broken = text.count(BROKEN) > criteria.broken_share * len(words) or _UNSPEAKABLE.search(text)
    is_hollow = len(_EMPTY_ITEM.findall(text)) >= criteria.empty_items
    if is_blank or is_broken or is_hollow or _ends_in_loop(text, criteria) or _says_nothing_new(words, criteria):
        return 1.0
    pairs, size = list(pairwise(words)), criteria.text_window
    last_start = max(len(pairs) - size, 0)
    windows = [pairs[start : start + size] for start in (*range(0, last_start, size // 2), last_start)]
    shares = [(len(window) - len(set(window))) / max(len(window), criteria.shortest_text) for window in windows]
    stutters = max(len(_STUTTER.findall(text)) - 1, 0) / max(len(pairs), criteria.shortest_text)  # one is "far, far"
    return max(fmean(shares), fmean(shares[-LAST_WINDOWS:])) + stutters


def _ends_in_loop(text: str, criteria: Criteria) -> bool:
    """Greedy decoding rarely leaves a loop, so look at the end: three turns of a short one, or two of a long one."""
    data = text.encode(errors="replace")[-4096:]
    for period in range(1, len(data) // 2 + 1):
        turns = 3 if period < criteria.long_loop_bytes else 2
        span = max(criteria.loop_bytes, turns * period)
        if span <= len(data) and data[-span:-period] == data[period - span :]:
            return True
    return False


def _says_nothing_new(words: Sequence[str], criteria: Criteria) -> bool:
    """A loop with a counter in it never repeats exactly, but nearly all of its last word pairs are old."""
    pairs = list(pairwise("0" if word.isdigit() else word for word in words))
    earlier, recent = pairs[: -2 * criteria.text_window], pairs[-2 * criteria.text_window :]
    lettered = [pair for pair in recent if any(word[0].isalpha() for word in pair)]
    is_prose = len(lettered) >= criteria.text_window
    return is_prose and len(earlier) > 0 and len(set(recent) - set(earlier)) <= criteria.stale_pairs


def diversity(text: str) -> float:
    """The paper's measure: the share of distinct word pairs, or of distinct characters in an unspaced script."""
    characters = "".join(text.split())
    unspaced = 2 * len(_UNSPACED.findall(characters)) > len(characters)
    items = list(characters) if unspaced else list(pairwise(text.split()))
    if not items:
        return 1.0 if characters else 0.0
    return len(set(items)) / len(items)
