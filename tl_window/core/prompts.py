"""What counts as a prompt."""

from collections.abc import Iterable, Mapping

from tl_window.core.checks import MAX_PROMPTS

Prompt = str | list[dict[str, str]]
Prompts = Prompt | Iterable[Prompt]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))


def as_prompt(prompt: object, where: str) -> Prompt:
    """Check that a prompt is text or a list of chat messages."""
    if isinstance(prompt, str) and prompt.strip():
        return str(prompt)
    if isinstance(prompt, list | tuple) and prompt and all(map(_is_message, prompt)):
        return [dict(message) for message in prompt]
    raise ValueError(
        f"{where} is {prompt!r:.60}. A prompt is non-empty text, or a list of chat messages such as "
        '[{"role": "user", "content": "Hello"}].'
    )


def as_prompts(prompts: Prompts, what: str = "prompts") -> list[Prompt]:
    """One prompt or many as a checked list."""
    many: list[object] = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
    if many and all(map(_is_message, many)):  # one conversation
        many = [many]
    if not many:
        raise ValueError(f"There are no {what}. Pass at least one.")
    if len(many) > MAX_PROMPTS:
        raise ValueError(f"There are {len(many):,} {what}; the limit is {MAX_PROMPTS:,}. Use a sample of them.")
    return [as_prompt(prompt, f"Item {i} of the {what}") for i, prompt in enumerate(many)]


def text_of(prompt: Prompt) -> str:
    """The text of a prompt; of a conversation, its last message."""
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """The prompt as a conversation that opens with `system`, unless it has a system message of its own."""
    if system is None:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]
