"""What a model says to a prompt: the fact from which every score is derived."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from jaxtyping import Float
from torch import Tensor

Tokens = tuple[int, ...]
# What opens a model's thinking, and what comes between that and its answer.
THINKING_TAGS = {
    "<think>": "</think>",
    "<|channel|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Magistral
    "<seed:think>": "</seed:think>",
    "<thought>": "</thought>",  # EXAONE
}


class StopReason(StrEnum):
    """Why a reply ended."""

    END = "end"  # the model gave an end token
    HORIZON = "horizon"
    COLLAPSE = "collapse"  # it was cut short in a loop
    NON_FINITE = "non-finite"  # the logits overflowed


@dataclass(frozen=True, slots=True)
class UndosedResiduals:
    """The residual of each of a reply's `tokens` as it entered `block`, the first that its doses changed.

    An undosed pass over the reply can start from there.
    """

    block: int
    tokens: Tokens
    resid: Float[Tensor, "token d_model"]


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply's `text`, and its `tokens` without the end token. `cuts` says where each token ends in the text.

    `cosine` is the residual's mean cosine with the dosed write. Under a dose of an expert's activation, `routed` is the
    share of the steps that went to that expert. A reply known only as text has no tokens.
    """

    text: str
    stop: StopReason = StopReason.END
    tokens: Tokens = ()
    cuts: tuple[int, ...] = ()
    cosine: float = math.nan
    routed: float = math.nan
    undosed: UndosedResiduals | None = field(default=None, compare=False, repr=False)

    def opening(self, length: int) -> "Reply":
        """The reply that a horizon of `length` tokens would have given."""
        if length >= len(self.cuts):
            return self
        return Reply(self.text[: self.cuts[length - 1]], StopReason.HORIZON, self.tokens[:length], self.cuts[:length])


def answer_of(reply: str) -> str | None:
    """A reply without its thinking; None when the thinking never ended."""
    for opens, closes in THINKING_TAGS.items():
        _, closed, answer = reply.rpartition(closes)
        if answer.lstrip().startswith(opens):
            return None
        if closed:
            return answer.lstrip()
    return reply


def open_thinking(text: str) -> str:
    """The thinking tag that a text opens and does not close, if there is one."""
    return next((opens for opens, closes in THINKING_TAGS.items() if opens in text.rpartition(closes)[2]), "")
