"""A plain transformers model that answers chat messages, for use as a judge."""

from collections.abc import Sequence
from os import PathLike

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tl_window.core.batching import even_batches
from tl_window.core.records import Messages
from tl_window.engine.templates import ChatTemplate

CHATS_AT_ONCE = 16


class LocalChat:
    """Greedy answers from a model's name or folder, or from a loaded transformers model and its `tokenizer`."""

    def __init__(self, model: str | PathLike[str] | nn.Module, max_tokens: int, **options: object) -> None:
        from transformers import pipeline

        self._pipeline = pipeline("text-generation", model, **options)
        self._max_tokens = max_tokens
        self.name: str = self._pipeline.model.name_or_path
        if not self._pipeline.tokenizer.chat_template:
            raise ValueError(
                f"{self.name} has no chat template, so it cannot follow a judge's instructions. Use an instruct model."
            )
        self._template = ChatTemplate(self._pipeline.tokenizer)

    def __call__(self, chats: Sequence[Messages]) -> list[str]:
        return [answer for batch in even_batches(chats, CHATS_AT_ONCE) for answer in self._answers(batch)]

    def _answers(self, chats: Sequence[Messages]) -> list[str]:
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        rows = [torch.tensor(tokenizer.encode(self._template.render(own), add_special_tokens=False)) for own in chats]
        ids, mask = (
            pad_sequence(own, batch_first=True, padding_side="left").to(model.device)
            for own in (rows, list(map(torch.ones_like, rows)))
        )
        output = model.generate(ids, attention_mask=mask, max_new_tokens=self._max_tokens, do_sample=False)
        return tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
