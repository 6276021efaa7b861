"""Chat templates, rendered the same on any day."""

import json
import re
from datetime import date
from typing import Any

# Some templates print today's date. With the real one, the same prompt would be other tokens tomorrow.
TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")


def prints_date(tokenizer: Any) -> bool:
    return _TODAY.search(tokenizer.get_chat_template()) is not None


def render_chat(tokenizer: Any, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Messages as the text that the model expects, with thinking off."""
    # transformers passes a template only plain data, so its clock cannot be swapped for another function.
    template = _TODAY.sub(
        lambda call: json.dumps(TEMPLATE_DATE.strftime(call["format"])), tokenizer.get_chat_template()
    )
    return tokenizer.apply_chat_template(
        messages,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        enable_thinking=False,
    )
