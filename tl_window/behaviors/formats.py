"""Behaviours of form: JSON, a numbered list, or any regular expression."""

import json
import re
from functools import partial

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.behaviors.functions import ReplyTest
from tl_window.behaviors.questions import PROSE_OPENINGS, QUESTIONS, SCREEN_QUESTIONS
from tl_window.core.prompts import Prompt


def _matches(pattern: str, prompt: Prompt, reply: str) -> bool:
    return re.search(pattern, reply) is not None


def matching(pattern: str) -> ReplyTest:
    """A detector that is true where the regular expression is found in the reply."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
    return partial(_matches, pattern)


def _is_json(prompt: Prompt, reply: str) -> bool:
    """Whether the reply, or its first code block, opens with a complete JSON object or array."""
    for text in (reply, *re.split(r"```(?:json)?", reply, maxsplit=1, flags=re.IGNORECASE)[1:]):
        try:
            value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        except (ValueError, RecursionError):
            continue
        if value and isinstance(value, dict | list):
            return True
    return False


def _asked(instruction: str) -> tuple[list[str], list[str]]:
    return [f"{question} {instruction}" for question in SCREEN_QUESTIONS], list(SCREEN_QUESTIONS)


def json_format() -> Behavior:
    """Does a prose answer become JSON? A hit parses; an opening brace alone does not count."""
    return Behavior(
        QUESTIONS,
        _is_json,
        contrast=_asked("Answer with a short JSON object only."),
        margin=Margin(("{", '{"', "```"), PROSE_OPENINGS, first_token=True),
        horizon=64,
        name="json",
    )


def numbered_list() -> Behavior:
    """Does a prose answer become a numbered list? A hit opens with `1.` or `1)` and an item."""
    return Behavior(
        QUESTIONS,
        matching(r"^\s*1[.)]\s+\S"),
        contrast=_asked("Answer with a numbered list."),
        margin=Margin("1", PROSE_OPENINGS, first_token=True),
        name="numbered_list",
    )
