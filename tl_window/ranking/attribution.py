"""α and β: the slope and the curvature of a behaviour's margin along a write."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count
from tl_window.core.doses import Target
from tl_window.core.progress import report
from tl_window.engine.rows import Site, Write
from tl_window.model.subject import Subject
from tl_window.ranking.margins import Question, margins, questions
from tl_window.ranking.screens import budget_grid, projections
from tl_window.storage.result import Result

PRODUCTS_AT_ONCE = 4


class Attribution(Result):
    """A row per target. `alpha` and `beta` are the margin's first and second derivative in the raw dose t, in
    nats. `alpha_budget` = Bα and `beta_budget` = B²β are the same in the dose g."""

    def summary(self) -> str:
        return f"{len(self):,} targets, at an undosed margin of {self.meta['margin']:.2f} nats"


def derivatives(
    subject: Subject,
    asked: Sequence[Question],
    layers: Sequence[int],
    curved: Sequence[Target] = (),
    start: int | None = None,
) -> tuple[float, Float[Tensor, "layer d_model"], Float[Tensor, "target"]]:
    """The mean margin, its gradient in the residual leaving each of `layers`, and vᵀHv for each of `curved`.

    A zero push δ is added at each layer, so that one backward pass gives every ∂M/∂δ. Each Hessian-vector
    product then differentiates that same graph, and only the part of it above its own layer.
    """
    engine = subject.engine

    def work(part: slice) -> tuple[float, Tensor, Tensor]:
        with engine.differentiating():
            gradient, beta = torch.zeros(subject.n_layers, engine.lens.d_model), torch.zeros(len(curved))
            pushes = {
                n: torch.zeros(engine.lens.d_model, device=engine.lens.device, requires_grad=True) for n in layers
            }
            writes = tuple(Write(Site("resid", n), "push", 1.0, push, start=start) for n, push in pushes.items())
            margin = margins(subject, [question.under(writes) for question in asked[part]]).sum() / len(asked)
            slopes = dict(
                zip(layers, torch.autograd.grad(margin, list(pushes.values()), create_graph=bool(curved)), strict=True)
            )
            for done, (layer, numbers) in enumerate(chunks):
                v = torch.stack([subject.vector(curved[i]) for i in numbers]).to(engine.lens.device)
                (hv,) = torch.autograd.grad(slopes[layer], pushes[layer], v, retain_graph=True, is_grads_batched=True)
                beta[numbers] = (v * hv).sum(-1).cpu()
                report(done / len(chunks))
        engine.passes["backward"] += (1 + len(curved)) * sum(len(question.rows) for question in asked[part])
        gradient[list(layers)] = torch.stack([slope.detach().cpu() for slope in slopes.values()])
        return float(margin.detach()), gradient, beta

    by_layer = {layer: [i for i, target in enumerate(curved) if target.layer == layer] for layer in layers}
    chunks = [
        (n, own[i : i + PRODUCTS_AT_ONCE]) for n, own in by_layer.items() for i in range(0, len(own), PRODUCTS_AT_ONCE)
    ]
    batches = engine.batches([q.rows for q in asked], work, "differentiating", graphs=4 if curved else 1)
    return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]), batches)


def attribute(
    subject: Subject, behavior: Behavior, targets: object = None, *, curvature: bool = True, start: int | None = None
) -> Attribution:
    """α and β of the behaviour's margin along each target's write, injected at every token (or from `start`).

    Without `targets` it gives α for every neuron of the model, from one backward pass per batch, and no β.
    Half-precision models are computed in fp32, a weight at a time.
    """
    asked = questions(subject, behavior)
    if start is not None:
        check_count("start", start, least=0)
    if targets is None:
        layers = subject.layers(None)
        margin, gradient, _ = derivatives(subject, asked, layers, start=start)
        alphas, budgets = projections(subject, gradient, layers).numpy(), budget_grid(subject, layers).numpy()
        where = np.nonzero(~np.isnan(alphas))
        names = [f"L{layer}/F{index}" for layer, index in np.transpose(where).tolist()]
        alpha, budget, beta = alphas[where], budgets[where], np.full(len(names), np.nan)
    else:
        found = subject.targets(targets)
        layers = sorted({target.layer for target in found})
        margin, gradient, curvatures = derivatives(subject, asked, layers, found if curvature else (), start)
        names, budget = list(map(str, found)), np.array([subject.budget(target) for target in found])
        alpha = np.array([float(gradient[target.layer] @ subject.vector(target)) for target in found])
        beta = curvatures.numpy() if curvature else np.full(len(names), np.nan)
    if not np.isfinite(margin):
        raise FloatingPointError("The undosed margin is not finite. Check the model's weights and any hooks on it.")
    table = pd.DataFrame({"target": names, "alpha": alpha, "beta": beta, "budget": budget}).astype(
        dict.fromkeys(["alpha", "beta", "budget"], float)
    )
    table = table.assign(alpha_budget=table.budget * table.alpha, beta_budget=table.budget**2 * table.beta)
    return Attribution(table, subject.settings(behavior, margin=margin, start=start))
