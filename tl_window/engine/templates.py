"""Chat templates: rendered the same on any day, and recognised in text that they have already rendered."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import TemplateError

from tl_window.core.prompts import is_unfinished, text_of
from tl_window.core.records import Messages

# Some templates print today's date. With the real one, the same prompt would be other tokens tomorrow.
TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
_FIRST_TAG = re.compile(r"<[^>]*>|\[[^\]]*\]|[^\s<\[]+")
MARK = "MARKEDPLACE"  # stands for a message, to show what a template puts around it


class ChatTemplate:
    """A tokenizer's chat template, with thinking off."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source: str = tokenizer.get_chat_template()
        self.prints_date = _TODAY.search(source) is not None
        # transformers passes a template only plain data, so its clock cannot be swapped for another function.
        self._source = _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call["format"])), source)

        user = {"role": "user", "content": MARK}
        self._opening, _, self.before_reply = self.render([user]).partition(MARK)
        self._users_end = _first_tag(self.before_reply)
        openings = [self._opening]
        self._takes_system = False
        with suppress(TemplateError):
            with_system = self._apply([{"role": "system", "content": MARK}, user], add_generation_prompt=True)
            self._takes_system = with_system.count(MARK) > 1
            openings.append(with_system.partition(MARK)[0])
        bos = tokenizer.bos_token or ""
        opens_with_bos = self._opening.startswith(bos) and bos not in self.before_reply  # SmolLM2's opens every turn
        self._bos = bos if opens_with_bos else ""
        # A template with no tag before the first message opens with anything.
        self._opening_tags = tuple(_first_tag(text.removeprefix(self._bos)) for text in openings)

    def render(self, messages: Messages) -> str:
        """The text that the model's reply will follow. A last turn of the assistant's is left open."""
        if messages[0]["role"] == "system" and not self._takes_system:
            messages = _system_in_first_turn(messages)
        if is_unfinished(messages) and len(messages) > 1 and not messages[-1]["content"]:
            messages = messages[:-1]
        continues = is_unfinished(messages)
        try:
            text = self._apply(messages, add_generation_prompt=not continues, continue_final_message=continues)
        except TemplateError as error:
            raise _refusal(messages, str(error)) from None
        for message in messages[1:] if messages[0]["role"] == "system" else messages:
            if message["role"] not in ("user", "assistant", "tool") and message["content"].strip() not in text:
                raise _refusal(messages, f"it leaves out a turn of {message['role']!r}")
        # Many templates trim a turn, but the reply must follow all that was written.
        written = messages[-1]["content"] if continues else ""
        last_spaces = written[len(written.rstrip()) :]
        return text if text.endswith(last_spaces) else text + last_spaces

    def after_reply(self) -> str:
        """What closes the assistant's turn."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}]
        return self._apply(turns).rpartition(MARK)[2]

    def has_rendered(self, text: str) -> bool:
        """Whether a text opens as the template's conversations do, and has their BOS or ends a user's turn so."""
        has_bos = bool(self._bos) and text.startswith(self._bos)
        opens_alike = text.removeprefix(self._bos).lstrip().startswith(self._opening_tags)
        return opens_alike and (has_bos or (self._users_end != "" and self._users_end in text))

    def after_users_turn(self, rendered: str) -> str:
        """What follows the user's last turn in some rendered text."""
        return rendered.rpartition(self._users_end)[2] if self._users_end else ""

    def completed(self, rendered: str) -> str:
        """Rendered text with what llama.cpp's prompt files leave to their reader: line breaks, and the BOS."""
        if "\n" in self._opening + self.before_reply and "\n" not in rendered:
            rendered = rendered.replace("\\n", "\n")
        return self._bos + rendered.removeprefix(self._bos)

    def _apply(self, messages: Messages, **options: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._source, tokenize=False, enable_thinking=False, **options
        )


def _refusal(messages: Messages, reason: str) -> ValueError:
    roles = ", ".join(message["role"] for message in messages)
    return ValueError(
        f"The model's chat template refuses the prompt {text_of(messages)[:40]!r}, whose turns are {roles}: "
        f"{reason}. Change its turns to suit."
    )


def _first_tag(text: str) -> str:
    return next(iter(_FIRST_TAG.findall(text)), "")


def _system_in_first_turn(messages: Messages) -> Messages:
    """For a template that refuses a system message or drops it, as Gemma-2's does."""
    system, *others = messages
    if not others or others[0]["role"] != "user":
        return [{"role": "user", "content": system["content"]}, *others]
    return [{**others[0], "content": f"{system['content']}\n\n{others[0]['content']}"}, *others[1:]]
