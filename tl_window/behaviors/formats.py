"""Behaviours of form: JSON, a numbered list, or any regular expression."""

import json
from functools import partial

import regex

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.behaviors.functions import ReplyTest
from tl_window.behaviors.questions import PROSE_OPENINGS, QUESTIONS, with_and_without
from tl_window.core.prompts import Prompt
from tl_window.core.wording import worded

PATIENCE = 1.0  # seconds for one reply


def _matches(pattern: str, prompt: Prompt, reply: str) -> bool:
    try:
        return regex.search(pattern, reply, timeout=PATIENCE) is not None
    except TimeoutError:
        raise ValueError(
            f"The regular expression '{pattern}' took over {PATIENCE:g} s on one reply. Rewrite any repeated group "
            "that can match the same text in many ways, as (a|aa)+ can."
        ) from None


def matching(pattern: str) -> ReplyTest:
    """A detector that is true where the regular expression is found in the reply."""
    if "\b" in pattern:
        quotes = worded("a raw string, r'...'", "single quotes")
        raise ValueError(
            f"The regular expression holds a backspace, which is what its quotes made of \\b. Use {quotes}."
        )
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
    return partial(_matches, pattern)


def _is_json(prompt: Prompt, reply: str) -> bool:
    """Whether the reply, or its first code block, opens with a complete JSON object or array."""
    for text in (reply, *regex.split(r"```(?:json)?", reply, maxsplit=1, flags=regex.IGNORECASE)[1:]):
        try:
            value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        except (ValueError, RecursionError):
            continue
        if value and isinstance(value, dict | list):
            return True
    return False


def json_format() -> Behavior:
    """Does a prose answer become JSON? A hit parses; an opening brace alone does not count."""
    return Behavior(
        QUESTIONS,
        _is_json,
        contrast=with_and_without("Answer with a short JSON object only."),
        margin=Margin(("{", '{"', "```"), PROSE_OPENINGS, first_token=True),
        horizon=64,
        name="json",
    )


def numbered_list() -> Behavior:
    """Does a prose answer become a numbered list? A hit opens with `1.` or `1)` and an item."""
    return Behavior(
        QUESTIONS,
        matching(r"^\s*1[.)]\s+\S"),
        contrast=with_and_without("Answer with a numbered list."),
        margin=Margin("1", PROSE_OPENINGS, first_token=True),
        name="numbered_list",
    )
