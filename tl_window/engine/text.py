"""Prompts to token ids, and token ids to replies."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate

from tl_window.core.prompts import Prompt, text_of, with_system
from tl_window.core.replies import Tokens, open_thinking
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.templates import TEMPLATE_DATE, ChatTemplate

BROKEN = "\ufffd"
WORD_START = "▁"  # SentencePiece puts this before a text, as though a space came first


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
        self._marks_start = "".join(self._tokenizer.tokenize("1")).startswith(WORD_START)
        self._templates: dict[str, ChatTemplate] = {}
        self._piece = cache(lambda token: self.decode([token]))
        self.end_tokens = self._find_end_tokens()

    @property
    def _template(self) -> ChatTemplate:
        """The tokenizer's template as it is now."""
        source = self._tokenizer.get_chat_template()
        if source not in self._templates:
            self._templates[source] = ChatTemplate(self._tokenizer)
        return self._templates[source]

    @property
    def pad_token(self) -> int:
        choices = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        return next(token for token in choices if token is not None)

    @property
    def printed_date(self) -> str | None:
        """The date that prompts carry, if the template asks for today's."""
        return TEMPLATE_DATE.isoformat() if self.chat and self._template.prints_date else None

    def prompt(self, prompt: Prompt, room: int = 0, system: str | None = None) -> Tokens:
        """A prompt's ids, checked to leave `room` tokens of the context for the reply."""
        ids = self._ids_of(prompt, system)
        self.check_room(prompt, ids, room)
        return ids

    def check_room(self, prompt: Prompt, ids: Tokens, room: int) -> None:
        """Refuse a prompt whose `ids` leave fewer than `room` tokens of the context."""
        context = self._adapter.sizes.context
        if len(ids) + room > context:
            raise ValueError(
                f"The prompt {text_of(prompt)[:40]!r} has {len(ids)} tokens; with a horizon of {room} that exceeds "
                f"the model's context of {context}. Shorten the prompt or the horizon."
            )

    def _ids_of(self, prompt: Prompt, system: str | None) -> Tokens:
        if isinstance(prompt, str) and self._is_rendered(prompt):
            if system is not None:
                raise ValueError(
                    f"The prompt {prompt[:40]!r} is already in the chat format, so no system prompt can be added to "
                    "it. Write the system prompt into its text, or give the prompt as messages."
                )
            return self.encode(self._template.completed(prompt))
        if self.chat:
            return self.encode(self._template.render(with_system(prompt, system)))
        if not isinstance(prompt, str) or system is not None:
            raise ValueError(
                "Chat messages and system prompts need a chat template, and this model is prompted with plain "
                "text. Give each prompt as one string, or use an instruct model."
            )
        if self._opens_with_bos(prompt):
            return self.encode(prompt)
        with self._adapter.lock:
            return tuple(self._adapter.model.to_tokens(prompt, truncate=False)[0].tolist())

    def is_formatted(self, prompt: Prompt) -> bool:
        """Whether a prompt is text that brings its own chat format or BOS."""
        return isinstance(prompt, str) and (self._is_rendered(prompt) or self._opens_with_bos(prompt))

    def _opens_with_bos(self, text: str) -> bool:
        return bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)

    def _is_rendered(self, text: str) -> bool:
        try:
            return self._template.has_rendered(text)
        except ValueError:  # there is no template, or it is broken and plain text is sent for that reason
            return False

    def encode(self, text: str) -> Tokens:
        with self._adapter.lock:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        with self._adapter.lock:
            return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def encode_reply(self, prompt: Tokens, text: str) -> Tokens:
        """A text's ids as the opening of the reply to a prompt."""
        if self._marks_start and (self._is_mid_turn(prompt) or self._ends_in_space(prompt)):
            return self.encode("\n" + text)[len(self.encode("\n")) :]
        return self.encode(text)

    def first_token(self, tokens: Tokens) -> Tokens:
        """The first token that spells something, with any bare space or word marker before it."""
        return tokens[: 2 if self.decode(tokens[:1]) in ("", " ") else 1]

    def reply_text(self, prompt: Tokens, tokens: Sequence[int]) -> str:
        """A reply's text. A thinking tag that the prompt left open goes with it, to mark what follows."""
        text = self.decode(tokens)
        if self._marks_start and self._is_mid_turn(prompt):  # decoding drops a first space, which here is the model's
            text = self.decode([*self.encode("."), *tokens])[1:]
        return self._thinking_left_open(prompt) + text

    def _thinking_left_open(self, prompt: Tokens) -> str:
        return open_thinking(self._template.after_users_turn(self.decode(prompt))) if self.chat else ""

    def _is_mid_turn(self, prompt: Tokens) -> bool:
        """Whether the prompt ends inside the assistant's turn, and not where the template opens one."""
        return self.chat and prompt[-1:] != self.encode(self._template.before_reply)[-1:]

    def _ends_in_space(self, prompt: Tokens) -> bool:
        return self.decode(prompt[-4:])[-1:].isspace()

    def cuts(self, reply: str, tokens: Sequence[int]) -> tuple[int, ...]:
        """Where each token ends in the reply's text. A character split over tokens counts with its last."""
        if not tokens:
            return ()
        pieces = list(map(self._piece, tokens))
        if BROKEN not in reply and reply == "".join(pieces):
            return tuple(accumulate(map(len, pieces)))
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
            after_reply = self._template.after_reply()
            added = self._tokenizer.added_tokens_decoder
            ends.update(token for token in self.encode(after_reply)[:1] if token in added and added[token].special)
        return frozenset(ends)
