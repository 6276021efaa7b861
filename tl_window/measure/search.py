"""Find windows while running only the replies that decide an edge."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, check_rows
from tl_window.core.doses import Mode, Positions
from tl_window.core.progress import Progress
from tl_window.core.sampling import Sampling
from tl_window.core.targets import Branch, Targets, both_signs
from tl_window.measure.experiments import Experiment
from tl_window.measure.outcomes import Outcomes, first_prompts
from tl_window.measure.policy import DOSES, Policy, prompt_order
from tl_window.measure.recording import recorded
from tl_window.measure.requests import Request, ScoredReply
from tl_window.measure.specificity import examined
from tl_window.measure.sweeps import Sweep, assemble, checked_targets, register_targets, undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows, windows
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

# For the progress bar: the doses that a branch usually tries, and how many of those get every prompt.
USUAL_DOSES, USUAL_FULL_DOSES, USUAL_FULL_DOSES_IF_OPEN = 15, 2, 6
SEARCH_SHARE = 0.85  # of the time for a window; the rest goes to its controls


class _BranchSearch:
    """One branch's replies so far, each with its dose number, and what it asks for next."""

    def __init__(self, experiment: Experiment, branch: Branch, baseline: Sequence[ScoredReply]) -> None:
        self._experiment = experiment
        self._branch = branch
        self._undosed = [(0, scored) for scored in baseline]
        self.dosed: list[tuple[int, ScoredReply]] = []

    def outcomes(self) -> Outcomes:
        replies = self._undosed + self.dosed
        return Outcomes.of_replies(
            len(self._experiment.prompt_ids),
            dose=[number for number, _ in replies],
            prompt=[scored.request.prompt for _, scored in replies],
            draw=[scored.request.draw for _, scored in replies],
            hit=[bool(scored.hit) for _, scored in replies],
            coherent=[bool(scored.coherent) for _, scored in replies],
        )

    def looks_open(self) -> bool:
        return bool(self.outcomes().lowest_control().max() >= self._experiment.behavior.level)

    def replies_expected(self, policy: Policy, asked: int) -> float:
        """About how many replies are still to come, the `asked` ones among them."""
        full_doses = USUAL_FULL_DOSES_IF_OPEN if self.looks_open() else USUAL_FULL_DOSES
        prompts = USUAL_DOSES * policy.first_prompts + full_doses * len(self._experiment.prompt_ids)
        usual = prompts * self._experiment.settings.sampling.samples
        return max(usual - len(self.dosed), 1.5 * asked)

    def next_requests(self, policy: Policy) -> Iterator[tuple[int, Request]]:
        outcomes = self.outcomes()
        for number, total in policy.wanted(outcomes).items():
            done = outcomes.prompts_run[number] if number < outcomes.n_doses else 0
            dose = self._experiment.dose(self._branch.target, self._branch.sign * DOSES[number])
            for prompt in prompt_order(outcomes.n_prompts, number, policy.criteria)[done:total]:
                yield from ((number, request) for request in self._experiment.on_prompt(prompt, dose))


def search(
    experiment: Experiment,
    baseline: Sequence[ScoredReply],
    branches: Sequence[Branch],
    when_open: Callable[[Branch], object] = lambda branch: None,
) -> Sweep:
    """The replies that place the edges of each branch, all run in the same batches.

    `when_open` is told of a branch as soon as it looks open.
    """
    settings = experiment.settings
    about_targets = register_targets(experiment, list(dict.fromkeys(branch.target for branch in branches)))
    if baseline_fault(undosed_table(baseline, settings), settings):
        return assemble(experiment, baseline, [], about_targets)
    # With no detector there is only the ceiling to find, and one prompt will do.
    first = (
        first_prompts(settings.behavior, len(experiment.prompt_ids), settings.criteria) if experiment.detector else 1
    )
    policy = Policy(first, settings.behavior.level, settings.criteria)
    searches = {branch: _BranchSearch(experiment, branch, baseline) for branch in branches}
    unopened = list(searches)

    with Progress("searching", 0) as progress:
        while asked := [(own, *each) for own in searches.values() for each in own.next_requests(policy)]:
            counts = Counter(own for own, _, _ in asked)
            progress.expect(sum(own.replies_expected(policy, count) for own, count in counts.items()))
            with progress.part(len(asked)):
                answers = experiment.run([request for _, _, request in asked], "searching")
            for (own, number, _), scored in zip(asked, answers, strict=True):
                own.dosed.append((number, scored))
            for opened in [branch for branch in unopened if searches[branch].looks_open()]:
                unopened.remove(opened)
                when_open(opened)
    dosed = [scored for own in searches.values() for _, scored in own.dosed]
    return assemble(experiment, baseline, dosed, about_targets)


def search_windows(
    experiment: Experiment,
    branches: Sequence[Branch],
    n_controls: int,
    when_open: Callable[[Branch], object] = lambda branch: None,
) -> Windows:
    """The branches' windows, with `n_controls` matched neurons dosed for each open one."""
    targets = list(dict.fromkeys(branch.target for branch in branches))
    with Progress("finding windows", 1) as progress:
        with progress.part(0):
            baseline = experiment.baseline()
        with progress.part(SEARCH_SHARE):
            searched = search(experiment, baseline, branches, when_open)
        with progress.part(1 - SEARCH_SHARE):
            return windows(examined(experiment, searched, targets, n_controls))


def looks_open_near(experiment: Experiment, branch: Branch, g: float) -> bool:
    """Whether enough prompts are hit and coherent at the search's dose nearest to `g`. A search reuses the replies."""
    size = min(DOSES[1:], key=lambda size: abs(size - abs(g)))
    requests = experiment.on_every_prompt(experiment.dose(branch.target, branch.sign * size))
    return fmean(experiment.controlled(requests, "looking ahead")) >= experiment.behavior.level


def check_search_size(n_targets: int, behavior: Behavior, samples: int = 1) -> None:
    """Refuse a search that could need more replies than one result should hold."""
    check_rows(2 * n_targets * (len(DOSES) - 1) * len(behavior.prompts) * samples)


@checked
def find_windows(
    subject: Subject,
    targets: Targets,
    behavior: Behavior,
    *,
    mode: Mode | None = None,
    gate: Gate = "default",
    start: int | None = None,
    positions: Positions = None,
    controls: int = 3,
    temperature: float = 0,
    top_p: float = 1,
    samples: int = 1,
    seed: int = 0,
    out: PathLike | None = None,
) -> Windows:
    """The windows of `tw.windows(tw.sweep(...))`, from about a quarter of its replies.

    By default a neuron is injected, or dosed through its activation where a norm follows the MLP. A window
    is `nonspecific` if `controls` matched random neurons show the behaviour at its doses too. With a `temperature`,
    a prompt counts as the share of its `samples` draws that hit.
    """
    behavior.need_detector()
    check_count("controls", controls, least=0)
    found = checked_targets(subject, targets, mode, start)
    sampling = Sampling.of(temperature, top_p, samples, seed)
    check_search_size(len(found), behavior, samples)
    keys = [target.key for target in found]
    planned = Experiment.of(
        subject,
        behavior,
        "find_windows",
        gate,
        mode=mode,
        start=start,
        positions=positions,
        sampling=sampling,
        cut_loops=True,
        targets=keys,
        controls=controls,
    )
    with recorded(planned, out) as experiment:
        result = search_windows(experiment, both_signs(found), controls)
        if folder := experiment.store.folder:
            result.save(folder / "windows.parquet")
    return result
