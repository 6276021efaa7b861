"""Where a data set's record keeps its prompt, and the layouts in which chats are written."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np
import pandas as pd

from tl_window.core.wording import setting

T = TypeVar("T")
Messages = list[dict[str, str]]
PROMPT_FIELDS = ("messages", "prompt", "conversations", "conversation", "instruction")  # the first is preferred
INPUT_FIELDS = ("input", "context")  # what follows an instruction, in Alpaca's layout and in Dolly's
SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")}
ASSISTANT = ("assistant", "model")  # the second is Gemma's word
Array = list | tuple | np.ndarray
_CHAT_AS_TEXT = re.compile(r"""\[\{["'](role|content|from)["']:""")  # as a CSV cell holds one


def field_name(name: object) -> str:
    """A column's or key's name, as it is compared."""
    return str(name).strip().lower()


def as_messages(turns: object) -> Messages | None:
    """A chat in transformers' layout or in ShareGPT's, in the first of these; None for anything else."""
    if not (isinstance(turns, Array) and len(turns) and all(isinstance(turn, Mapping) for turn in turns)):
        return None
    if all(_has_text(turn, "from", "value") for turn in turns):
        messages = [
            {"role": SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in turns
        ]
        # ShareGPT holds finished chats, so a last reply is the data set's answer to the prompt before it.
        return messages[:-1] if len(messages) > 1 and messages[-1]["role"] in ASSISTANT else messages
    # Parquet gives every message the keys of all, with None where it had none.
    messages = [{key: _joined(value) for key, value in turn.items() if value is not None} for turn in turns]
    return messages if all(_has_text(message, "role", "content") for message in messages) else None


def _has_text(item: object, *keys: str) -> bool:
    return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in keys)


def _joined(content: T) -> T | str:
    """A message's content, which OpenAI's layout may cut into parts of text."""
    if isinstance(content, Array) and len(content) and all(_has_text(part, "text") for part in content):
        return "".join(part["text"] for part in content)
    return content


def as_records(table: Mapping[str, object], column: str | None = None) -> list[object] | None:
    """The rows of a table that is kept by column, as a data set's slice and pandas' JSON are; None if it is not one."""
    columns = list(table.values())
    are_columns = all(isinstance(own, Array | Mapping) and not as_messages(own) for own in columns)
    has_prompts = not set(map(field_name, table)).isdisjoint(PROMPT_FIELDS if column is None else [field_name(column)])
    if are_columns and has_prompts and len({len(own) for own in columns if isinstance(own, Collection)}) == 1:
        return list(pd.DataFrame(table).to_dict("records"))
    return None


def prompt_in(record: Mapping[str, object], where: str, column: str | None = None) -> object:
    """What a record holds as its prompt: in `column`, or else in its usual field or its only one."""
    fields = {field_name(name): value for name, value in record.items()}
    name = _prompt_field(fields, where) if column is None else field_name(column)
    if name not in fields:
        raise ValueError(f'{where} has no "{column}" among {list(record)[:12]}. Check the spelling.')
    prompt = fields[name]
    if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
        prompt = _parsed_chat(prompt, where)
    system = [{"role": "system", "content": text} for text in _texts_in(fields, ["system"])]
    if name == "instruction" and isinstance(prompt, str):
        text = "\n\n".join([prompt, *_texts_in(fields, INPUT_FIELDS)])
        earlier = system + _history_in(fields)
        return [*earlier, {"role": "user", "content": text}] if earlier else text
    if name.startswith("conversation") and (messages := as_messages(prompt)) and messages[0]["role"] != "system":
        return system + messages
    return prompt


def _prompt_field(fields: Mapping[str, object], where: str) -> str:
    usual = [name for name in PROMPT_FIELDS if name in fields]
    filled = [name for name in usual if isinstance(fields[name], str | Array)]
    messages = as_messages(fields.get("messages"))
    if "prompt" in filled and messages and messages[-1]["role"] in ASSISTANT:
        raise ValueError(f'{where} has both a "prompt", and "messages" that end in a reply. {_how_to_choose("prompt")}')
    if choices := filled or usual or (list(fields) if len(fields) == 1 else []):
        return choices[0]
    raise ValueError(f'{where} has no "prompt" or "messages" among {list(fields)[:12]}. {_how_to_choose("NAME")}')


def _how_to_choose(name: str) -> str:
    return f"Give just the column of prompts, or for a file name it with {setting('column', name)}."


def _parsed_chat(text: str, where: str) -> object:
    """A chat that a table's writer turned into JSON, or into Python's own spelling."""
    try:
        return json.loads(text) if text.startswith('[{"') else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"{where} is a chat written as text that cannot be read back. Save chats as .jsonl.") from None


def _texts_in(fields: Mapping[str, object], names: Iterable[str]) -> list[str]:
    values = (fields.get(name) for name in names)
    texts = (f"{value:.15g}" if isinstance(value, float) else str(value) for value in values if not _is_missing(value))
    return [text for text in texts if text.strip()]


def _is_missing(value: object) -> bool:
    return not isinstance(value, Array) and bool(pd.isna(value))


def _history_in(fields: Mapping[str, object]) -> Messages:
    """Alpaca's earlier turns, which are pairs of an instruction and its answer."""
    history = fields.get("history")
    pairs = history if isinstance(history, Array) else []
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=False)
    ]
