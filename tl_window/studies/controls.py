"""Controls: is it the neuron, the detector, or the prompt?"""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.doses import Dose
from tl_window.core.geometry import drive
from tl_window.core.stats import wilson
from tl_window.measure.experiments import Lab, rates, scored
from tl_window.measure.search import find_windows
from tl_window.measure.sweeps import Sweep
from tl_window.measure.verdicts import Verdict
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class RandomControls(Result):
    """A row per neuron, the target first: its `budget`, and the `verdict` and `peak` of its better branch."""

    def summary(self) -> str:
        opened, n = int((self._table.verdict[1:] == Verdict.OPEN).sum()), len(self) - 1
        low, high = wilson(opened, n, self.meta["criteria"]["confidence"])
        return f"{opened} of {n} matched random neurons open a window ({low:.2f} to {high:.2f})"


class PositiveControl(Result):
    """A row per `condition`: the `rate` at which undosed replies are hit and coherent."""

    def summary(self) -> str:
        fires = self._table.hit[0] >= self.meta["behavior"]["level"]
        return (
            "the detector fires when the prompt asks for the behaviour"
            if fires
            else ("the detector stays silent even when the prompt asks for it, so a closed window proves little")
        )


class Affordance(Result):
    """A row per prompt `group` and `condition` (undosed, target, random), with the `rate` of hit, coherent replies."""

    def summary(self) -> str:
        return f"{self.meta['target']}: {self.kind}"

    @property
    def kind(self) -> str:
        """The class of the paper's Table 12. Groups that show the behaviour undosed say nothing, and are left out."""
        level = self.meta["behavior"]["level"]
        rate = self._table.pivot(index="group", columns="condition", values="rate")
        rate = rate[rate.undosed < level]
        moved = rate[["target", "random"]].sub(rate.undosed, axis=0) >= self.meta["criteria"]["weak_gain"]
        if rate.empty:
            return "already present"
        if (rate.target >= level).all() and not moved.random.any():
            return "sparse controller"
        if moved.random.all():
            return "generic disruption"
        if moved.any(axis=None) and not moved.target.all():
            return "prompt-affordance amplification"
        return "partial controller" if moved.target.all() else "no gate found"


class Capability(Result):
    """Per target and dose: the share `hit` (leverage), and the `rate` that is also coherent and capable (reach)."""

    def summary(self) -> str:
        return f"the behaviour outruns capability by at most {(self._table.hit - self._table.rate).max():.2f}"


def random_controls(subject: Subject, target: object, behavior: Behavior, n: int = 10) -> RandomControls:
    """Search for windows on the target, and on `n` random neurons of its layer with budgets like its own."""
    neurons = [subject.target(target), *subject.matched_neurons(target, n)]
    found = find_windows(subject, neurons, behavior)
    columns = ["target", "budget", "sign", "verdict", "ceiling", "peak", "peak_low", "peak_high"]
    table = found.best().loc[list(map(str, neurons))].reset_index()[columns]
    return RandomControls(table, found.meta | {"call": "random_controls"}, windows=found.to_frame())


def positive_control(subject: Subject, behavior: Behavior, prompts: object = None) -> PositiveControl:
    """Run the detector, undosed, on `prompts` that ask for the behaviour; by default the first contrast list."""
    behavior.need("detect")
    groups = {"asked for": prompts or behavior.need("contrast")[0], "not asked for": behavior.prompts}
    replies = pd.concat(
        [
            Lab(subject, behavior.but(prompts=own)).conditions([({"condition": name}, [])])
            for name, own in groups.items()
        ]
    )
    return PositiveControl(
        rates(replies, ["condition"], subject.criteria.confidence), subject.settings(behavior), replies=replies
    )


def affordance(
    subject: Subject, target: object, behavior: Behavior, g: float, groups: Mapping[str, Any], n: int = 7
) -> Affordance:
    """Dose the target and `n` matched random neurons at `g` budgets, on named `groups` of prompts.

    Include a group that argues against the behaviour, such as "Answer only in English."
    """
    behavior.need("detect")
    if len(groups) < 2:
        raise ValueError('Give at least two groups of prompts, such as {"neutral": [...], "against": [...]}.')
    found = subject.target(target)
    dosed = [("target", found), *(("random", neuron) for neuron in subject.matched_neurons(found, n))]
    conditions: list[tuple[dict[str, str], list[Dose]]] = [({"condition": "undosed", "target": ""}, [])]
    conditions += [({"condition": role, "target": str(t)}, [Dose(t, g, subject.mode_for(t))]) for role, t in dosed]
    labs = {name: Lab(subject, behavior.but(prompts=prompts)) for name, prompts in groups.items()}
    replies = pd.concat([lab.conditions(conditions).assign(group=name) for name, lab in labs.items()])
    table = rates(replies, ["group", "condition"], subject.criteria.confidence)
    return Affordance(table, subject.settings(behavior, target=str(found), g=g), replies=replies)


def capability(sweep: Sweep, capable: Callable[..., Any] | None = None) -> Capability:
    """Set the raw behaviour against replies that are also coherent and, by `capable(prompt, reply)`, do the task."""
    table = sweep.to_frame()
    if capable is not None:
        table["coherent"] &= scored(table, capable, ["target", "g"]).hit
    found = rates(table, ["target", "g"], sweep.meta["criteria"]["confidence"]).rename(columns={"coherent": "capable"})
    found.insert(2, "cosine", drive(found.g))
    return Capability(found, sweep.meta)
