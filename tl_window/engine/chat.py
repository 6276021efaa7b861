"""A plain transformers model that answers chat messages, for use as a judge."""

from os import PathLike

from torch import nn

from tl_window.core.records import Messages
from tl_window.engine.templates import ChatTemplate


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

    def __call__(self, messages: Messages) -> str:
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        inputs = tokenizer(self._template.render(messages), add_special_tokens=False, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), max_new_tokens=self._max_tokens, do_sample=False)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
