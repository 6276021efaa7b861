"""The stages of a discovery that come before any dosed reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from tl_window.core.prompts import Prompt
from tl_window.core.settings import Json
from tl_window.core.targets import Branch
from tl_window.measure.experiments import Experiment
from tl_window.model.features import FeatureSet
from tl_window.ranking.examples import ContrastReplies
from tl_window.ranking.margins import MarginRows
from tl_window.ranking.probes import PROBE_VERSION, probe_dose
from tl_window.ranking.screens import SCREEN_VERSION
from tl_window.ranking.shortlists import Clues, Shortlist, cheap_scores, clues_of, margins_on, shortlist
from tl_window.storage.keys import digest

FAVOURITES = 4


@dataclass(frozen=True)
class Screening:
    """The store keeps each stage's answer, so that a resumed run, and every process, pilots the same branches."""

    experiment: Experiment
    features: FeatureSet
    replies: ContrastReplies
    selection: Sequence[Prompt]

    @cached_property
    def dose(self) -> float:
        """The probe's dose g."""
        return float(self._remembered(["dose"], lambda: {"g": probe_dose(self.experiment.subject)})["g"])

    def favourites(self) -> list[Branch]:
        """The best few by the cheap scores alone."""

        def compute() -> Json:
            return self._cheap_scores.nlargest(FAVOURITES, "sum")[["target", "sign"]].to_dict("list")

        return self.features.branches(pd.DataFrame(self._remembered(["favourites", FAVOURITES], compute)))

    def shortlist(self, effort: float) -> Shortlist:
        """The branches to pilot."""
        g = self.dose

        def compute() -> Json:
            found = shortlist(self.features, self._clues, self._cheap_scores, g, effort)
            return found._asdict() | {"best": found.best.to_dict("list")}

        kept = self._remembered(["shortlist", float(effort)], compute)
        return Shortlist(pd.DataFrame(kept["best"]), kept["shortlisted"], kept["probed"])

    @cached_property
    def _margins(self) -> list[MarginRows]:
        return margins_on(self.experiment, self.selection)

    @cached_property
    def _clues(self) -> Clues:
        return clues_of(self.experiment, self.replies, self._margins)

    @cached_property
    def _cheap_scores(self) -> pd.DataFrame:
        return cheap_scores(self.features, self._clues)

    def _remembered(self, stage: list[object], compute: Callable[[], Json]) -> Json:
        experiment, features = self.experiment, self.features
        subject, behavior = experiment.subject, experiment.behavior
        contrast = [subject.encode(side, system=behavior.system) for side in behavior.need_contrast()]
        evidence = contrast, self.replies.onsets, behavior.horizon, [own.key for own in self._margins]
        versions = SCREEN_VERSION, PROBE_VERSION, subject.criteria.seed
        searched = features.details or [features.layers, len(features)]
        return experiment.store.remember(digest(stage, versions, experiment.keys.hooks, evidence, searched), compute)
