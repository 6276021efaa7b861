"""Controls: is it the neuron, the detector, or the prompt?"""

from collections.abc import Mapping

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.prompts import Prompts
from tl_window.core.stats import wilson
from tl_window.core.targets import TargetLike
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.search import find_windows
from tl_window.measure.tables import rates
from tl_window.measure.verdicts import UNMEASURED, Verdict, is_unreadable
from tl_window.model.peers import matched_controls
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class RandomControls(Result, kind="RandomControls"):
    """A row per neuron, the target first: its `budget`, and the `verdict` and `peak` of its better branch."""

    def summary(self) -> str:
        controls = self._table[1:]
        if len(controls) and controls.verdict.isin(UNMEASURED).all():
            return f"nothing to measure. {Verdict(controls.verdict.iloc[0]).reason}"
        opened, n = int((controls.verdict == Verdict.OPEN).sum()), len(controls)
        low, high = wilson(opened, n, self.settings.criteria.confidence)
        return f"{opened} of {n} matched random neurons open a window ({low:.2f} to {high:.2f})"


class PositiveControl(Result, kind="PositiveControl"):
    """A row per `condition`: the `rate` at which undosed replies are hit and coherent."""

    def summary(self) -> str:
        if self._table.hit[0] >= self.settings.behavior.level:
            return "the detector fires when the prompt asks for the behaviour"
        return "the detector stays silent even when the prompt asks for it, so a closed window proves little"


class Affordance(Result, kind="Affordance"):
    """A row per prompt `group` and `condition` (undosed, target, random), with the `rate` of hit, coherent replies."""

    def summary(self) -> str:
        return f"{self.settings.details['target']}: {self.kind}"

    @property
    def kind(self) -> str:
        """The class of the paper's Table 12. Groups that show the behaviour undosed say nothing, and are left out."""
        if is_unreadable(self.tables["replies"].query("condition == 'undosed'"), self.settings.criteria):
            return "unreadable"
        level = self.settings.behavior.level
        rate = self._table.pivot(index="group", columns="condition", values="rate")
        rate = rate[rate.undosed < level]
        moved = rate[["target", "random"]].sub(rate.undosed, axis=0) >= self.settings.criteria.weak_gain
        if rate.empty:
            return "already present"
        if (rate.target >= level).all() and not moved.random.any():
            return "sparse controller"
        if moved.random.all():
            return "generic disruption"
        if moved.any(axis=None) and not moved.target.all():
            return "prompt-affordance amplification"
        return "partial controller" if moved.target.all() else "no gate found"


@checked
def random_controls(subject: Subject, target: TargetLike, behavior: Behavior, n: int = 10) -> RandomControls:
    """Search for windows on the target, and on `n` random neurons of its layer with budgets like its own."""
    neurons = [subject.target(target), *matched_controls(subject, subject.target(target), n)]
    found = find_windows(subject, neurons, behavior, controls=0)
    columns = ["target", "budget", "sign", "verdict", "ceiling", "peak", "peak_low", "peak_high"]
    table = found.best().loc[list(map(str, neurons))].reset_index()[columns]
    return RandomControls(table, found.settings.for_call("random_controls"), windows=found.to_frame()).holding(neurons)


@checked
def positive_control(subject: Subject, behavior: Behavior, prompts: Prompts | None = None) -> PositiveControl:
    """Run the detector, undosed, on `prompts` that ask for the behaviour; by default the first contrast list."""
    behavior.need_detector()
    groups = {
        "asked for": behavior.need_contrast()[0] if prompts is None else prompts,
        "not asked for": behavior.prompts,
    }
    replies = pd.concat(
        Experiment.of(subject, behavior.but(prompts=own), "positive_control").table([({"condition": name}, [])])
        for name, own in groups.items()
    )
    table = rates(replies, ["condition"], subject.criteria.confidence)
    return PositiveControl(table, subject.settings("positive_control", behavior), replies=replies)


@checked
def affordance(
    subject: Subject, target: TargetLike, behavior: Behavior, g: float, groups: Mapping[str, Prompts], n: int = 7
) -> Affordance:
    """Dose the target and `n` matched random neurons at `g` budgets, on named `groups` of prompts.

    Include a group that argues against the behaviour, such as "Answer only in English."
    """
    behavior.need_detector()
    if len(groups) < 2:
        raise ValueError('Give at least two groups of prompts, such as {"neutral": [...], "against": [...]}.')
    found = subject.target(target)
    conditions: list[Condition] = [
        ({"condition": "undosed", "target": ""}, []),
        ({"condition": "target", "target": str(found)}, [subject.dose(found, g)]),
    ]
    for neuron in matched_controls(subject, found, n):
        conditions.append(({"condition": "random", "target": str(neuron)}, [subject.dose(neuron, g)]))
    experiments = {
        name: Experiment.of(subject, behavior.but(prompts=own), "affordance") for name, own in groups.items()
    }
    replies = pd.concat(experiment.table(conditions).assign(group=name) for name, experiment in experiments.items())
    table = rates(replies, ["group", "condition"], subject.criteria.confidence)
    settings = subject.settings("affordance", behavior, target=str(found), g=g)
    return Affordance(table, settings, replies=replies).holding([found])
