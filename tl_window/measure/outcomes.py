"""One branch's scores as arrays `[dose prompt draw]`. The search and the verdicts both read these."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from tl_window.core.criteria import Criteria
from tl_window.core.settings import BehaviorSettings
from tl_window.core.stats import Flags, Floats, Ints

ReplyFlags = Bool[np.ndarray, "dose prompt draw"]


@dataclass(frozen=True)
class Outcomes:
    """Dose 0 is the undosed model, and the others follow outward. `hit` and `coherent` are False wherever no reply
    `was_run`. Every count is in prompts, each of which stands for the mean of its draws."""

    was_run: ReplyFlags
    hit: ReplyFlags
    coherent: ReplyFlags

    @classmethod
    def of_replies(
        cls, n_prompts: int, *, dose: ArrayLike, prompt: ArrayLike, draw: ArrayLike, hit: ArrayLike, coherent: ArrayLike
    ) -> "Outcomes":
        """From each reply's place and scores. Every dose up to the highest must have a reply."""
        doses, prompts, draws = (np.asarray(numbers, int) for numbers in (dose, prompt, draw))

        def spread(flags: ArrayLike) -> Flags:
            array = np.zeros((doses.max() + 1, n_prompts, draws.max() + 1), bool)
            array[doses, prompts, draws] = flags
            return array

        return cls(was_run=spread(True), hit=spread(hit), coherent=spread(coherent))

    @property
    def n_doses(self) -> int:
        return self.was_run.shape[0]

    @property
    def n_prompts(self) -> int:
        return self.was_run.shape[1]

    @cached_property
    def controlled(self) -> ReplyFlags:
        return self.hit & self.coherent

    @cached_property
    def prompts_run(self) -> Ints:
        """`[dose]`: how many prompts have a reply."""
        return self.was_run.any(-1).sum(-1)

    def shares(self, flags: ReplyFlags) -> Floats:
        """`[dose prompt]`: the share of a prompt's draws that have the flag; NaN where it was not run."""
        draws = self.was_run.sum(-1)
        return np.where(draws > 0, flags.sum(-1) / np.maximum(draws, 1), np.nan)

    def count(self, flags: ReplyFlags) -> Floats:
        """`[dose]`: how many prompts have the flag."""
        return np.nansum(self.shares(flags), -1)

    def rate(self, flags: ReplyFlags) -> Floats:
        """`[dose]`: the share that has the flag, of the prompts that were run."""
        return self.count(flags) / self.prompts_run

    def first_collapsed(self, criteria: Criteria) -> int:
        """The first dose at which the text has collapsed, or `n_doses` if there is none."""
        collapsed = self.rate(self.coherent) < criteria.coherent_share
        return int(collapsed.argmax()) if collapsed.any() else self.n_doses

    def leads(self, level: float, criteria: Criteria) -> Flags:
        """`[dose]`: where a reply gives reason to run the other prompts too."""
        controlled = self.controlled.max(-1)
        undosed = controlled[0]
        # A prompt that hits undosed is no news, unless so many do that one more could open the window.
        if undosed.sum() < criteria.lead_share * level * self.n_prompts:
            controlled = controlled & ~undosed
        return controlled.max(-1)

    def lowest_control(self) -> Floats:
        """`[dose]`: the share of all prompts that are hit and coherent, if none of those that were not run is."""
        return self.count(self.controlled) / self.n_prompts

    def likely_control(self, level: float, criteria: Criteria) -> Floats:
        """`[dose]`: the same if the prompts that were not run are like the others where there is a lead, and miss
        where there is none."""
        return np.where(self.leads(level, criteria), self.rate(self.controlled), self.lowest_control())


def first_prompts(behavior: BehaviorSettings, n_prompts: int, criteria: Criteria) -> int:
    """How many prompts must try a dose before their misses say that it shows nothing."""
    if behavior.group_detector:
        return n_prompts
    at_this_level = round(criteria.first_prompts * 0.5 / behavior.level)  # at a low level, hits are harder to meet
    return min(max(criteria.first_prompts, at_this_level), n_prompts)
