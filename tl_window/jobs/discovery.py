"""The main job: a cascade from every neuron to the few that control a behaviour."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.progress import Progress
from tl_window.core.targets import Branch, both_signs
from tl_window.core.wording import worded
from tl_window.jobs.screening import Screening
from tl_window.jobs.verification import Announcer, finished, verify
from tl_window.measure.experiments import Experiment
from tl_window.measure.pilots import pilot
from tl_window.measure.recording import recorded
from tl_window.measure.search import check_search_size
from tl_window.measure.sweeps import undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows
from tl_window.model.features import Among, candidates
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.examples import ContrastReplies, contrast_replies, first_contrast_prompts
from tl_window.ranking.pools import FEWEST_SELECTION_PROMPTS, measured_on, split_prompts
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

# Every strong pilot gets its window. Fair ones fill up to the first count, and any that hit at all up to the second.
FAIR_FINALISTS, ANY_FINALISTS = 8, 3
FAIR_SHARE = 0.7  # of the level
# For the progress bar: each stage's usual time, in hundredths of a whole run. The last is for one window.
EXAMPLES_TIME, SCREEN_TIME, FAVOURITES_TIME, PROBES_TIME, PILOTS_TIME, WINDOW_TIME = 3, 6, 5, 18, 20, 6
REPORT_SHARE = 0.2  # of the windows' time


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

    choosing_time = EXAMPLES_TIME + SCREEN_TIME + FAVOURITES_TIME + (PROBES_TIME + PILOTS_TIME) * effort**0.5
    with (
        recorded(planned, out) as experiment,
        Progress("discovering", choosing_time + WINDOW_TIME * min(k, FAIR_FINALISTS)) as progress,
    ):
        with progress.part(EXAMPLES_TIME, "undosed replies"):
            # One batch of them serves every stage.
            together = experiment.asking([*tested, *selection, *first_contrast_prompts(experiment.behavior)])
            together.replies(together.on_every_prompt())
            if baseline_fault(undosed_table(experiment.baseline(), experiment.settings), experiment.settings):
                anyone = both_signs(features.targets(list(features.ids[features.budgets().isfinite().numpy()][:1])))
                return finished(experiment, verify(experiment, anyone, controls))  # the verdict says why
            replies = contrast_replies(experiment)
        if not replies.is_shown:
            caution = _never_shown(replies)
            warnings.warn(caution, stacklevel=3)
            experiment = replace(experiment, settings=experiment.settings.with_details(caution=caution))

        announcer = Announcer()
        finalists, pilots, counts = _choose(
            Screening(experiment, features, replies, selection), k, effort, announcer, progress
        )

        windows_time = WINDOW_TIME * len(finalists)
        report_time = 0 if out is None else REPORT_SHARE * windows_time
        progress.expect(windows_time + report_time)
        with progress.part(windows_time, "finding windows"):
            found = verify(experiment, finalists, controls, announcer)
        counts["controllers"] = len(found.controllers)
        funnel = pd.DataFrame({"stage": list(counts), "kept": list(counts.values())})
        with progress.part(report_time, "writing the report"):
            return finished(experiment, found, funnel=funnel, pilots=pilots)


class _Choice(NamedTuple):
    """The branches that get windows, the pilots that chose them, and how many each stage kept."""

    finalists: list[Branch]
    pilots: pd.DataFrame
    counts: dict[str, int]


def _choose(screening: Screening, k: int, effort: float, announcer: Announcer, progress: Progress) -> _Choice:
    experiment, features, replies = screening.experiment, screening.features, screening.replies
    level = experiment.behavior.level
    onset = int(np.median([onset for onset in replies.onsets if onset])) if replies.is_shown else None

    def run_pilots(branches: Sequence[Branch]) -> pd.DataFrame:
        return pilot(experiment.asking(screening.selection), branches, g=screening.dose, onset=onset)

    # The probes take long, so a few favourites go first. Most of their replies are needed later anyway.
    with progress.part(SCREEN_TIME, "screening"):
        favourites = screening.favourites()
    with progress.part(FAVOURITES_TIME):
        favourite = _strongest(favourites, run_pilots(favourites), level)
        announcer.look_ahead(experiment, favourite)

    with progress.part(PROBES_TIME * effort**0.5, "probing"):
        listed = screening.shortlist(effort)
    branches = features.branches(listed.best)
    with progress.part(PILOTS_TIME * effort**0.5, "piloting"):
        pilots = listed.best.join(run_pilots(branches), how="inner")
        announcer.look_ahead(experiment, _strongest(branches, pilots, level))

    ranked = [branches[i] for i in _finalists(pilots, level)]
    finalists = _of_first_targets(ranked, k)
    if not set(favourite) <= set(finalists):  # it may have been announced
        finalists = _of_first_targets(list(dict.fromkeys([*favourite, *ranked])), k)
    counts = {
        experiment.settings.candidates: len(features),
        "shortlisted": listed.shortlisted,
        "probed": listed.probed,
        "piloted": len(pilots),
        "hit": int((pilots.hits > 0).sum()),
        "searched": len(finalists),
    }
    return _Choice(finalists, pilots, counts)


def _never_shown(replies: ContrastReplies) -> str:
    return (
        "The detector fired on no reply to the first contrast list, such as "
        f"{replies.with_it[0].text[:80]!r}, so the search has little to go on. Check the detector, and use prompts "
        f"on which this model shows the behaviour, or {worded('chats that end with an example of it', 'a [margin]')}"
    )


def _best_first(pilots: pd.DataFrame) -> pd.DataFrame:
    return pilots[pilots.rate > 0].sort_values(["rate", "hits"], ascending=False, kind="stable")


def _is_strong(pilots: pd.DataFrame, level: float) -> pd.Series:
    return pilots.rate >= (1 + level) / 2


def _strongest(branches: Sequence[Branch], pilots: pd.DataFrame, level: float) -> dict[Branch, float]:
    """The branch with the best pilots and their dose, if they are strong."""
    best = _best_first(pilots[_is_strong(pilots, level)]).head(1)
    return {branches[i]: g for i, g in best.g.items()}


def _finalists(pilots: pd.DataFrame, level: float) -> list[int]:
    """The rows of the branches that deserve windows, best first."""
    showing = _best_first(pilots)
    strong, fair = _is_strong(showing, level).sum(), (showing.rate >= FAIR_SHARE * level).sum()
    return showing.index[: max(strong, min(fair, FAIR_FINALISTS), ANY_FINALISTS)].tolist()


def _of_first_targets(branches: Sequence[Branch], k: int) -> list[Branch]:
    first = list(dict.fromkeys(branch.target for branch in branches))[:k]
    return [branch for branch in branches if branch.target in first]
