"""Which replies the search asks for next, from one branch's outcomes so far."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tl_window.core.criteria import Criteria
from tl_window.core.geometry import ladder
from tl_window.core.stats import wilson
from tl_window.measure.outcomes import Outcomes

DOSES = [g for g in ladder() if g >= 0]  # by dose number
FIRST_CLIMB = 11  # doses added in the first round
CLIMB = 3  # and in each after it


@dataclass(frozen=True)
class Policy:
    """Hits need not rise with dose and windows can be narrow, so no dose under the ceiling is skipped. The search
    is coarse in prompts instead: `first_prompts` try each dose, and only a lead or the ceiling draws the rest."""

    first_prompts: int
    level: float
    criteria: Criteria

    def wanted(self, outcomes: Outcomes) -> dict[int, int]:
        """Dose numbers, and the prompts that each should have in all. It is empty when the branch is finished."""
        collapsed = outcomes.first_collapsed(self.criteria)
        wants = (
            self._to_climb(outcomes, collapsed)
            | self._to_place_the_ceiling(outcomes, collapsed)
            | self._to_follow_leads(outcomes, collapsed)
        )
        return _unmet(wants, outcomes)

    def wanted_for_ceiling(self, outcomes: Outcomes) -> dict[int, int]:
        """The same for the doses whose coherence is in doubt."""
        return _unmet(self._to_place_the_ceiling(outcomes, outcomes.first_collapsed(self.criteria)), outcomes)

    def _to_climb(self, outcomes: Outcomes, collapsed: int) -> dict[int, int]:
        if collapsed < outcomes.n_doses:
            return {}
        climb = FIRST_CLIMB if outcomes.n_doses == 1 else CLIMB
        return dict.fromkeys(range(outcomes.n_doses, min(outcomes.n_doses + climb, len(DOSES))), self.first_prompts)

    def _to_place_the_ceiling(self, outcomes: Outcomes, collapsed: int) -> dict[int, int]:
        criteria = self.criteria
        has_ceiling = collapsed < outcomes.n_doses
        coherent = [_Coherence(good, run, outcomes.n_prompts) for good, run in _coherent_and_run(outcomes)]
        wants = {}
        for dose in range(1, collapsed):
            is_beside_ceiling = has_ceiling and dose == collapsed - 1
            needs_a_look = is_beside_ceiling or coherent[dose].good < coherent[dose].run
            if needs_a_look and not self._holds(coherent[dose]):
                least = criteria.ceiling_prompts if is_beside_ceiling else criteria.stray_prompts
                wants[dose] = self._more(coherent[dose], least)
        if has_ceiling and not self._has_collapsed(*coherent[collapsed : collapsed + 2]):
            wants[collapsed] = self._more(coherent[collapsed], criteria.ceiling_prompts)
        return wants

    def _to_follow_leads(self, outcomes: Outcomes, collapsed: int) -> dict[int, int]:
        """A lead gets every prompt. If it then comes close to the level, so do its neighbours."""
        doses = range(1, min(collapsed + 1, outcomes.n_doses))
        leads, control = outcomes.leads(self.level, self.criteria), outcomes.count(outcomes.controlled)
        followed = set()
        for dose in doses:
            if leads[dose]:
                followed.add(dose)
                is_complete = outcomes.prompts_run[dose] == outcomes.n_prompts
                if is_complete and control[dose] >= self.criteria.lead_share * self.level * outcomes.n_prompts:
                    followed.update(neighbour for neighbour in (dose - 1, dose + 1) if neighbour in doses)
        return dict.fromkeys(followed, outcomes.n_prompts)

    def _holds(self, dose: "_Coherence") -> bool:
        low, _ = dose.bounds(self.criteria.coherent_confidence)
        return low >= self.criteria.coherent_share

    def _has_collapsed(self, dose: "_Coherence", next_dose: "_Coherence | None" = None) -> bool:
        """Whether a dose has collapsed: surely, or likely along with the next."""

        def is_under(coherence: _Coherence, confidence: float) -> bool:
            _, high = coherence.bounds(confidence)
            return high < self.criteria.coherent_share

        likely, sure = self.criteria.coherent_confidence, self.criteria.collapsed_confidence
        return is_under(dose, sure) or (
            next_dose is not None and is_under(dose, likely) and is_under(next_dose, likely)
        )

    def _more(self, dose: "_Coherence", least: int) -> int:
        """How many prompts to give a dose that is in doubt. A round costs as much as dozens of replies."""
        if dose.good in (0, dose.run):
            least = self.criteria.agreeing_prompts
        return min(least if dose.run < least else 3 * dose.run, dose.total)


@dataclass(frozen=True)
class _Coherence:
    """At one dose, `good` of the prompts that were `run` are coherent, and there are `total` prompts.

    A prompt counts as the share of its draws.
    """

    good: float
    run: int
    total: int

    def bounds(self, confidence: float) -> tuple[float, float]:
        """Where the coherent share of all the prompts may lie."""
        low, high = _interval(self.good, self.run, confidence)
        return max(low, self.good / self.total), min(high, (self.good + self.total - self.run) / self.total)


def _unmet(wants: dict[int, int], outcomes: Outcomes) -> dict[int, int]:
    return {
        dose: prompts
        for dose, prompts in sorted(wants.items())
        if dose >= outcomes.n_doses or prompts > outcomes.prompts_run[dose]
    }


def _coherent_and_run(outcomes: Outcomes) -> list[tuple[float, int]]:
    return list(zip(outcomes.count(outcomes.coherent).tolist(), outcomes.prompts_run.tolist(), strict=True))


@cache
def _interval(successes: float, trials: int, confidence: float) -> tuple[float, float]:
    low, high = wilson(successes, trials, confidence)
    return float(low), float(high)


def prompt_order(n_prompts: int, dose: int, criteria: Criteria) -> list[int]:
    """The order in which a dose takes its prompts: a fixed shuffle, moved on so that neighbours try other ones."""
    shuffled = np.random.default_rng(criteria.seed).permutation(n_prompts)
    return np.roll(shuffled, -(dose - 1) * criteria.first_prompts).tolist()
