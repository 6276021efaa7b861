"""Prompts to token ids, and token ids to replies."""

from collections.abc import Sequence
from contextlib import suppress

from tl_window.core.prompts import Prompt, text_of
from tl_window.engine.adapter import Lens

THINK = "<think>"


class Codec:
    """A model's prompt format and end tokens."""

    def __init__(self, lens: Lens, chat: bool | None) -> None:
        self._lens = lens
        self.tokenizer = lens.model.tokenizer
        has_template = bool(self.tokenizer.chat_template)
        if chat and not has_template:
            raise ValueError("This model's tokenizer has no chat template. Leave chat=True out to send plain text.")
        self.chat = has_template if chat is None else chat
        self.ends = self._end_tokens()

    def prompt(self, prompt: Prompt, room: int = 0) -> tuple[int, ...]:
        """A prompt's ids, checked to leave `room` tokens of the context for the reply."""
        if self.chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = self.encode(self._render(messages, add_generation_prompt=True))
        elif isinstance(prompt, str):
            ids = tuple(self._lens.model.to_tokens(prompt, truncate=False)[0].tolist())
        else:
            raise ValueError(
                "Chat messages and system prompts need a chat template, and this model is prompted with plain "
                "text. Pass each prompt as one string, or use an instruct model."
            )
        if len(ids) + room > self._lens.context:
            raise ValueError(
                f"The prompt {text_of(prompt)[:40]!r} has {len(ids)} tokens; with a horizon of {room} that exceeds "
                f"the model's context of {self._lens.context}. Shorten the prompt or the horizon."
            )
        return ids

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """A reply's text. A thinking tag that the template left open goes with it, to mark what follows."""
        opened = self.chat and self.decode(prompt[-4:]).rstrip().endswith(THINK)
        return THINK * opened + self.decode(tokens)

    def cuts(self, reply: str, tokens: Sequence[int]) -> list[int]:
        """Where each token ends in the reply's text. A character split over tokens counts with its last."""
        cuts, end, anchor, offset = [], 0, 0, len(reply) - len(self.decode(tokens))
        for n in range(1, len(tokens) + 1):
            text = self.decode(tokens[anchor:n])
            end = max(end, offset + len(text.rstrip("\ufffd")))
            cuts.append(end)
            if n - anchor >= 16 and not text.endswith("\ufffd"):
                # Decode on from a recent token, so that the cost stays linear in the reply's length.
                anchor = n - 1
                offset = end - len(self.decode(tokens[anchor:n]))
                if "\ufffd" in self.decode(tokens[anchor:n]):
                    anchor, offset = n, end
        return [min(cut, len(reply)) for cut in cuts[:-1]] + [len(reply)] * bool(cuts)

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, enable_thinking=False
        )

    def _end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        sources = [self.tokenizer, getattr(self._lens.wrapped, "generation_config", None)]
        if self._lens.wrapped is None:  # a HookedTransformer keeps no generation config
            with suppress(OSError, ValueError):
                sources.append(GenerationConfig.from_pretrained(self.tokenizer.name_or_path, local_files_only=True))
        named = [getattr(source, "eos_token_id", None) for source in sources]
        ends = {end for ids in named for end in (ids if isinstance(ids, list | tuple) else [ids]) if end is not None}
        if self.chat:
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "END"}]
            closing = self.encode(self._render(turns, add_generation_prompt=False).rpartition("END")[2])[:1]
            added = self.tokenizer.added_tokens_decoder
            ends |= {token for token in closing if token in added and added[token].special}
        return frozenset(ends)
