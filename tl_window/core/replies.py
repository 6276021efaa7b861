"""What a model says to a prompt: the fact from which every score is derived."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from jaxtyping import Float
from torch import Tensor

Tokens = tuple[int, ...]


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

    `cosine` is the residual's mean cosine with the dosed write. A reply known only as text has no tokens.
    """

    text: str
    stop: StopReason = StopReason.END
    tokens: Tokens = ()
    cuts: tuple[int, ...] = ()
    cosine: float = math.nan
    undosed: UndosedResiduals | None = field(default=None, compare=False, repr=False)


def answer_of(reply: str) -> str | None:
    """A reply without its thinking; None when the thinking never ended."""
    _, closed, answer = reply.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return None
    return answer.lstrip() if closed else answer


def ends_in_loop(tokens: list[int], length: int) -> bool:
    """Whether the last `length` tokens or more are one loop, of at least three turns."""
    for period in range(1, len(tokens) // 3 + 1):
        span = max(length, 3 * period)
        might_loop = span <= len(tokens) and tokens[-1] == tokens[-1 - period]
        if might_loop and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False
