"""The contrastive screen: rank features by how much their activation differs with the behaviour."""

from typing import Literal, get_args

import torch

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.model.features import FeatureSet, neurons_of
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.contrasts import activation_gaps, contrast_rows
from tl_window.ranking.needs import Needs
from tl_window.ranking.scores import Scores, ranked

Method = Literal["default", "paper"]
# Raise this with any change to how the screen ranks, so that folders do not keep their old candidates.
SCREEN_VERSION = 2


@Needs(contrast=True)
@checked
def screen(subject: Subject, behavior: Behavior, method: Method = "default", *, layers: Layers = None) -> Scores:
    """Rank neurons by Δa, their mean activation with the behaviour minus without. It runs forward only.

    The default reads the last prompt token and the first ten reply tokens, each as Δa/B (the dose, in budgets,
    that the contrast itself amounts to), and merges the two rankings by each neuron's better rank.
    `method="paper"` is the plain |Δa| at the last prompt token. `layers` is a band, such as `range(16, 28)`.
    """
    if method not in get_args(Method):
        raise ValueError(f'There is no screen {method!r}. Choose "default" or "paper".')
    return screen_features(neurons_of(subject, layers), behavior, method)


def screen_features(features: FeatureSet, behavior: Behavior, method: Method = "default") -> Scores:
    """The screen, over any candidates."""
    subject, budgets = features.subject, features.budgets()
    if method == "paper":
        gap = activation_gaps(features, contrast_rows(subject, behavior, reply_tokens=0))
        measures = {"prompt": gap.prompt.where(budgets.isfinite(), torch.nan)}
        return ranked(features, measures, subject.settings("screen", behavior, ranker="Δa"))
    gap = activation_gaps(features, contrast_rows(subject, behavior))
    measures = {"prompt": gap.prompt / budgets, "reply": gap.reply / budgets}
    return ranked(features, measures, subject.settings("screen", behavior, ranker="Δa/B"))
