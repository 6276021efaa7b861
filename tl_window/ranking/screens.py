"""The contrastive screen: rank features by how much their activation differs with the behaviour."""

from typing import Literal, get_args

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.engine import Row
from tl_window.model.activations import values_at
from tl_window.model.features import Among, FeatureSet, FeatureValues, candidates
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.contrasts import ContrastRows, Gap, activation_gaps, contrast_rows, gaps_and_cosines
from tl_window.ranking.needs import Needs
from tl_window.ranking.scores import Scores, ranked

Method = Literal["default", "paper"]
# Raise this with any change to how the screen ranks, so that folders do not keep their old candidates.
SCREEN_VERSION = 3
# A neuron builds the attention sink if, on a prompt's first token, it fires at this dose in budgets, and this many
# times as hard as the median of its layer.
SINK_DOSE, SINK_MULTIPLE = 0.2, 20


@Needs(contrast=True)
@checked
def screen(
    subject: Subject, behavior: Behavior, method: Method = "default", *, layers: Layers = None, among: Among = None
) -> Scores:
    """Rank neurons by Δa, their mean activation with the behaviour minus without. It runs forward only.

    The default adds Δa/B (the dose, in budgets, that the contrast itself amounts to) and the write's cosine with the
    difference of mean residuals, each standardised within its layer. It does so at the last prompt token and over the
    first ten reply tokens, and merges the two rankings by each neuron's better rank. Attention-sink neurons score 0.
    `method="paper"` is the plain |Δa| at the last prompt token. `layers` is a band, such as `range(16, 28)`.
    An expert's neuron counts times its routing weight. `among` ranks an SAE's `Features` in place of neurons.
    """
    if method not in get_args(Method):
        raise ValueError(f'There is no screen {method!r}. Choose "default" or "paper".')
    features = candidates(subject, layers, among)
    if method == "paper":
        gap = activation_gaps(features, contrast_rows(subject, behavior, reply_tokens=0))
        measures = {"prompt": gap.prompt.where(features.budgets().isfinite(), torch.nan)}
        return ranked(features, measures, subject.settings("screen", behavior, ranker="Δa"))
    scores = contrast_scores(features, contrast_rows(subject, behavior))
    measures = {place: scores[f"Δa, {place}"] + scores[f"cosine, {place}"] for place in Gap._fields}
    return ranked(features, measures, subject.settings("screen", behavior, ranker="Δa/B and cosine"))


def contrast_scores(features: FeatureSet, rows: ContrastRows) -> dict[str, FeatureValues]:
    """Δa/B and the write's cosine with the contrast, at the prompt and over the reply, standardised within layers."""
    gaps, cosines = gaps_and_cosines(features, rows)
    builds_sink = _builds_sink(features)
    scores = {}
    for place, gap, cosine in zip(Gap._fields, gaps, cosines, strict=True):
        scores[f"Δa, {place}"] = features.standardised(gap.masked_fill(builds_sink, 0) / features.budgets())
        scores[f"cosine, {place}"] = features.standardised(cosine.masked_fill(builds_sink, 0))
    return scores


def _builds_sink(features: FeatureSet) -> Bool[Tensor, "feature"]:
    if features.saes:  # that token's residual is huge, and sets off features that have nothing to do with it
        return torch.zeros(len(features), dtype=torch.bool)
    subject, readers = features.subject, features.readers()
    seen = values_at(subject, [Row(subject.generic[0].prompt[:1])], list(readers))
    at_first_token = torch.cat([read(seen[site])[0] for site, read in readers.items()])
    dose = pd.Series((at_first_token.abs() / features.budgets()).numpy())
    usual = dose.groupby(features.table.layer).transform("median")
    return torch.tensor(((dose > SINK_DOSE) & (dose > SINK_MULTIPLE * usual)).to_numpy())
