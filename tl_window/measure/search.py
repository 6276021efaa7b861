"""Find windows while running only the replies that decide an edge."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import numpy as np

from tl_window.behaviors.behavior import Behavior, GroupDetector
from tl_window.core.checks import check_rows
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Target
from tl_window.core.geometry import ladder
from tl_window.core.stats import wilson
from tl_window.measure.experiments import Lab, controlled
from tl_window.measure.sweeps import Cell, Sweeper, checked_targets, name_targets, sweeping
from tl_window.measure.verdicts import Windows, baseline_fault, windows
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

Side = tuple[Target, int]  # a branch, as its target and sign
RUNGS = [g for g in ladder() if g > 0]
SCOUTS = 3  # prompts that try a rung first; each rung takes the next three
FIRST_CLIMB, CLIMB = 11, 3  # rungs added in the first round, and in each after it
AT_CEILING, AT_STRAY = 12, 5  # prompts for a rung whose scouts disagree: beside the ceiling, and below it
LIKELY, SURE = 0.8, 0.95  # the confidence with which a rung is called coherent, and collapsed: that ends its branch


@dataclass
class Rung:
    """What is known at one dose: for each prompt that was run, whether its reply was coherent, and a hit too."""

    coherent: dict[int, bool] = field(default_factory=dict)
    controlled: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Policy:
    """Decides, from one branch's rungs so far, how many prompts each rung should have.

    Hits need not rise with dose and windows can be narrow, so no rung under the ceiling is skipped. The search
    is coarse in prompts instead: a few scouts try each rung, and only a hit or the ceiling draws the rest.
    """

    prompts: int
    scouts: int
    level: float
    baseline_hits: frozenset[int]
    criteria: Criteria

    def wanted(self, rungs: Sequence[Rung]) -> dict[int, int]:
        """Rung numbers, and the prompts that they should have in all. It is empty when the branch is finished."""
        ceiling = next((i for i, rung in enumerate(rungs) if self._collapsed(rung)), len(rungs))
        wants: dict[int, int] = {}
        if ceiling == len(rungs):
            top = min(len(rungs) + (CLIMB if rungs else FIRST_CLIMB), len(RUNGS))
            wants |= dict.fromkeys(range(len(rungs), top), self.scouts)
        for i, rung in enumerate(rungs[:ceiling]):
            last = i == ceiling - 1 and ceiling < len(rungs)
            if (last or not all(rung.coherent.values())) and not self._holds(rung):
                wants[i] = self._more(rung, AT_CEILING if last else AT_STRAY)
        if ceiling < len(rungs) and not self._fails(rungs[ceiling:]):
            wants[ceiling] = self._more(rungs[ceiling], AT_CEILING)
        for i, rung in enumerate(rungs[: ceiling + 1]):
            if self._is_lead(rung):
                wants[i] = self.prompts
                if len(rung.coherent) == self.prompts and len(rung.controlled) >= self.level * self.prompts / 2:
                    wants |= {j: self.prompts for j in (i - 1, i + 1) if 0 <= j <= min(ceiling, len(rungs) - 1)}
        return {i: n for i, n in wants.items() if i >= len(rungs) or n > len(rungs[i].coherent)}

    def _collapsed(self, rung: Rung) -> bool:
        return sum(rung.coherent.values()) < self.criteria.coherent_share * len(rung.coherent)

    def _is_lead(self, rung: Rung) -> bool:
        # A prompt that hits undosed is no news, unless so many do that one more could open the window.
        few = len(self.baseline_hits) < self.level * self.prompts / 2
        return bool(rung.controlled - self.baseline_hits if few else rung.controlled)

    def _holds(self, rung: Rung) -> bool:
        return self._bounds(rung, LIKELY)[0] >= self.criteria.coherent_share

    def _fails(self, rungs: Sequence[Rung]) -> bool:
        """Whether the first of these rungs has collapsed: surely, or likely along with the next."""
        share = self.criteria.coherent_share
        likely = [self._bounds(rung, LIKELY)[1] < share for rung in rungs[:2]]
        return self._bounds(rungs[0], SURE)[1] < share or likely == [True, True]

    def _bounds(self, rung: Rung, confidence: float) -> tuple[float, float]:
        """Where the rung's coherent share of all the prompts may lie."""
        good, run = sum(rung.coherent.values()), len(rung.coherent)
        low, high = _interval(good, run, confidence)
        return max(low, good / self.prompts), min(high, (good + self.prompts - run) / self.prompts)

    def _more(self, rung: Rung, least: int) -> int:
        """How many prompts to give a rung that is in doubt. A round costs as much as dozens of replies."""
        run = len(rung.coherent)
        if len(set(rung.coherent.values())) == 1:
            least = 4  # four that agree are sure
        return min(least if run < least else 3 * run, self.prompts)


@cache
def _interval(successes: int, trials: int, confidence: float) -> tuple[float, float]:
    low, high = wilson(successes, trials, confidence)
    return float(low), float(high)


def prompt_order(prompts: int, rung: int, seed: int) -> list[int]:
    """The order in which a rung takes its prompts: a fixed shuffle, moved on so that neighbours try other ones."""
    return np.roll(np.random.default_rng(seed).permutation(prompts), -rung * SCOUTS).tolist()


def search(
    sweeper: Sweeper, wanted: Iterable[Side], when_open: Callable[[Side], Iterable[Side]] = lambda side: ()
) -> None:
    """Measure what is needed to place the edges of each (target, sign), all of them in the same batches.

    `when_open` names more branches to take up as soon as one looks open, so that they share its last rounds.
    """
    behavior, criteria = sweeper.lab.behavior, sweeper.lab.subject.criteria
    n, detect = len(behavior.prompts), behavior.detect
    baseline = sweeper.undosed()
    if baseline_fault(baseline, behavior.level, criteria, detected=detect is not None):
        return
    # A group detector needs its whole group. At a low level, more scouts are needed to meet a hit.
    # With no detector there is only the ceiling to find, and one will do.
    scouts = max(SCOUTS, round(SCOUTS * 0.5 / behavior.level)) if detect else 1
    scouts = n if isinstance(detect, GroupDetector) else min(n, scouts)
    policy = Policy(n, scouts, behavior.level, frozenset(baseline.prompt_index[controlled(baseline)]), criteria)
    orders = [prompt_order(n, rung, criteria.seed) for rung in range(len(RUNGS))]
    live: dict[Side, list[Rung]] = {side: [] for side in wanted}
    unopened = list(live)

    for number in count(1):
        for side in [s for s in unopened if any(len(rung.controlled) >= behavior.level * n for rung in live[s])]:
            unopened.remove(side)
            live = {follower: [] for follower in when_open(side)} | live
        jobs = []
        for (target, sign), rungs in live.items():
            for i, total in sorted(policy.wanted(rungs).items()):
                rungs += [Rung()] * (i == len(rungs))
                jobs.append(
                    (rungs[i], [Cell(target, sign * RUNGS[i], p) for p in orders[i][len(rungs[i].coherent) : total]])
                )
        if not jobs:
            return
        cells = [cell for _, own in jobs for cell in own]
        outcomes = zip(sweeper.measure(cells, f"search, round {number}"), sweeper.hits(cells), strict=True)
        for rung, own in jobs:
            for cell, (record, hit) in zip(own, outcomes, strict=False):
                rung.coherent[cell.prompt] = bool(record["coherent"])
                if hit and record["coherent"]:
                    rung.controlled.add(cell.prompt)


def both_signs(targets: Iterable[Target]) -> list[Side]:
    return [(target, sign) for target in targets for sign in (1, -1)]


def find_windows(
    subject: Subject,
    targets: object,
    behavior: Behavior,
    *,
    mode: str | None = None,
    gate: Gate = "default",
    start: int | None = None,
    out: PathLike | None = None,
) -> Windows:
    """The windows of `tw.windows(tw.sweep(...))`, from about a quarter of its replies.

    By default a neuron is injected, or dosed through its activation where a norm follows the MLP.
    """
    behavior.need("detect")
    found = checked_targets(subject, targets, mode, start)
    check_rows(2 * len(found) * len(RUNGS) * len(behavior.prompts))
    lab = Lab(subject, behavior, gate, give_up=True)
    meta = lab.settings("find_windows", targets=name_targets(found), mode=mode, start=start)
    with sweeping(lab, meta, out) as sweeper:
        search(sweeper, both_signs(found))
        result = windows(sweeper.result(found, meta))
        if sweeper.journal.folder:
            result.save(sweeper.journal.folder / "windows.parquet")
    return result
