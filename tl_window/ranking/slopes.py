"""First-order scores of every feature, each from a backward pass or a few."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.engine import ForcedBatch
from tl_window.model.features import FeatureSet, FeatureValues
from tl_window.ranking.attribution import margin_derivatives
from tl_window.ranking.examples import Example
from tl_window.ranking.margins import MarginRows


def margin_slopes(features: FeatureSet, prompts: Sequence[MarginRows], relevance: bool = False) -> FeatureValues:
    """Bα of a margin, in nats per budget; with `relevance`, by RelP's rules."""
    found = margin_derivatives(features.subject, prompts, features.layers, relevance=relevance)
    return features.budgets() * features.projections(found.gradient)


def example_slopes(features: FeatureSet, examples: Sequence[Example], relevance: bool = False) -> FeatureValues:
    """The same for the mean share of the examples' gap that is closed."""

    def closed(batch: ForcedBatch) -> Float[Tensor, ""]:
        own = examples[batch.part]
        nats = batch.run().log_probs([token for example in own for token in example.tokens])
        weights = np.concatenate([example.decisive / example.gap for example in own]) / len(examples)
        return nats @ nats.new_tensor(weights)

    groups = [[example.row()] for example in examples]
    found = features.subject.engine.differentiate(groups, closed, features.layers, relevance=relevance)
    return features.budgets() * features.projections(found.gradient)


def disturbances(features: FeatureSet) -> FeatureValues:
    """B·√(vᵀFv): how much a dose of one budget disturbs the model's predictions, to first order.

    The Fisher information F is estimated from tokens sampled along the calibration's replies, one reply at a time.
    """
    subject = features.subject
    generator = torch.Generator().manual_seed(subject.criteria.seed)

    def sampled(batch: ForcedBatch) -> Float[Tensor, ""]:
        nats = batch.run().logits().log_softmax(-1)
        tokens = torch.multinomial(nats.detach().exp().cpu(), 1, generator=generator)
        return nats.gather(1, tokens.to(nats.device)).sum()

    gradients = [
        subject.engine.differentiate([[row]], sampled, features.layers).gradient for row in subject.generic[:12]
    ]
    slopes = torch.stack([features.projections(gradient) for gradient in gradients])
    return features.budgets() * slopes.square().mean(0).sqrt()
