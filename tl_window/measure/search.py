"""Find windows while running only the replies that decide an edge."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_rows
from tl_window.core.doses import Mode
from tl_window.core.targets import Branch, Target, Targets, both_signs
from tl_window.measure.experiments import Experiment
from tl_window.measure.outcomes import Outcomes, first_prompts
from tl_window.measure.policy import DOSES, Policy, prompt_order
from tl_window.measure.recording import recorded
from tl_window.measure.requests import Request, ScoredReply
from tl_window.measure.sweeps import Sweep, assemble, checked_targets, take_up, undosed_table
from tl_window.measure.verdicts import baseline_fault
from tl_window.measure.window_tables import Windows, windows
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

NumberedReplies = list[tuple[int, ScoredReply]]  # a branch's replies, each with its dose number


def search(
    experiment: Experiment,
    baseline: Sequence[ScoredReply],
    targets: Sequence[Target],
    when_open: Callable[[Branch], Iterable[Branch]] = lambda branch: (),
) -> Sweep:
    """The replies that place the edges on both signs of each target, all run in the same batches.

    `when_open` names more branches to take up as soon as one looks open, so that they share its last rounds.
    """
    settings, n_prompts = experiment.settings, len(experiment.prompt_ids)
    about_targets = take_up(experiment, targets)
    if baseline_fault(undosed_table(baseline, settings), settings):
        return assemble(experiment, baseline, [], about_targets)
    # With no detector there is only the ceiling to find, and one prompt will do.
    first = first_prompts(settings.behavior, n_prompts, settings.criteria) if experiment.detector else 1
    policy = Policy(first, settings.behavior.level, settings.criteria)
    orders = [prompt_order(n_prompts, dose, settings.criteria) for dose in range(len(DOSES))]
    undosed = [(0, each) for each in baseline]
    replies: dict[Branch, NumberedReplies] = {branch: [] for branch in both_signs(targets)}
    unopened = list(replies)

    def outcomes_of(branch: Branch) -> Outcomes:
        return _outcomes(undosed + replies[branch], n_prompts)

    for round_number in count(1):
        for branch in [branch for branch in unopened if outcomes_of(branch).proven_control().max() >= policy.level]:
            unopened.remove(branch)
            followers = list(when_open(branch))
            known = {other.target for other in replies}
            if new := list(dict.fromkeys(each.target for each in followers if each.target not in known)):
                about_targets = pd.concat([about_targets, take_up(experiment, new)])
            replies = {follower: [] for follower in followers} | replies

        asked: dict[Request, tuple[Branch, int]] = {}
        for branch in replies:
            outcomes = outcomes_of(branch)
            for number, total in policy.wanted(outcomes).items():
                done = outcomes.prompts_run[number] if number < outcomes.n_doses else 0
                dose = experiment.dose(branch.target, branch.sign * DOSES[number])
                asked |= {Request(prompt, (dose,)): (branch, number) for prompt in orders[number][done:total]}
        if not asked:
            break
        for scored in experiment.run(list(asked), f"search, round {round_number}"):
            branch, number = asked[scored.request]
            replies[branch].append((number, scored))
    return assemble(experiment, baseline, [scored for own in replies.values() for _, scored in own], about_targets)


def _outcomes(replies: NumberedReplies, n_prompts: int) -> Outcomes:
    return Outcomes.of_replies(
        n_prompts,
        dose=[number for number, _ in replies],
        prompt=[scored.request.prompt for _, scored in replies],
        draw=[scored.request.draw for _, scored in replies],
        hit=[bool(scored.hit) for _, scored in replies],
        coherent=[bool(scored.coherent) for _, scored in replies],
    )


def check_search_size(n_targets: int, behavior: Behavior) -> None:
    """Refuse a search that could need more replies than one result should hold."""
    check_rows(2 * n_targets * (len(DOSES) - 1) * len(behavior.prompts))


def find_windows(
    subject: Subject,
    targets: Targets,
    behavior: Behavior,
    *,
    mode: Mode | None = None,
    gate: Gate = "default",
    start: int | None = None,
    out: PathLike | None = None,
) -> Windows:
    """The windows of `tw.windows(tw.sweep(...))`, from about a quarter of its replies.

    By default a neuron is injected, or dosed through its activation where a norm follows the MLP.
    """
    behavior.need_detector()
    found = checked_targets(subject, targets, mode, start)
    check_search_size(len(found), behavior)
    keys = [target.key for target in found]
    planned = Experiment.of(
        subject, behavior, "find_windows", gate, mode=mode, start=start, cut_loops=True, targets=keys
    )
    with recorded(planned, out) as experiment:
        result = windows(search(experiment, experiment.baseline(), found))
        if folder := experiment.store.folder:
            result.save(folder / "windows.parquet")
    return result
