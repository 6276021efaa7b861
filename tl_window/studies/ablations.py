"""Is a neuron necessary? Silence it where the behaviour shows by itself."""

from collections.abc import Sequence

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.doses import Pin
from tl_window.core.prompts import Prompts
from tl_window.core.targets import Neuron, Targets, neurons_only
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.tables import rates
from tl_window.measure.verdicts import is_unreadable
from tl_window.model.peers import matched_neurons
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.result import Result


class Ablation(Result, kind="Ablation"):
    """A row per `condition` (intact, ablated, and each random control), with the `target` held at 0 and the `rate` of
    hit, coherent replies. `tables["replies"]` has the text."""

    shown = ("condition", "target", "n", "coherent", "rate", "rate_low", "rate_high")

    def summary(self) -> str:
        intact, ablated, *controls = self._table.rate
        if is_unreadable(self.tables["replies"].query("condition == 'intact'"), self.settings.criteria):
            return "nothing to measure: the detector gave None for most of the intact model's replies"
        if intact < self.settings.behavior.level:
            return f"the intact model's rate is only {intact:.2f}. Pass prompts= on which it shows the behaviour"
        text = f"without {self._table.target[1]}, the rate goes from {intact:.2f} to {ablated:.2f}"
        return f"{text}; without random neurons, to {min(controls):.2f} at the lowest" if controls else text


@checked
def ablate(
    subject: Subject,
    neurons: Targets,
    behavior: Behavior,
    controls: int = 4,
    *,
    prompts: Prompts | None = None,
    gate: Gate = "default",
) -> Ablation:
    """Hold a neuron's activation at 0 at every token, or those of several at once, beside the intact model.

    The `prompts` are ones that show the behaviour undosed; by default the first contrast list. Each of the `controls`
    silences as many random neurons, of the same layers and like budgets.
    """
    behavior.need_detector()
    check_count("controls", controls, least=0)
    refusal = "A direction has no activation to hold at 0. Name neurons, or dose the direction on its other sign."
    chosen = neurons_only(subject.targets(neurons), refusal)
    if prompts is None and behavior.contrast is None:
        raise ValueError("An ablation needs prompts that show the behaviour undosed. Pass prompts=, or add a contrast.")
    showing = behavior.but(prompts=behavior.need_contrast()[0] if prompts is None else prompts)

    conditions: list[Condition] = [({"condition": "intact", "target": "intact"}, []), _silencing("ablated", chosen)]
    conditions += [_silencing("random", own) for own in _matched_sets(subject, chosen, controls)]
    experiment = Experiment.of(subject, showing, "ablate", gate, controls=controls)
    replies = experiment.table(conditions)
    table = rates(replies, ["condition", "target"], subject.criteria.confidence)
    return Ablation(table, experiment.settings, replies=replies)


def _silencing(condition: str, neurons: Sequence[Neuron]) -> Condition:
    return {"condition": condition, "target": " + ".join(map(str, neurons))}, [Pin(neuron, 0) for neuron in neurons]


def _matched_sets(subject: Subject, neurons: Sequence[Neuron], n: int) -> list[tuple[Neuron, ...]]:
    """Up to `n` sets with a match for each neuron. No neuron is in two."""
    if n == 0:
        return []
    taken, matches = list(neurons), []
    for neuron in neurons:
        matches.append(matched_neurons(subject, neuron, n, avoid=taken))
        taken += matches[-1]
    return list(zip(*matches, strict=False))
