"""What instruction tuning did to a neuron."""

from collections.abc import Sequence

import pandas as pd
from torch.nn.functional import cosine_similarity

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.targets import Targets, neurons_only
from tl_window.model.features import neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.contrasts import activation_gaps, contrast_rows
from tl_window.storage.result import Result


class Tuning(Result, kind="Tuning"):
    """A row per neuron: the `write_cosine` between the two models, the share of its layer that turned less
    (`percentile`), each model's Δa at the last prompt token, and their ratio in size, the `amplification`."""

    def summary(self) -> str:
        return f"against {self.settings.detail('base', dict)['name']}"


@checked
def base_vs_instruct(base: Subject, instruct: Subject, behavior: Behavior, targets: Targets) -> Tuning:
    """Did tuning turn a neuron's write, or amplify its contrast? Each model is prompted in its own format."""
    old_sizes, new_sizes = base.engine.sizes, instruct.engine.sizes
    if (old_sizes.widths, old_sizes.d_model) != (new_sizes.widths, new_sizes.d_model):
        raise ValueError("The two models differ in shape. Compare a base model with the model that was tuned from it.")
    neurons = neurons_only(instruct.targets(targets), "A direction is the same in both models. Give neurons.")
    layers = sorted({neuron.layer for neuron in neurons})
    before = _delta_a(base, behavior if base.engine.tokenizer.chat else behavior.but(system=None), layers)
    after = _delta_a(instruct, behavior, layers)
    cosines = {}
    for mlp in {(neuron.layer, neuron.expert) for neuron in neurons}:
        old, new = (instruct.visible(subject.engine.writes(*mlp).cpu()) for subject in (base, instruct))
        cosines[mlp] = cosine_similarity(old, new)

    rows = []
    for neuron in neurons:
        beside_it = cosines[neuron.layer, neuron.expert]
        cosine = beside_it[neuron.index]
        turned_less = (beside_it > cosine).float().mean()
        rows.append((str(neuron), float(cosine), float(100 * turned_less), before[str(neuron)], after[str(neuron)]))
    table = pd.DataFrame(rows, columns=["target", "write_cosine", "percentile", "delta_a_base", "delta_a_instruct"])
    table["amplification"] = (table.delta_a_instruct / table.delta_a_base).abs()
    base_model, _ = base.engine.describe()
    return Tuning(table, instruct.settings("base_vs_instruct", behavior, base=base_model.to_meta()))


def _delta_a(subject: Subject, behavior: Behavior, layers: Sequence[int]) -> pd.Series:
    """Δa at the last prompt token, by id."""
    neurons = neurons_of(subject, layers)
    gap = activation_gaps(neurons, contrast_rows(subject, behavior, reply_tokens=0))
    return pd.Series(gap.prompt.tolist(), neurons.ids)
