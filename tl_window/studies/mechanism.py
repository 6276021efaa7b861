"""How control works: stacked doses, what tuning changed, and the weight that sets the budget."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.questions import QUESTIONS
from tl_window.core.doses import Dose, Neuron, neurons_only
from tl_window.core.stats import wilson
from tl_window.engine.rows import Row, Site
from tl_window.measure.experiments import Lab, Trial, rates
from tl_window.model.subject import Subject
from tl_window.ranking.screens import activation_gaps
from tl_window.storage.result import Result


class Stack(Result):
    """A row per number `k` of neurons dosed at once, with the `rate` of hit, coherent replies."""

    def summary(self) -> str:
        best = self._table.loc[self._table.rate.idxmax()]
        return f"best at K = {best.k:.0f}, with rate {best.rate:.2f}"


class PairSearch(Result):
    """A row per pair of doses `g_a`, `g_b`, best first, with the `rate` of hit, coherent replies.

    The best of many pairs flatters itself; confirm it on other prompts.
    """

    def summary(self) -> str:
        table = self._table
        alone = table.rate[(table.g_a == 0) | (table.g_b == 0)].max()
        return f"best {table.rate[0]:.2f} at g = ({table.g_a[0]:.2f}, {table.g_b[0]:.2f}); one alone, {alone:.2f}"


class Tuning(Result):
    """A row per neuron: the `write_cosine` between the two models, the share of its layer that turned less
    (`percentile`), each model's Δa at the last prompt token, and their ratio in size, the `amplification`."""

    def summary(self) -> str:
        return f"against {self.meta['base']['name']}"


class SuperWeight(Result):
    """A row per `condition` (intact, ablated), with the share of replies that are `coherent`.

    `meta` names the weight, and its dimension's share of the residual's squared norm at the first token
    (`first_token_share`) and at reply positions (`reply_share`).
    """

    shown = ("condition", "n", "coherent", "rate", "sample")

    def summary(self) -> str:
        return (
            "{neuron} into dimension {dimension}, which holds {first_token_share:.0%} of the squared norm at the first "
            "token and {reply_share:.0%} in replies".format(**self.meta)
        )


def _checked(doses: Any, least: int) -> list[Dose]:
    doses = list(doses)
    if len(doses) < least or not all(isinstance(dose, Dose) for dose in doses):
        raise ValueError(
            f'Give at least {least} doses, each on its controlling sign, such as tw.Dose("L21/F2122", -0.4).'
        )
    return doses


def stack(subject: Subject, doses: Any, behavior: Behavior) -> Stack:
    """Apply the first dose, then the first two, and so on. Give them one size in budgets for the paper's test."""
    behavior.need("detect")
    doses, lab = _checked(doses, 1), Lab(subject, behavior)
    replies = lab.conditions(
        [({"k": k, "added": str(doses[k - 1].target) if k else ""}, doses[:k]) for k in range(len(doses) + 1)]
    )
    return Stack(
        rates(replies, ["k", "added"], subject.criteria.confidence),
        lab.settings("stack", g=[d.g for d in doses]),
        replies=replies,
    )


def search_pair(subject: Subject, a: Dose, b: Dose, behavior: Behavior, steps: int = 4) -> PairSearch:
    """Try every mix of two doses, each from 0 to its full size in `steps` equal steps."""
    behavior.need("detect")
    (a, b), lab = _checked([a, b], 2), Lab(subject, behavior)
    mixes = product(
        *([Dose(d.target, d.g * i / steps + 0.0, d.mode, d.start, d.stop) for i in range(steps + 1)] for d in (a, b))
    )
    replies = lab.conditions([({"g_a": x.g, "g_b": y.g}, [x, y]) for x, y in mixes])
    table = rates(replies, ["g_a", "g_b"], subject.criteria.confidence).sort_values(
        "rate", ascending=False, kind="stable"
    )
    return PairSearch(table, lab.settings("search_pair", a=str(a.target), b=str(b.target)), replies=replies)


def base_vs_instruct(base: Subject, instruct: Subject, behavior: Behavior, targets: object) -> Tuning:
    """Did tuning turn a neuron's write, or amplify its contrast? Each model is prompted in its own format."""
    lenses = base.engine.lens, instruct.engine.lens
    if len({(tuple(lens.widths), lens.d_model) for lens in lenses}) > 1:
        raise ValueError("The two models differ in shape. Compare a base model with the model that was tuned from it.")
    neurons = neurons_only(instruct.targets(targets), "A direction is the same in both models. Give neurons.")
    layers = sorted({neuron.layer for neuron in neurons})
    plain = behavior if base.engine.codec.chat else behavior.but(system=None)
    before, after = (activation_gaps(s, b, layers, 0)["prompt"] for s, b in ((base, plain), (instruct, behavior)))
    turns = {}
    for layer in layers:
        old, new = (instruct.visible(lens.writes(layer).cpu()) for lens in lenses)
        turns[layer] = cosine_similarity(old, new)
    rows = []
    for neuron in neurons:
        at, turned = (neuron.layer, neuron.index), turns[neuron.layer]
        values = (
            turned[neuron.index],
            100 * (turned > turned[neuron.index]).float().mean(),
            before[at],
            after[at],
            (after[at] / before[at]).abs(),
        )
        rows.append((str(neuron), *map(float, values)))
    columns = ["target", "write_cosine", "percentile", "delta_a_base", "delta_a_instruct", "amplification"]
    return Tuning(pd.DataFrame(rows, columns=columns), instruct.settings(behavior, base=lenses[0].describe()))


def super_weight(subject: Subject, behavior: Behavior | None = None) -> SuperWeight:
    """Find the down-projection entry that writes most at the first token, and generate without it.

    The ablation is made by hooks, so the weights are never changed. The intact model judges coherence.
    """
    lab = Lab(subject, behavior or Behavior(QUESTIONS, name="generic"))
    engine, layers = subject.engine, subject.layers(None)
    first = Row(subject.generic[0].prompt[:1])
    with torch.no_grad():
        seen = engine.forward([first], {Site("mlp", layer): Tensor.float for layer in layers}).seen
        # The last layers often cancel the large value again, so only the first two thirds can be its source.
        peaks = {
            n: _largest_write(seen[Site("mlp", n)][0], engine.lens.writes(n))
            for n in layers[: max(2 * len(layers) // 3, 1)]
        }
        layer = max(peaks, key=lambda n: peaks[n][0])
        _, neuron, dimension = peaks[layer]
        share = partial(_median_share, subject, Site("resid", layer), dimension)
        shares = {"first_token_share": share([first]), "reply_share": share(subject.generic[:12])}

    trials = [Trial(i) for i in range(len(lab.ids))]
    with engine.lens.without_weight(layer, neuron, dimension):
        ablated = lab.roll(trials)
    labels = [{"condition": name} for name in ("intact", "ablated") for _ in trials]
    replies = lab.table(labels, trials * 2, lab.run(trials) + lab.judge(trials, ablated))
    table = rates(replies, ["condition"], subject.criteria.confidence).assign(
        sample=list(replies.reply[:: len(trials)])
    )
    if lab.behavior.detect is None:
        table = table[["condition", "n", "coherent", "sample"]]
    low, high = wilson((table.coherent * table.n).round(), table.n, subject.criteria.confidence)
    table = table.assign(coherent_low=low, coherent_high=high)
    meta = lab.settings("super_weight", neuron=str(Neuron(layer, neuron)), dimension=dimension, **shares)
    return SuperWeight(table, meta, replies=replies)


def _largest_write(
    activations: Float[Tensor, "d_mlp"], writes: Float[Tensor, "d_mlp d_model"]
) -> tuple[float, int, int]:
    size, dimension = writes.abs().max(-1)
    largest, neuron = (activations.abs() * size.to(activations)).max(0)
    return float(largest), int(neuron), int(dimension[int(neuron)])


def _median_share(subject: Subject, site: Site, dimension: int, rows: Sequence[Row]) -> float:
    energy = subject.engine.forward(rows, {site: Tensor.float}).seen[site].square()
    return float((energy[:, dimension] / energy.sum(-1)).median())
