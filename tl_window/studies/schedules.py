"""What happens when a dose is let go."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count
from tl_window.core.doses import Dose
from tl_window.core.stats import first_crossing
from tl_window.engine.rows import Row
from tl_window.measure.experiments import Lab, Trial, prefixes, rates, scored
from tl_window.model.subject import Subject
from tl_window.storage.result import Result
from tl_window.studies.onset import horizons_up_to


class Release(Result):
    """A row per `condition`: the `rate` of replies that are hit and coherent, and `rate_after`, the same with
    the detector reading only what follows the release. `tables["replies"]` has the text."""

    shown = ("condition", "n", "coherent", "rate", "rate_low", "rate_high", "rate_after")

    def summary(self) -> str:
        return f"{self.meta['target']} at g = {self.meta['g']:.2f}, released after {self.meta['after']} tokens"


class Durations(Result):
    """A row per dose `g`, dosing `duration` and readout horizon `tau`, both in tokens, with the `rate` of
    prompts that are hit and coherent."""

    def summary(self) -> str:
        points = [
            f"{'never' if np.isnan(p) else f'{p:.1f} tokens'} at g = {g:.2f}" for g, p in self.commitment.to_numpy()
        ]
        return f"{self.meta['target']} commits: {'; '.join(points)}"

    @property
    def commitment(self) -> pd.DataFrame:
        """Per dose, for how many tokens it must be held for the whole reply to reach the behaviour's level."""
        return self.tables["commitment"]


def release(subject: Subject, target: object, behavior: Behavior, g: float, after: int = 8) -> Release:
    """Dose at `g` budgets for `after` tokens, then hold, release or reverse the dose.

    The last condition forces the dosed opening on an undosed model. If that does as well as a release, the
    behaviour persists through its own text, and not through a state that the neuron left.
    """
    detect, found = behavior.need("detect"), subject.target(target)
    check_count("after", after)
    if after >= behavior.horizon:
        raise ValueError(f"A release after {after} tokens is not inside the horizon of {behavior.horizon}. Lower it.")
    lab, mode = Lab(subject, behavior), subject.mode_for(found)
    held, brief = Dose(found, g, mode), Dose(found, g, mode, stop=after)
    schedules = {
        "undosed": (),
        "held": (held,),
        "released": (brief,),
        "counter-driven": (brief, Dose(found, -g, mode, start=after)),
    }
    openings = subject.engine.rollout([Row(ids, subject.writes([held])) for ids in lab.ids], after)
    cases = [(name, Trial(i, doses)) for name, doses in schedules.items() for i in range(len(lab.ids))]
    cases += [("forced opening", Trial(i, (), tuple(opening.tokens))) for i, opening in enumerate(openings)]
    trials = [trial for _, trial in cases]
    replies = lab.table([{"condition": name} for name, _ in cases], trials, lab.run(trials))

    tails = [reply[len(head) :] for reply, head in zip(replies.reply, prefixes(replies, after), strict=True)]
    whole, later = (
        rates(r, ["condition"], subject.criteria.confidence)
        for r in (replies, scored(replies.assign(reply=tails), detect, ["condition"]))
    )
    table = whole.assign(rate_after=later.rate, rate_after_low=later.rate_low, rate_after_high=later.rate_high)
    return Release(table, lab.settings("release", target=str(found), g=g, after=after), replies=replies)


def durations(
    subject: Subject,
    target: object,
    behavior: Behavior,
    g: Any,
    held: Sequence[int] | None = None,
    horizons: Sequence[int] | None = None,
) -> Durations:
    """Control against dose (`g`, one or many, in budgets), the tokens it is `held` for, and the readout horizon."""
    detect, found, horizon = behavior.need("detect"), subject.target(target), behavior.horizon
    held = sorted(set(held or {0, horizon, *(2**n for n in range(horizon.bit_length()))}))
    taus, lab = horizons_up_to(horizon, horizons), Lab(subject, behavior)
    # Duration 0 is no dose at all; any other includes the prompt.
    schedule = [
        ({"g": float(x), "duration": n}, [Dose(found, float(x), subject.mode_for(found), stop=n)][:n])
        for x in np.ravel(g)
        for n in held
    ]
    replies, by = lab.conditions(schedule), ["g", "duration"]
    cut = pd.concat([scored(replies.assign(reply=prefixes(replies, tau), tau=tau), detect, by) for tau in taus])
    whole = rates(replies, by, subject.criteria.confidence).groupby("g").rate
    points = [(dose, float(first_crossing(held, rate, behavior.level))) for dose, rate in whole]
    return Durations(
        rates(cut, [*by, "tau"], subject.criteria.confidence),
        lab.settings("durations", target=str(found)),
        commitment=pd.DataFrame(points, columns=["g", "commitment"]),
        replies=replies,
    )
