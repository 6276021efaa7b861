"""Rankers. Each takes a subject and a behaviour, and gives `Scores`.

Those that cost a pass per neuron rank a `pool`: a list of neurons, or a number to take from the top of the screen.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tl_window.behaviors.behavior import Behavior, detect_all
from tl_window.core.doses import Dose, Neuron, neurons_only
from tl_window.core.prompts import Prompt
from tl_window.measure.search import find_windows
from tl_window.measure.verdicts import UNMEASURED, Verdict
from tl_window.model.subject import Subject
from tl_window.ranking.attribution import derivatives
from tl_window.ranking.margins import Question, after_each_step, dosed_margins, questions
from tl_window.ranking.scores import Grid, Scores, grid_of, ranked
from tl_window.ranking.screens import (
    REPLY_TOKENS,
    activation_gaps,
    budget_grid,
    contrast_rows,
    projections,
    readout_axes,
    screen,
)  # fmt: skip

POOL = 64
SMALL_MODEL = 1024  # with no more neurons than this, the default pool is all of them
PROBE_DOSE = 0.4
FEWEST_SELECTION_PROMPTS = 4


def _scores(subject: Subject, behavior: Behavior, name: str, grid: Grid) -> Scores:
    return ranked({name: grid}, subject.settings(behavior, ranker=name))


def _alphas(subject: Subject, asked: Sequence[Question]) -> Grid:
    layers = subject.layers(None)
    return projections(subject, derivatives(subject, asked, layers)[1], layers)


def _gaps(subject: Subject, behavior: Behavior) -> Grid:
    return activation_gaps(subject, behavior, subject.layers(None), 0)["prompt"]


def pool_of(subject: Subject, behavior: Behavior, pool: Any) -> list[Neuron]:
    """The neurons that a `pool` argument stands for."""
    counted = isinstance(pool, int) and pool > 0
    if sum(subject.engine.lens.widths) <= SMALL_MODEL and (pool is None or (counted and behavior.contrast is None)):
        return leverage(subject, behavior).top(SMALL_MODEL)
    if pool is None or counted:
        return screen(subject, behavior).top(pool or POOL)
    given = pool if isinstance(pool, int | str | Neuron) else list(pool)
    if not given:
        raise ValueError("The pool is empty. Give some neurons, or how many to take from the screen.")
    return neurons_only(
        subject.targets(given), "A pool holds neurons only. For a direction's α and β, use tw.attribute."
    )


def delta_a(subject: Subject, behavior: Behavior) -> Scores:
    """The paper's screen: |Δa| at the last prompt token, in raw activation."""
    return screen(subject, behavior, "paper")


def signed_score(subject: Subject, behavior: Behavior) -> Scores:
    """(v·readout)·Δa: how far a neuron's change in activation moves the residual along the final readout axis."""
    axes = readout_axes(subject, contrast_rows(subject, behavior, REPLY_TOKENS))
    along = projections(subject, (axes[-1] / axes[-1].norm()).expand_as(axes), subject.layers(None))
    return _scores(subject, behavior, "(v·readout)·Δa", along * _gaps(subject, behavior))


def gradient(subject: Subject, behavior: Behavior) -> Scores:
    """|α|: the margin's slope in nats per unit of raw dose."""
    return _scores(subject, behavior, "α", _alphas(subject, questions(subject, behavior)))


def budget_gradient(subject: Subject, behavior: Behavior) -> Scores:
    """|Bα|: the margin's slope in nats per budget."""
    alphas = _alphas(subject, questions(subject, behavior))
    return _scores(subject, behavior, "Bα", alphas * budget_grid(subject, subject.layers(None)))


def gradient_x_delta_a(subject: Subject, behavior: Behavior) -> Scores:
    """|α·Δa|: the first-order effect on the margin, in nats, of patching in the contrast's activation."""
    return _scores(subject, behavior, "α·Δa", _gaps(subject, behavior) * _alphas(subject, questions(subject, behavior)))


def rollout_gradient(subject: Subject, behavior: Behavior, steps: int = 8) -> Scores:
    """The first-token margin's α, summed over the first `steps` positions of the model's own undosed reply."""
    by_prompt = zip(*after_each_step(subject, behavior, steps), strict=True)
    asked = [question for own in by_prompt for question in dict.fromkeys(own)]
    return _scores(
        subject, behavior, "Σα over the rollout", _alphas(subject, asked) * len(asked) / len(behavior.prompts)
    )


def leverage(subject: Subject, behavior: Behavior) -> Scores:
    """1/B: how fast a raw dose turns the residual. It knows nothing of the behaviour."""
    return _scores(subject, behavior, "1/B", 1 / budget_grid(subject, subject.layers(None)))


def random(subject: Subject, behavior: Behavior) -> Scores:
    """Chance, seeded by the criteria."""
    budgets = budget_grid(subject, subject.layers(None))
    draws = torch.randn(budgets.shape, generator=torch.Generator().manual_seed(subject.criteria.seed))
    return _scores(subject, behavior, "chance", draws.where(budgets.isfinite(), torch.nan))


def curvature(subject: Subject, behavior: Behavior, pool: Any = None) -> Scores:
    """|β| over a pool: the margin's curvature in nats per raw dose squared."""
    asked, neurons = questions(subject, behavior), pool_of(subject, behavior, pool)
    beta = derivatives(subject, asked, sorted({neuron.layer for neuron in neurons}), neurons)[2]
    return _scores(subject, behavior, "β", grid_of(subject, dict(zip(neurons, beta.tolist(), strict=True))))


def finite_gains(subject: Subject, asked: Sequence[Question], neurons: Sequence[Neuron], g: float) -> list[float]:
    """The most that a dose of ±g raises the margin, in nats, with the sign of the dose that does."""
    doses = [[Dose(neuron, sign * g, subject.mode_for(neuron))] for neuron in neurons for sign in (1, -1)]
    found = dosed_margins(subject, asked, [[], *doses])
    plus, minus = np.nan_to_num(found[1:] - found[0]).clip(min=0).reshape(-1, 2).T
    return np.where(plus >= minus, plus, -minus).tolist()


def _by_gain(subject: Subject, behavior: Behavior, name: str, asked: Sequence[Question], pool: Any, g: float) -> Scores:
    neurons = pool_of(subject, behavior, pool)
    gains = dict(zip(neurons, finite_gains(subject, asked, neurons, g), strict=True))
    return _scores(subject, behavior, name, grid_of(subject, gains))


def probe(subject: Subject, behavior: Behavior, pool: Any = None, g: float = PROBE_DOSE) -> Scores:
    """Over a pool: the gain in the first-token margin, in nats, under a finite dose of ±g budgets."""
    return _by_gain(subject, behavior, "first-token gain", questions(subject, behavior, first_token=True), pool, g)


def integrated_gradients(subject: Subject, behavior: Behavior, pool: Any = None, g: float = PROBE_DOSE) -> Scores:
    """Over a pool: ∫α dt from 0 to ±g budgets. Along one write that is exactly M(g) − M(0)."""
    return _by_gain(subject, behavior, "∫α dt", questions(subject, behavior), pool, g)


def split_prompts(behavior: Behavior) -> tuple[list[Prompt], list[Prompt]]:
    """Prompts for the causal filter to select on, and other prompts to score it on.

    It selects on the contrast prompts without the behaviour; failing those, on a third of the behaviour's own.
    """
    spare = [prompt for prompt in (behavior.contrast or ([], []))[1] if prompt not in behavior.prompts]
    try:
        detect_all(behavior.need("detect"), spare, [""] * len(spare))
    except LookupError:  # a detector that knows only its own prompts
        spare = []
    if len(spare) >= FEWEST_SELECTION_PROMPTS:
        return spare, behavior.prompts
    selection = behavior.prompts[1::3]
    scoring = [prompt for prompt in behavior.prompts if prompt not in selection]
    if not (selection and scoring):
        raise ValueError("The causal filter selects on some prompts and is scored on others. Give at least two.")
    return selection, scoring


def causal_filter(subject: Subject, behavior: Behavior, pool: Any = 40, prompts: Any = None) -> Scores:
    """The pool's neurons whose window is open on `prompts` (by default, the first of `split_prompts`), by peak."""
    selection = behavior.but(prompts=prompts or split_prompts(behavior)[0])
    neurons = pool_of(subject, behavior, pool)
    found = find_windows(subject, neurons, selection)
    best = found.best()
    if best.verdict.isin(UNMEASURED).all():
        raise ValueError(f"On the selection prompts there is {found.summary()}")
    kept = best[best.verdict == Verdict.OPEN]
    scores = {
        n: float(kept.sign[str(n)] * (kept.peak[str(n)] + kept.width[str(n)] / 1000))
        for n in neurons
        if str(n) in kept.index
    }
    return _scores(subject, behavior, "peak on the selection prompts", grid_of(subject, scores))


def leverage_filter(subject: Subject, behavior: Behavior, pool: Any = POOL) -> Scores:
    """The causal filter's cheap form: the screen's ranking of a pool, without the half that has the highest 1/B."""
    neurons, screened = (sorted(pool_of(subject, behavior, pool), key=subject.budget), screen(subject, behavior))
    table = screened.to_frame()
    table = table[table.target.isin(map(str, neurons[len(neurons) // 2 :]))]
    return Scores(table.assign(rank=range(1, len(table) + 1)), screened.meta | {"ranker": "Δa/B, low leverage only"})


RANKERS: dict[str, Callable[..., Scores]] = {
    ranker.__name__: ranker
    for ranker in (
        gradient, curvature, delta_a, screen, causal_filter, signed_score, budget_gradient, gradient_x_delta_a,
        rollout_gradient, integrated_gradients, probe, leverage_filter, leverage, random,
    )
}  # fmt: skip
DEFAULT_RACE = tuple(RANKERS)[:5]
POOLED = (curvature, probe, integrated_gradients, causal_filter, leverage_filter)
