"""What happens when a dose is let go."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.doses import as_floats
from tl_window.core.stats import first_crossing
from tl_window.core.targets import TargetLike
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.requests import Request, generate_replies
from tl_window.measure.tables import prefixes, rates, reply_table, with_texts
from tl_window.measure.verdicts import is_unreadable
from tl_window.model.subject import Subject
from tl_window.scoring.detectors import DetectorScorer
from tl_window.storage.result import Result
from tl_window.studies.onset import horizons_up_to


class Release(Result, kind="Release"):
    """A row per `condition`: the `rate` of replies that are hit and coherent, and `rate_after`, the same with
    the detector reading only what follows the release. `tables["replies"]` has the text."""

    shown = ("condition", "n", "coherent", "rate", "rate_low", "rate_high", "rate_after")

    def summary(self) -> str:
        return "{target} at g = {g:.2f}, released after {after} tokens".format_map(self.settings.details)


class Durations(Result, kind="Durations"):
    """A row per dose `g`, dosing `duration` and readout horizon `tau`, both in tokens, with the `rate` of
    prompts that are hit and coherent."""

    def summary(self) -> str:
        if is_unreadable(self.tables["replies"], self.settings.criteria):
            return "nothing to measure: the detector gave None for most replies"
        longest = self._table.duration.max()
        unreached = "never" if longest >= self.settings.behavior.horizon else f"not within {longest} tokens"
        points = []
        for row in self.commitment.itertuples():
            when = unreached if np.isnan(row.commitment) else f"{row.commitment:.1f} tokens"
            points.append(f"{when} at g = {row.g:.2f}")
        return f"{self.settings.details['target']} commits: {'; '.join(points)}"

    @property
    def commitment(self) -> pd.DataFrame:
        """Per dose, for how many tokens it must be held for the whole reply to reach the behaviour's level.

        It is interpolated between the two durations `commitment_low` and `commitment_high`.
        """
        return self.tables["commitment"]


@checked
def release(subject: Subject, target: TargetLike, behavior: Behavior, g: float, after: int = 8) -> Release:
    """Dose at `g` budgets for `after` tokens, then hold, release or reverse the dose.

    The last condition forces the dosed opening on an undosed model. If that does as well as a release, the
    behaviour persists through its own text, and not through a state that the neuron left.
    """
    behavior.need_detector()
    found = subject.target(target)
    check_count("after", after)
    if after >= behavior.horizon:
        raise ValueError(f"A release after {after} tokens is not inside the horizon of {behavior.horizon}. Lower it.")
    experiment = Experiment.of(subject, behavior, "release", target=str(found), g=g, after=after)
    detector = DetectorScorer(experiment.behavior.need_detector())
    held = experiment.on_every_prompt(subject.dose(found, g))
    brief = subject.dose(found, g, stop=after)
    openings = generate_replies(subject, experiment.prompt_ids, held, after)
    conditions = {
        "undosed": experiment.on_every_prompt(),
        "held": held,
        "released": experiment.on_every_prompt(brief),
        "counter-driven": experiment.on_every_prompt(brief, subject.dose(found, -g, start=after)),
        "forced opening": [Request(prompt, opening=reply.tokens) for prompt, reply in enumerate(openings)],
    }
    scored = experiment.run([request for own in conditions.values() for request in own], "generating")
    labels = pd.DataFrame({"condition": [name for name, own in conditions.items() for _ in own]})
    replies = reply_table(scored, behavior.prompts, labels)

    tails = pd.Series([reply[len(head) :] for reply, head in zip(replies.reply, prefixes(replies, after), strict=True)])
    whole = rates(replies, ["condition"], subject.criteria.confidence)
    later = rates(with_texts(replies, tails, detector, ["condition"]), ["condition"], subject.criteria.confidence)
    table = whole.assign(rate_after=later.rate, rate_after_low=later.rate_low, rate_after_high=later.rate_high)
    return Release(table, experiment.settings, replies=replies).holding([found])


@checked
def durations(
    subject: Subject,
    target: TargetLike,
    behavior: Behavior,
    g: ArrayLike,
    held: Sequence[int] | None = None,
    horizons: Sequence[int] | None = None,
) -> Durations:
    """Control against dose (`g`, one or many, in budgets), the tokens it is `held` for, and the readout horizon."""
    behavior.need_detector()
    found = subject.target(target)
    powers_of_two = [2**n for n in range(behavior.horizon.bit_length())]
    held = sorted(set(held or [0, *powers_of_two, behavior.horizon]))
    lengths = horizons_up_to(behavior.horizon, horizons)
    experiment = Experiment.of(subject, behavior, "durations", target=str(found))
    detector = DetectorScorer(experiment.behavior.need_detector())

    conditions: list[Condition] = []
    for size, tokens in product(as_floats(g), held):
        # Duration 0 is no dose at all; any other includes the prompt.
        doses = [subject.dose(found, size, stop=tokens)] if tokens > 0 else []
        conditions.append(({"g": size, "duration": tokens}, doses))
    replies = experiment.table(conditions)

    by, confidence = ["g", "duration"], subject.criteria.confidence
    cut = pd.concat(with_texts(replies, prefixes(replies, n), detector, by).assign(tau=n) for n in lengths)
    whole = rates(replies, by, confidence).groupby("g").rate
    points = []
    for size, rate in whole:
        needed = float(first_crossing(held, rate, behavior.level))
        low = max((tokens for tokens in held if tokens < needed), default=np.nan if np.isnan(needed) else 0)
        points.append((size, needed, low, min((tokens for tokens in held if tokens >= needed), default=np.nan)))
    return Durations(
        rates(cut, [*by, "tau"], confidence),
        experiment.settings,
        commitment=pd.DataFrame(points, columns=["g", "commitment", "commitment_low", "commitment_high"]),
        replies=replies,
    ).holding([found])
