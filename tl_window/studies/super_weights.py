"""The one weight that sets the size of the residual, and what happens without it."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.questions import QUESTIONS
from tl_window.core.arguments import checked
from tl_window.core.stats import wilson
from tl_window.core.targets import Neuron
from tl_window.engine import Row, Site
from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import ScoredReply, generate_replies
from tl_window.measure.tables import rates, reply_table
from tl_window.model.activations import values_at
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class SuperWeight(Result, kind="SuperWeight"):
    """A row per `condition` (intact, ablated), with the share of replies that are `coherent`.

    `meta` names the weight, and its dimension's share of the residual's squared norm at the first token
    (`first_token_share`) and at reply positions (`reply_share`).
    """

    shown = ("condition", "n", "coherent", "rate", "sample")

    def summary(self) -> str:
        return (
            "{neuron} into dimension {dimension}, which holds {first_token_share:.0%} of the squared norm at the first "
            "token and {reply_share:.0%} in replies".format_map(self.settings.details)
        )


class _Weight(NamedTuple):
    """An entry of a down-projection, and the `size` of what it writes at the first token."""

    size: float
    layer: int
    neuron: int
    dimension: int


@checked
def super_weight(subject: Subject, behavior: Behavior | None = None) -> SuperWeight:
    """Find the down-projection entry that writes most at the first token, and generate without it.

    The ablation is made by hooks, so the weights are never changed. The intact model judges coherence.
    """
    experiment = Experiment.of(subject, behavior or Behavior(QUESTIONS, name="generic"), "super_weight")
    first_token = Row(subject.generic[0].prompt[:1])
    weight = _largest_weight(subject, first_token)

    requests = experiment.on_every_prompt()
    # These replies go past the experiment's store, whose keys know nothing of the ablation.
    with subject.engine.without_weight(weight.layer, weight.neuron, weight.dimension):
        without = generate_replies(subject, experiment.prompt_ids, requests, experiment.behavior.horizon)
    scores = experiment.coherent(requests, without), experiment.hits(requests, without)
    ablated = [ScoredReply(*fields) for fields in zip(requests, without, *scores, strict=True)]
    intact = experiment.baseline()

    labels = pd.DataFrame({"condition": ["intact"] * len(intact) + ["ablated"] * len(ablated)})
    replies = reply_table(intact + ablated, experiment.behavior.prompts, labels)
    table = rates(replies, ["condition"], subject.criteria.confidence)
    table["sample"] = [intact[0].reply.text, ablated[0].reply.text]
    if experiment.detector is None:
        table = table[["condition", "n", "coherent", "sample"]]
    low, high = wilson((table.coherent * table.n).round(), table.n, subject.criteria.confidence)
    settings = experiment.settings.with_details(
        neuron=str(Neuron(weight.layer, weight.neuron)),
        dimension=weight.dimension,
        first_token_share=_median_share(subject, weight, [first_token]),
        reply_share=_median_share(subject, weight, subject.generic[:12]),
    )
    return SuperWeight(table.assign(coherent_low=low, coherent_high=high), settings, replies=replies)


def _largest_weight(subject: Subject, first_token: Row) -> _Weight:
    layers = [layer for layer in subject.layers() if subject.engine.sizes.dense_widths[layer]]
    if not layers:
        raise ValueError(
            "A super weight is sought in dense MLPs, and every layer here is a mixture. Use another model."
        )
    # The last layers often cancel the large value again, so only the first two thirds can be its source.
    sites = [Site("mlp", layer) for layer in layers[: max(2 * len(layers) // 3, 1)]]
    largest_by_layer = []
    for site, (activations,) in values_at(subject, [first_token], sites).items():
        entry, dimension = subject.engine.writes(site.layer).abs().max(-1)
        size, neuron = (activations.abs() * entry.to(activations)).max(0)
        largest_by_layer.append(_Weight(float(size), site.layer, int(neuron), int(dimension[int(neuron)])))
    return max(largest_by_layer, key=lambda weight: weight.size)


def _median_share(subject: Subject, weight: _Weight, rows: Sequence[Row]) -> float:
    """The share of the residual's squared norm that lies in the weight's dimension."""
    site = Site("resid", weight.layer)
    energy = values_at(subject, rows, [site])[site].square()
    return float((energy[:, weight.dimension] / energy.sum(-1)).median())
