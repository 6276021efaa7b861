"""How a reply's tokens are chosen."""

import math
from dataclasses import dataclass
from numbers import Real

from tl_window.core.checks import check_count, check_share
from tl_window.core.wording import worded


@dataclass(frozen=True)
class Sampling:
    """Each prompt gets `samples` draws at a `temperature`, from the likeliest tokens that together have `top_p`.

    A draw's random numbers follow from the `seed`, its prompt and its number alone.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    samples: int = 1
    seed: int = 0

    @classmethod
    def of(cls, temperature: float, top_p: float, samples: int, seed: int) -> "Sampling":
        """From a user's arguments, checked."""
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise ValueError(f"The temperature is {temperature!r}. Give 0 for greedy replies, or a number above 0.")
        check_share("top_p", top_p)
        check_count("samples", samples)
        check_count("seed", seed, least=0)
        if temperature == 0 and samples > 1:
            remedy = worded("temperature=1", "--temperature 1")
            raise ValueError(f"At temperature 0 all {samples} samples are the same greedy reply. Add {remedy}.")
        return cls(float(temperature), float(top_p), int(samples), int(seed)) if temperature else GREEDY

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def key(self) -> str:
        """What decides a draw, besides its prompt, doses and number; empty for greedy replies."""
        return "" if self.is_greedy else f"temperature {self.temperature}, top_p {self.top_p}, seed {self.seed}"


GREEDY = Sampling()
