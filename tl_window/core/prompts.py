"""What counts as a prompt: text, chat messages, or a data set's record that holds either."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import TypeAlias

import numpy as np
import pandas as pd

from tl_window.core.checks import MAX_PROMPTS
from tl_window.core.wording import setting

Messages = list[dict[str, str]]
Prompt = str | Messages
Prompts: TypeAlias = Prompt | Iterable[Prompt | Mapping[str, object]] | pd.DataFrame

FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".ods")
CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("messages", "prompt", "conversations", "conversation", "instruction")  # the first is preferred
INPUT_FIELDS = ("input", "context")  # what follows an instruction, in Alpaca's layout and in Dolly's
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}


def as_prompts(prompts: Prompts, what: str = "prompts") -> list[Prompt]:
    """One prompt or many as a checked list."""
    items = _items(prompts, what)
    if not items:
        raise ValueError(f"There are no {what}. Pass at least one.")
    if len(items) > MAX_PROMPTS:
        raise ValueError(f"There are too many {what}; the limit is {MAX_PROMPTS:,}. Use a sample of them.")
    if is_conversation(items):
        return [as_prompt(items, f"The {what}")]
    return [as_prompt(item, f"Item {i} of the {what}") for i, item in enumerate(items)]


def _items(prompts: object, what: str) -> list[object]:
    if isinstance(prompts, os.PathLike) or (isinstance(prompts, str) and _names_a_file(prompts)):
        raise ValueError(
            f"The {what} are {str(prompts)!r}, which is a file's name. Read it with tw.read_prompts(path), or put it "
            "in a list if that is the prompt."
        )
    if isinstance(prompts, pd.DataFrame):
        return list(prompts.head(MAX_PROMPTS + 1).to_dict("records"))
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, set | frozenset):  # a set's order differs between processes
        return sorted(prompts, key=str)
    return list(islice(prompts, MAX_PROMPTS + 1))


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(FILE_SUFFIXES) and (len(text.split()) == 1 or os.access(text, os.F_OK))


def as_prompt(item: object, where: str) -> Prompt:
    """Text, chat messages, or the prompt of a record, checked. `where` names the item in an error."""
    if isinstance(item, Mapping):
        item = prompt_in(item, where)
    if isinstance(item, str) and item.strip():
        return str(item)
    if isinstance(item, list | tuple | np.ndarray) and is_conversation(item):
        return _as_messages(item)
    raise ValueError(
        f"{where} is {item!r:.60}. A prompt is non-empty text, or a list of chat messages such as "
        '[{"role": "user", "content": "Hello"}].'
    )


def is_conversation(items: Collection[object]) -> bool:
    """Whether these are the messages of one chat, in transformers' layout or in ShareGPT's."""
    layouts = ("role", "content"), ("from", "value")
    return len(items) > 0 and any(all(_has_text(item, keys) for item in items) for keys in layouts)


def _has_text(item: object, keys: Iterable[str]) -> bool:
    return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in keys)


def _as_messages(turns: Iterable[Mapping[str, str]]) -> Messages:
    # Parquet gives every message the keys of all, with None where it had none.
    messages = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
    if "role" in messages[0]:
        return messages
    messages = [{"role": SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in messages]
    # ShareGPT holds finished chats, so a last reply is the data set's answer to the prompt before it.
    return messages[:-1] if len(messages) > 1 and is_unfinished(messages) else messages


def field_name(name: object) -> str:
    """A column's or key's name, as it is compared."""
    return str(name).strip().lower()


def prompt_in(record: Mapping[str, object], where: str, column: str | None = None) -> object:
    """What a record holds as its prompt: in `column`, or else in its usual field or its only one."""
    fields = {field_name(name): value for name, value in record.items()}
    name = _prompt_field(fields, where) if column is None else field_name(column)
    if name not in fields:
        raise ValueError(f'{where} has no "{column}" among {list(record)}. Check the spelling.')
    prompt = fields[name]
    if name == "instruction" and isinstance(prompt, str):
        prompt = "\n\n".join([prompt, *_texts_in(fields, INPUT_FIELDS)])
    if name in CHAT_FIELDS and isinstance(prompt, str) and prompt.startswith("[{"):  # a table's cell holds only text
        try:
            prompt = json.loads(prompt)
        except ValueError:
            raise ValueError(f'{where} has "{name}" that are not JSON. Save the chats as .jsonl.') from None
    if name in ("instruction", "conversations") and (system := _texts_in(fields, ["system"])):
        return with_system(as_prompt(prompt, where), system[0])
    return prompt


def _prompt_field(fields: Mapping[str, object], where: str) -> str:
    usual = [name for name in PROMPT_FIELDS if name in fields]
    filled = [name for name in usual if isinstance(fields[name], str | list | tuple | np.ndarray)]
    if filled[:2] == ["messages", "prompt"] and is_unfinished(as_prompt({"messages": fields["messages"]}, where)):
        raise ValueError(f'{where} has both a "prompt", and "messages" that end in a reply. {_how_to_choose("prompt")}')
    if choices := filled or usual or (list(fields) if len(fields) == 1 else []):
        return choices[0]
    raise ValueError(f'{where} has no "prompt" or "messages" among {list(fields)[:12]}. {_how_to_choose("NAME")}')


def _how_to_choose(name: str) -> str:
    return f"Give just the column of prompts, or for a file name it with {setting('column', name)}."


def _texts_in(fields: Mapping[str, object], names: Iterable[str]) -> list[str]:
    return [text for name in names if isinstance(text := fields.get(name), str) and text.strip()]


def is_unfinished(prompt: Prompt) -> bool:
    """Whether a prompt ends in a turn of the assistant's, which the reply will continue."""
    return not isinstance(prompt, str) and prompt[-1]["role"] in ("assistant", "model")  # the second is Gemma's word


def text_of(prompt: Prompt) -> str:
    """The text of a prompt; of a conversation, the last message that the assistant is answering."""
    if isinstance(prompt, str):
        return prompt
    return prompt[-2 if is_unfinished(prompt) and len(prompt) > 1 else -1]["content"]


def with_system(prompt: Prompt, system: str | None) -> Messages:
    """The prompt as a conversation. It opens with `system`, unless it has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]
