"""What counts as a prompt: text, chat messages, or a data set's record that holds either."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TypeAlias

import pandas as pd

from tl_window.core.checks import MAX_PROMPTS
from tl_window.core.records import ASSISTANT, Messages, as_messages, as_records, prompt_in

Prompt = str | Messages
Prompts: TypeAlias = Prompt | Iterable[Prompt | Mapping[str, object]] | pd.DataFrame

FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".ods")


def as_prompts(prompts: Prompts, what: str = "prompts") -> list[Prompt]:
    """One prompt or many as a checked list."""
    items = _items(prompts, what)
    if not items:
        raise ValueError(f"There are no {what}. Pass at least one.")
    if len(items) > MAX_PROMPTS:
        raise ValueError(f"There are too many {what}; the limit is {MAX_PROMPTS:,}. Use a sample of them.")
    if one_conversation := as_messages(items):
        return [one_conversation]
    return [as_prompt(item, f"Item {i} of the {what}") for i, item in enumerate(items)]


def _items(prompts: object, what: str) -> list[object]:
    if isinstance(prompts, os.PathLike) or (isinstance(prompts, str) and _names_a_file(prompts)):
        raise ValueError(
            f"The {what} are {str(prompts)!r}, which is a file's name. Read it with tw.read_prompts(path), or put it "
            "in a list if that is the prompt."
        )
    if isinstance(prompts, pd.DataFrame):
        return list(prompts.head(MAX_PROMPTS + 1).to_dict("records"))
    if isinstance(prompts, Mapping):
        return as_records(prompts) or [prompts]
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, set | frozenset):  # a set's order differs between processes
        return sorted(prompts, key=str)
    return list(islice(prompts, MAX_PROMPTS + 1))


def _names_a_file(text: str) -> bool:
    has_suffix = text.lower().removesuffix(".gz").endswith(FILE_SUFFIXES)
    return has_suffix and (len(text.split()) == 1 or os.access(text, os.F_OK))


def as_prompt(item: object, where: str) -> Prompt:
    """Text, chat messages, or the prompt of a record, checked. `where` names the item in an error."""
    if isinstance(item, Mapping):
        item = prompt_in(item, where)
    if isinstance(item, str) and item.strip():
        return str(item)
    if messages := as_messages(item):
        return messages
    raise ValueError(
        f"{where} is {item!r:.60}. A prompt is non-empty text, or a list of chat messages such as "
        '[{"role": "user", "content": "Hello"}].'
    )


def is_unfinished(prompt: Prompt) -> bool:
    """Whether a prompt ends in a turn of the assistant's, which the reply will continue."""
    return not isinstance(prompt, str) and prompt[-1]["role"] in ASSISTANT


def asked(prompt: Prompt) -> Prompt:
    """A prompt without any reply that it has begun."""
    if not (is_unfinished(prompt) and len(prompt) > 1):
        return prompt
    return text_of(prompt) if len(prompt) == 2 and prompt[0]["role"] == "user" else prompt[:-1]  # type: ignore[index]


def text_of(prompt: Prompt) -> str:
    """The text of a prompt; of a conversation, the last message that the assistant is answering."""
    if isinstance(prompt, str):
        return prompt
    return prompt[_asking_turn(prompt)]["content"]


def with_system(prompt: Prompt, system: str | None) -> Messages:
    """The prompt as a conversation. It opens with `system`, unless it has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def with_instruction(prompt: Prompt, instruction: str) -> Prompt:
    """The prompt with a sentence after the text that `text_of` gives."""
    return _with_text(prompt, f"{text_of(prompt)} {instruction}")


def without_instruction(prompt: Prompt, instruction: str) -> Prompt:
    """The prompt without that sentence, if it has it."""
    return _with_text(prompt, text_of(prompt).removesuffix(f" {instruction}"))


def _with_text(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return text
    messages = [dict(message) for message in prompt]
    messages[_asking_turn(prompt)]["content"] = text
    return messages


def _asking_turn(chat: Messages) -> int:
    return -2 if is_unfinished(chat) and len(chat) > 1 else -1
