"""α and β: the slope and the curvature of a behaviour's margin along a write."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.targets import Target, Targets
from tl_window.engine import Derivatives, ForcedBatch
from tl_window.model.features import neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.margins import MarginRows, margin_rows, margins
from tl_window.storage.result import Result


class Attribution(Result, kind="Attribution"):
    """A row per target. `alpha` and `beta` are the margin's first and second derivative in the raw dose t, in
    nats. `alpha_budget` = Bα and `beta_budget` = B²β are the same in the dose g."""

    @property
    def margin(self) -> float:
        """The undosed margin, in nats."""
        return self.settings.detail("margin", float)

    def summary(self) -> str:
        return f"{len(self):,} targets, at an undosed margin of {self.margin:.2f} nats"


def margin_derivatives(
    subject: Subject,
    prompts: Sequence[MarginRows],
    layers: Sequence[int],
    curved: Sequence[Target] = (),
    start: int | None = None,
    relevance: bool = False,
) -> Derivatives:
    """The mean margin, its gradient in the residual leaving each of `layers`, and β for each of `curved`."""

    def share_of_mean(batch: ForcedBatch) -> Float[Tensor, ""]:
        return margins(batch.run(), prompts[batch.part]).sum() / len(prompts)

    writes = [subject.writes(target) for target in curved]
    groups = [prompt.rows for prompt in prompts]
    return subject.engine.differentiate(groups, share_of_mean, layers, writes, start, relevance)


@checked
def attribute(
    subject: Subject,
    behavior: Behavior,
    targets: Targets | None = None,
    *,
    curvature: bool = True,
    start: int | None = None,
) -> Attribution:
    """α and β of the behaviour's margin along each target's write, injected at every token (or from `start`).

    Without `targets` it gives α for every neuron of the model, from one backward pass per batch, and no β.
    Half-precision models are computed in fp32, a weight at a time.
    """
    prompts = margin_rows(subject, behavior)
    if start is not None:
        check_count("start", start, least=0)
    chosen = [] if targets is None else subject.targets(targets)
    if targets is None:
        neurons = neurons_of(subject)
        found = margin_derivatives(subject, prompts, neurons.layers, start=start)
        alpha, budget = neurons.projections(found.gradient).numpy(), neurons.budgets().numpy()
        table = pd.DataFrame({"target": neurons.ids, "alpha": alpha, "beta": np.nan, "budget": budget})
    else:
        writes = [subject.writes(target) for target in chosen]
        layers = sorted({layer for write in writes for layer in write})
        found = margin_derivatives(subject, prompts, layers, chosen if curvature else (), start)
        table = pd.DataFrame(
            {
                "target": [str(target) for target in chosen],
                "alpha": [sum(float(found.gradient[layer] @ v) for layer, v in write.items()) for write in writes],
                "beta": found.curvature.numpy() if curvature else np.nan,
                "budget": [subject.budget(target) for target in chosen],
            }
        )
    if not np.isfinite(found.value):
        raise FloatingPointError("The undosed margin is not finite. Check the model's weights and any hooks on it.")
    table = table.astype({"alpha": float, "beta": float, "budget": float})
    table = table.assign(alpha_budget=table.budget * table.alpha, beta_budget=table.budget**2 * table.beta)
    settings = replace(subject.settings("attribute", behavior, margin=found.value), start=start)
    return Attribution(table, settings).holding(chosen)
