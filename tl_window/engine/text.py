"""Prompts to token ids, and token ids to replies."""

from collections.abc import Sequence
from contextlib import suppress

from tl_window.core.prompts import Prompt, text_of
from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.templates import TEMPLATE_DATE, prints_date, render_chat

THINK = "<think>"
BROKEN = "\ufffd"


class Tokenizer:
    """A model's prompt format and end tokens. `chat` says whether prompts go through its chat template.

    Each use of the model's tokenizer takes the model's lock, since a call may change its padding for all threads.
    """

    def __init__(self, adapter: ModelAdapter, chat: bool | None) -> None:
        self._adapter = adapter
        self._tokenizer = adapter.model.tokenizer
        has_template = bool(self._tokenizer.chat_template)
        if chat and not has_template:
            raise ValueError("This model's tokenizer has no chat template. Leave chat=True out to send plain text.")
        self.chat = has_template if chat is None else chat
        self.end_tokens = self._find_end_tokens()

    @property
    def pad_token(self) -> int:
        choices = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        return next(token for token in choices if token is not None)

    @property
    def printed_date(self) -> str | None:
        """The date that prompts carry, if the template asks for today's."""
        return TEMPLATE_DATE.isoformat() if self.chat and prints_date(self._tokenizer) else None

    def prompt(self, prompt: Prompt, room: int = 0) -> Tokens:
        """A prompt's ids, checked to leave `room` tokens of the context for the reply."""
        if self.chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = self.encode(render_chat(self._tokenizer, messages))
        elif isinstance(prompt, str):
            with self._adapter.lock:
                ids = tuple(self._adapter.model.to_tokens(prompt, truncate=False)[0].tolist())
        else:
            raise ValueError(
                "Chat messages and system prompts need a chat template, and this model is prompted with plain "
                "text. Pass each prompt as one string, or use an instruct model."
            )
        context = self._adapter.sizes.context
        if len(ids) + room > context:
            raise ValueError(
                f"The prompt {text_of(prompt)[:40]!r} has {len(ids)} tokens; with a horizon of {room} that exceeds "
                f"the model's context of {context}. Shorten the prompt or the horizon."
            )
        return ids

    def encode(self, text: str) -> Tokens:
        with self._adapter.lock:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        with self._adapter.lock:
            return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, prompt: Tokens, tokens: Sequence[int]) -> str:
        """A reply's text. A thinking tag that the template left open goes with it, to mark what follows."""
        if self.chat and self.decode(prompt[-4:]).rstrip().endswith(THINK):
            return THINK + self.decode(tokens)
        return self.decode(tokens)

    def cuts(self, reply: str, tokens: Sequence[int]) -> tuple[int, ...]:
        """Where each token ends in the reply's text. A character split over tokens counts with its last."""
        if not tokens:
            return ()
        cuts = []
        end = anchor = 0
        offset = len(reply) - len(self.decode(tokens))
        for n in range(1, len(tokens)):
            text = self.decode(tokens[anchor:n])
            end = max(end, offset + len(text.rstrip(BROKEN)))
            cuts.append(min(end, len(reply)))
            if n - anchor >= 16 and not text.endswith(BROKEN):
                # Decode on from a recent token, so that the cost stays linear in the reply's length.
                last = self.decode(tokens[n - 1 : n])
                anchor, offset = (n, end) if BROKEN in last else (n - 1, end - len(last))
        return (*cuts, len(reply))

    def _find_end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        sources = [self._tokenizer, getattr(self._adapter.wrapped, "generation_config", None)]
        if self._adapter.wrapped is None:  # a HookedTransformer keeps no generation config
            with suppress(OSError, ValueError):
                sources.append(GenerationConfig.from_pretrained(self._tokenizer.name_or_path, local_files_only=True))
        ends: set[int] = set()
        for source in sources:
            named = getattr(source, "eos_token_id", None)
            if named is not None:
                ends.update(named if isinstance(named, list | tuple) else [named])
        if self.chat:
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "END"}]
            after_reply = render_chat(self._tokenizer, turns, add_generation_prompt=False).rpartition("END")[2]
            added = self._tokenizer.added_tokens_decoder
            ends.update(token for token in self.encode(after_reply)[:1] if token in added and added[token].special)
        return frozenset(ends)
