"""The main job: a cascade from every neuron to the few that control a behaviour."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.prompts import Prompt
from tl_window.core.settings import Json
from tl_window.core.targets import both_signs
from tl_window.core.wording import worded
from tl_window.jobs.verification import finished, verify
from tl_window.measure.experiments import Experiment
from tl_window.measure.pilots import pilot
from tl_window.measure.recording import recorded
from tl_window.measure.search import check_search_size
from tl_window.measure.sweeps import undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows
from tl_window.model.features import Among, FeatureSet, candidates
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.examples import ContrastReplies, contrast_replies, first_contrast_prompts
from tl_window.ranking.pools import FEWEST_SELECTION_PROMPTS, measured_on, split_prompts
from tl_window.ranking.probes import PROBE_VERSION, probe_dose
from tl_window.ranking.screens import SCREEN_VERSION
from tl_window.ranking.shortlists import clues_of, margins_on, shortlist
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike
from tl_window.storage.keys import digest

# Every strong pilot gets its window. Fair ones fill up to the first count, and any that hit at all up to the second.
FAIR_FINALISTS, ANY_FINALISTS = 8, 3
FAIR_SHARE = 0.7  # of the level


@checked
def discover(
    subject: Subject,
    behavior: Behavior,
    k: int = 20,
    *,
    layers: Layers = None,
    among: Among = None,
    effort: float = 1,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Windows:
    """Find the neurons that control a behaviour, and their windows: open ones first, and the best of those first.

    Cheap scores of every neuron give a shortlist, a dosed probe thins it, and a few pilot replies choose up to `k`
    neurons, which get windows on the signs that showed something. All choosing is done on other prompts than the
    windows'. `effort` scales the shortlist; at 1,000 every neuron of most models is probed. A window is `nonspecific`
    if `controls` matched random neurons show the behaviour too. `among` searches an SAE's `Features` instead.

    `tables["funnel"]` counts each stage, and `tables["pilots"]` has the pilots. With `out`, the run builds on the
    replies in that folder, and leaves `windows.csv`, `windows.parquet` and `report.html` in it.
    """
    check_count("k", k)
    check_count("controls", controls, least=0)
    if not (isinstance(effort, Real) and 0 < effort < math.inf):
        raise ValueError(
            f"The effort is {effort!r}. Give a number above 0: 1 is the default, and 1000 probes everything."
        )
    behavior.need_detector()
    behavior.need_contrast()
    check_search_size(k, behavior)
    features = candidates(subject, layers, among)
    band = None if layers is None else features.layers
    selection, tested = split_prompts(behavior, FEWEST_SELECTION_PROMPTS)
    details = {"k": k, "layers": band, "effort": effort, "controls": controls, **features.details}
    planned = Experiment.of(subject, measured_on(behavior, tested), "discover", gate, cut_loops=True, **details)

    with recorded(planned, out) as experiment:
        # One batch of undosed replies serves every stage.
        together = experiment.asking([*tested, *selection, *first_contrast_prompts(experiment.behavior)])
        together.replies(together.on_every_prompt())
        baseline = experiment.baseline()
        if baseline_fault(undosed_table(baseline, experiment.settings), experiment.settings):
            anyone = both_signs(features.targets(list(features.ids[features.budgets().isfinite().numpy()][:1])))
            return finished(experiment, verify(experiment, baseline, anyone, controls))  # the verdict says why

        replies = contrast_replies(experiment)
        if not replies.is_shown:
            caution = _never_shown(replies)
            warnings.warn(caution, stacklevel=3)
            experiment = replace(experiment, settings=experiment.settings.with_details(caution=caution))
        listed = _remembered_shortlist(experiment, features, replies, selection, effort)
        pilots = pd.DataFrame(listed["best"])
        branches = features.branches(pilots)
        onset = int(np.median([onset for onset in replies.onsets if onset])) if replies.is_shown else None
        pilots = pilots.join(pilot(experiment.asking(selection), branches, listed["g"], onset), how="inner")

        finalists = _finalists(pilots, k, behavior.level)
        found = verify(experiment, baseline, [branches[i] for i in finalists], controls)
        counts = {
            experiment.settings.candidates: len(features),
            "shortlisted": listed["shortlisted"],
            "probed": listed["probed"],
            "piloted": len(pilots),
            "hit": int((pilots.hits > 0).sum()),
            "searched": len(finalists),
            "controllers": len(found.controllers),
        }
        funnel = pd.DataFrame({"stage": list(counts), "kept": list(counts.values())})
        return finished(experiment, found, funnel=funnel, pilots=pilots)


def _never_shown(replies: ContrastReplies) -> str:
    return (
        "The detector fired on no reply to the first contrast list, such as "
        f"{replies.with_it[0].text[:80]!r}, so the search has little to go on. Check the detector, and use prompts "
        f"on which this model shows the behaviour, or {worded('chats that end with an example of it', 'a [margin]')}"
    )


def _remembered_shortlist(
    experiment: Experiment, features: FeatureSet, replies: ContrastReplies, selection: Sequence[Prompt], effort: float
) -> Json:
    """The shortlist and the probe's dose `g`. The store keeps them, so that a resumed run pilots the same branches."""
    subject, behavior = experiment.subject, experiment.behavior
    margins = margins_on(experiment, selection)

    def compute() -> Json:
        g = probe_dose(subject)
        found = shortlist(features, clues_of(experiment, replies, margins), g, effort)
        return found._asdict() | {"best": found.best.to_dict("list"), "g": g}

    contrast = [subject.encode(side, system=behavior.system) for side in behavior.need_contrast()]
    evidence = contrast, replies.onsets, behavior.horizon, [own.key for own in margins]
    versions = SCREEN_VERSION, PROBE_VERSION, subject.criteria.seed
    searched = features.details or [features.layers, len(features)]
    key = digest("shortlist", versions, experiment.keys.hooks, evidence, searched, float(effort))
    return experiment.store.remember(key, compute)


def _finalists(pilots: pd.DataFrame, k: int, level: float) -> list[int]:
    """The rows of the branches that get windows, best first, of at most `k` neurons."""
    showing = pilots[pilots.rate > 0].sort_values(["rate", "hits"], ascending=False, kind="stable")
    strong, fair = ((showing.rate >= bar).sum() for bar in ((1 + level) / 2, FAIR_SHARE * level))
    best = showing.head(max(strong, min(fair, FAIR_FINALISTS), ANY_FINALISTS))
    return best.index[best.target.isin(best.target.unique()[:k])].tolist()
