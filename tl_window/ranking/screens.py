"""The contrastive screen: which neurons differ between prompts that show a behaviour and prompts that do not."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.engine.rows import Row, Site
from tl_window.model.subject import Subject
from tl_window.ranking.scores import Grid, Scores, blank_grid, ranked

PLACES = ("prompt", "reply")
REPLY_TOKENS = 10
Differences = dict[Site, Float[Tensor, "place d"]]


def contrast_rows(subject: Subject, behavior: Behavior, reply_tokens: int) -> list[list[Row]]:
    """Each side's prompts with the model's own undosed replies, read from the last prompt token on."""
    sides = [subject.encode(side, reply_tokens, behavior.system) for side in behavior.need("contrast")]
    rows = [Row(ids) for side in sides for ids in side]
    if reply_tokens:
        replies = [tuple(rollout.tokens) for rollout in subject.engine.rollout(rows, reply_tokens)]
        rows = [Row(row.prompt, (), r, tuple(range(len(r) + 1))) for row, r in zip(rows, replies, strict=True)]
    return [rows[: len(sides[0])], rows[len(sides[0]) :]]


def mean_difference(subject: Subject, sides: Sequence[Sequence[Row]], sites: Iterable[Site]) -> Differences:
    """At each site, the first side's mean minus the second's: at the last prompt token, and over the reply.

    Every prompt counts equally, however long its reply. Only the running sums are kept.
    """
    engine, sites = subject.engine, list(sites)
    rows, weights = [row for side in sides for row in side], []
    for sign, side in zip((1, -1), sides, strict=True):
        replied = sum(bool(row.opening) for row in side)
        for row in side:
            n = len(row.opening)
            weights.append([[sign / len(side), 0.0], *([0.0, sign / replied / n] for _ in range(n))])

    def pool(weight: Float[Tensor, "read place"], values: Float[Tensor, "read d"]) -> Float[Tensor, "place d"]:
        return weight.T @ values.float()

    @torch.no_grad()
    def work(part: slice) -> Differences:
        weight = torch.tensor([read for row in weights[part] for read in row], device=engine.lens.device)
        return engine.forward(rows[part], dict.fromkeys(sites, partial(pool, weight))).seen

    totals: Differences = {}
    for seen in engine.batches([[row] for row in rows], work, "screening"):
        totals = {site: seen[site].cpu() + totals.get(site, 0) for site in sites}
    if not all(total.isfinite().all() for total in totals.values()):
        raise ValueError("The contrast prompts gave activations that are not finite. Load the model in a wider dtype.")
    return totals


def activation_gaps(subject: Subject, behavior: Behavior, layers: Sequence[int], reply_tokens: int) -> dict[str, Grid]:
    """Δa of every neuron in `layers`, at each place that was read."""
    found = mean_difference(subject, contrast_rows(subject, behavior, reply_tokens), [Site("mlp", n) for n in layers])
    grids = {place: blank_grid(subject) for place in PLACES[: 1 + bool(reply_tokens)]}
    for site, gaps in found.items():
        for grid, gap in zip(grids.values(), gaps, strict=False):
            grid[site.layer, : len(gap)] = gap
    return grids


def readout_axes(subject: Subject, sides: Sequence[Sequence[Row]]) -> Float[Tensor, "layer d_model"]:
    """Per layer, the difference between the two sides' mean residuals, over the places that the screen reads."""
    found = mean_difference(subject, sides, [Site("resid", layer) for layer in range(subject.n_layers)])
    return subject.visible(torch.stack([places.mean(0) for places in found.values()]))


def projections(subject: Subject, axes: Float[Tensor, "layer d_model"], layers: Iterable[int]) -> Grid:
    """Every write's dot product with its layer's axis."""
    grid = blank_grid(subject)
    for layer in layers:
        writes = subject.engine.lens.writes(layer).float()
        grid[layer, : len(writes)] = writes @ axes[layer].to(writes)
    return grid


def budget_grid(subject: Subject, layers: Sequence[int]) -> Grid:
    """B of every neuron in `layers`; NaN for a neuron that writes nothing."""
    grid = blank_grid(subject)
    for layer in layers:
        budgets = subject.budgets(layer)
        grid[layer, : len(budgets)] = budgets.where(budgets.isfinite(), torch.nan)
    return grid


def screen(
    subject: Subject, behavior: Behavior, method: str = "default", *, layers: int | Iterable[int] | None = None
) -> Scores:
    """Rank neurons by Δa, their mean activation with the behaviour minus without. It runs forward only.

    The default reads the last prompt token and the first ten reply tokens, each as Δa/B (the dose, in budgets,
    that the contrast itself amounts to), and merges the two rankings by each neuron's better rank.
    `method="paper"` is the plain |Δa| at the last prompt token. `layers` is a band, such as `range(16, 28)`.
    """
    if method not in ("default", "paper"):
        raise ValueError(f'There is no screen {method!r}. Choose "default" or "paper".')
    band = subject.layers(layers)
    grids = activation_gaps(subject, behavior, band, REPLY_TOKENS if method == "default" else 0)
    budgets = budget_grid(subject, band)
    scale = budgets if method == "default" else budgets / budgets
    meta = subject.settings(behavior, ranker="Δa/B" if method == "default" else "Δa")
    return ranked({place: grid / scale for place, grid in grids.items()}, meta)
