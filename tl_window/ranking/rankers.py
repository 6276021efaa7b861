"""Rankers. Each takes a subject and a behaviour, gives `Scores`, and declares its `Needs`.

Those that cost a pass per neuron rank a `pool`: a list of neurons, or a number to take from the top of the screen.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.prompts import Prompts
from tl_window.measure.experiments import Experiment
from tl_window.measure.search import find_windows
from tl_window.measure.verdicts import UNMEASURED, Verdict
from tl_window.model.features import FeatureSet, FeatureValues, neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.attribution import margin_derivatives
from tl_window.ranking.contrasts import activation_gaps, contrast_rows, readout_axes, write_cosines
from tl_window.ranking.examples import contrast_replies
from tl_window.ranking.margins import MarginRows, after_each_step, finite_gains, margin_rows, on_better_sign
from tl_window.ranking.needs import Needs
from tl_window.ranking.pools import FEWEST_SELECTION_PROMPTS, POOL_SIZE, Pool, note_selection, pool_of, split_prompts
from tl_window.ranking.probes import probe_dose
from tl_window.ranking.scores import Scores, ranked
from tl_window.ranking.screens import screen
from tl_window.ranking.shortlists import cheap_scores, clues_of, margins_on, shortlist
from tl_window.ranking.slopes import disturbances, margin_slopes

PROBE_DOSE = 0.4


@Needs(contrast=True)
@checked
def delta_a(subject: Subject, behavior: Behavior) -> Scores:
    """The paper's screen: |Δa| at the last prompt token, in raw activation."""
    return screen(subject, behavior, "paper")


@Needs(contrast=True)
@checked
def signed_score(subject: Subject, behavior: Behavior) -> Scores:
    """(v·readout)·Δa: how far a neuron's change in activation moves the residual along the final readout axis."""
    neurons = neurons_of(subject)
    axes = readout_axes(subject, contrast_rows(subject, behavior))
    final_axis = normalize(axes[subject.n_layers - 1], dim=0)
    along_axis = neurons.projections(final_axis.expand_as(axes))
    return _scores(neurons, behavior, "(v·readout)·Δa", along_axis * _delta_a(neurons, behavior))


@Needs(margin=True)
@checked
def gradient(subject: Subject, behavior: Behavior) -> Scores:
    """|α|: the margin's slope in nats per unit of raw dose."""
    neurons = neurons_of(subject)
    return _scores(neurons, behavior, "α", _alpha(neurons, margin_rows(subject, behavior)))


@Needs(margin=True)
@checked
def budget_gradient(subject: Subject, behavior: Behavior) -> Scores:
    """|Bα|: the margin's slope in nats per budget."""
    neurons = neurons_of(subject)
    return _scores(neurons, behavior, "Bα", margin_slopes(neurons, margin_rows(subject, behavior)))


@Needs(margin=True, contrast=True)
@checked
def gradient_x_delta_a(subject: Subject, behavior: Behavior) -> Scores:
    """|α·Δa|: the first-order effect on the margin, in nats, of patching in the contrast's activation."""
    neurons = neurons_of(subject)
    alpha = _alpha(neurons, margin_rows(subject, behavior))
    return _scores(neurons, behavior, "α·Δa", alpha * _delta_a(neurons, behavior))


@Needs(margin=True)
@checked
def rollout_gradient(subject: Subject, behavior: Behavior, steps: int = 8) -> Scores:
    """The first-token margin's α, summed over the first `steps` positions of the model's own undosed reply."""
    neurons = neurons_of(subject)
    by_prompt = zip(*after_each_step(subject, behavior, steps), strict=True)
    # A reply that has ended gives the same rows at each later step, and they count once.
    positions = [position for own in by_prompt for position in dict.fromkeys(own)]
    total = _alpha(neurons, positions) * len(positions)
    return _scores(neurons, behavior, "Σα over the rollout", total / len(behavior.prompts))


@Needs(contrast=True)
@checked
def write_cosine(subject: Subject, behavior: Behavior) -> Scores:
    """The cosine between a neuron's write and its layer's readout axis, the contrast's difference of means."""
    neurons = neurons_of(subject)
    cosines = write_cosines(neurons, readout_axes(subject, contrast_rows(subject, behavior)))
    return _scores(neurons, behavior, "cos(v, readout)", cosines)


@Needs(margin=True)
@checked
def normalized_gradient(subject: Subject, behavior: Behavior) -> Scores:
    """α/√(vᵀFv): the margin's slope for each unit by which the write disturbs the model's predictions."""
    neurons = neurons_of(subject)
    slopes = margin_slopes(neurons, margin_rows(subject, behavior))
    return _scores(neurons, behavior, "α/√(vᵀFv)", slopes / disturbances(neurons))


@Needs(margin=True)
@checked
def relp(subject: Subject, behavior: Behavior) -> Scores:
    """Bα by relevance propagation (RelP): with norms, attention patterns and activations held linear."""
    neurons = neurons_of(subject)
    slopes = margin_slopes(neurons, margin_rows(subject, behavior), relevance=True)
    return _scores(neurons, behavior, "RelP's Bα", slopes)


@Needs(contrast=True)
@checked
def cascade_probe(subject: Subject, behavior: Behavior) -> Scores:
    """The neurons that `discover` would pilot, in its order: the best by its probes and its summed cheap scores."""
    selection, _ = split_prompts(behavior, FEWEST_SELECTION_PROMPTS)
    note_selection(selection)
    experiment = Experiment.of(subject, behavior, "rank")
    clues = clues_of(experiment, contrast_replies(experiment), margins_on(experiment, selection))
    neurons = neurons_of(subject)
    listed = shortlist(neurons, clues, cheap_scores(neurons, clues), probe_dose(subject), effort=1)
    best = listed.best.drop_duplicates("target")
    places = best["sign"] / np.arange(1, len(best) + 1)
    return _scores_of_some(subject, behavior, "1/place in the cascade", dict(zip(best.target, places, strict=True)))


@checked
def leverage(subject: Subject, behavior: Behavior) -> Scores:
    """1/B: how fast a raw dose turns the residual. It knows nothing of the behaviour."""
    neurons = neurons_of(subject)
    return _scores(neurons, behavior, "1/B", 1 / neurons.budgets())


@checked
def random(subject: Subject, behavior: Behavior) -> Scores:
    """Chance, seeded by the criteria."""
    neurons = neurons_of(subject)
    draws = torch.randn(len(neurons), generator=torch.Generator().manual_seed(subject.criteria.seed))
    return _scores(neurons, behavior, "chance", draws.where(neurons.budgets().isfinite(), torch.nan))


@Needs(margin=True, pool=True)
@checked
def curvature(subject: Subject, behavior: Behavior, pool: Pool = None) -> Scores:
    """|β| over a pool: the margin's curvature in nats per raw dose squared."""
    prompts = margin_rows(subject, behavior)
    neurons = pool_of(subject, behavior, pool)
    beta = margin_derivatives(subject, prompts, sorted({neuron.layer for neuron in neurons}), neurons).curvature
    return _scores_of_some(subject, behavior, "β", dict(zip(map(str, neurons), beta.tolist(), strict=True)))


@Needs(margin=True, pool=True)
@checked
def probe(subject: Subject, behavior: Behavior, pool: Pool = None, g: float = PROBE_DOSE) -> Scores:
    """Over a pool: the gain in the first-token margin, in nats, under a finite dose of ±g budgets."""
    return _by_gain(subject, behavior, "first-token gain", margin_rows(subject, behavior, first_token=True), pool, g)


@Needs(margin=True, pool=True)
@checked
def integrated_gradients(subject: Subject, behavior: Behavior, pool: Pool = None, g: float = PROBE_DOSE) -> Scores:
    """Over a pool: ∫α dt from 0 to ±g budgets. Along one write that is exactly M(g) − M(0)."""
    return _by_gain(subject, behavior, "∫α dt", margin_rows(subject, behavior), pool, g)


@Needs(pool=True, selection_prompts=True)
@checked
def causal_filter(subject: Subject, behavior: Behavior, pool: Pool = 40, prompts: Prompts | None = None) -> Scores:
    """The pool's neurons whose window is open on `prompts`, by peak and then by width.

    By default the prompts are the contrast prompts without the behaviour, or else a third of the behaviour's own.
    """
    selection = behavior.but(
        prompts=split_prompts(behavior, subject.criteria.selection_prompts).selection if prompts is None else prompts
    )
    note_selection(selection.prompts)
    found = find_windows(subject, pool_of(subject, behavior, pool), selection)
    best = found.best()
    if best.verdict.isin(UNMEASURED).all():
        raise ValueError(f"On the selection prompts there is {found.summary()}")
    kept = best[best.verdict == Verdict.OPEN]
    scores = _scores_of_some(subject, behavior, "peak on the selection prompts", (kept.sign * kept.peak).to_dict())
    by_peak_and_width = scores.to_frame().set_index("target", drop=False).loc[kept.index]
    return _renumbered(by_peak_and_width, scores, "peak on the selection prompts")


@Needs(contrast=True, pool=True)
@checked
def leverage_filter(subject: Subject, behavior: Behavior, pool: Pool = POOL_SIZE) -> Scores:
    """The causal filter's cheap form: the screen's ranking of a pool, without the half that has the highest 1/B."""
    by_budget = sorted(pool_of(subject, behavior, pool), key=subject.budget)
    kept = [str(neuron) for neuron in by_budget[len(by_budget) // 2 :]]
    screened = screen(subject, behavior)
    table = screened.to_frame()
    return _renumbered(table[table.target.isin(kept)], screened, "Δa/B, low leverage only")


# Every ranker that the race knows by name.
RANKERS: dict[str, Callable[..., Scores]] = {
    "gradient": gradient,
    "curvature": curvature,
    "delta_a": delta_a,
    "screen": screen,
    "causal_filter": causal_filter,
    "signed_score": signed_score,
    "budget_gradient": budget_gradient,
    "gradient_x_delta_a": gradient_x_delta_a,
    "rollout_gradient": rollout_gradient,
    "integrated_gradients": integrated_gradients,
    "probe": probe,
    "cascade_probe": cascade_probe,
    "normalized_gradient": normalized_gradient,
    "write_cosine": write_cosine,
    "relp": relp,
    "leverage_filter": leverage_filter,
    "leverage": leverage,
    "random": random,
}
DEFAULT_RACE = ("gradient", "curvature", "delta_a", "screen", "causal_filter")


def _scores(features: FeatureSet, behavior: Behavior, measure: str, values: FeatureValues) -> Scores:
    """Rank by the size of one value for each feature. `measure` says what that is, for the result's heading."""
    return ranked(features, {measure: values}, features.subject.settings("rank", behavior, ranker=measure))


def _scores_of_some(subject: Subject, behavior: Behavior, measure: str, values: Mapping[str, float]) -> Scores:
    """The same for a few neurons, by id. The others are left unranked."""
    neurons = neurons_of(subject)
    return _scores(neurons, behavior, measure, neurons.values_for(values))


def _renumbered(rows: pd.DataFrame, source: Scores, measure: str) -> Scores:
    """Some rows of a ranking, as a ranking in their own order."""
    return Scores(rows.assign(rank=range(1, len(rows) + 1)), source.settings.with_details(ranker=measure))


def _alpha(features: FeatureSet, prompts: Sequence[MarginRows]) -> FeatureValues:
    return features.projections(margin_derivatives(features.subject, prompts, features.layers).gradient)


def _delta_a(features: FeatureSet, behavior: Behavior) -> FeatureValues:
    return activation_gaps(features, contrast_rows(features.subject, behavior, reply_tokens=0)).prompt


def _by_gain(
    subject: Subject, behavior: Behavior, measure: str, prompts: Sequence[MarginRows], pool: Pool, g: float
) -> Scores:
    neurons = pool_of(subject, behavior, pool)
    gains = on_better_sign(finite_gains(subject, prompts, neurons, g))
    return _scores_of_some(subject, behavior, measure, dict(zip(map(str, neurons), gains, strict=True)))
