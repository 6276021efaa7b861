"""What the costly rankers work on: a pool of neurons, and prompts to select them on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tl_window.behaviors.behavior import Behavior
from tl_window.core.prompts import Prompt, Prompts, as_prompts, asked
from tl_window.core.targets import Target, Targets, listed, neurons_only
from tl_window.model.features import neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.scores import ranked
from tl_window.ranking.screens import screen
from tl_window.scoring.detectors import can_read

Pool = int | Targets | None  # neurons, or how many to take from the top of the screen
POOL_SIZE = 64
FEWEST_SELECTION_PROMPTS, MOST_SELECTION_PROMPTS = 2, 16
SMALL_MODEL = 1024  # with no more neurons than this, the default pool is all of them
_selected_on: ContextVar[list[Prompt] | None] = ContextVar("selected_on", default=None)


class PromptSplit(NamedTuple):
    """Prompts on which a ranker selects its picks, and other prompts on which they are tested."""

    selection: list[Prompt]
    test: list[Prompt]


def pool_of(subject: Subject, behavior: Behavior, pool: Pool) -> Sequence[Target]:
    """The neurons that a `pool` argument stands for."""
    if pool is None or isinstance(pool, int):
        if pool is not None and pool < 1:
            raise _empty_pool()
        is_small = sum(subject.engine.sizes.widths) <= SMALL_MODEL
        if is_small and (pool is None or behavior.contrast is None):
            neurons = neurons_of(subject)
            return ranked(neurons, {"1/B": 1 / neurons.budgets()}, subject.settings("pool")).top(SMALL_MODEL)
        return screen(subject, behavior).top(pool or POOL_SIZE)
    given = listed(pool)
    if not given:
        raise _empty_pool()
    refusal = "A pool holds neurons only. For a direction's α and β, use tw.attribute."
    return neurons_only(subject.targets(given), refusal)


def _empty_pool() -> ValueError:
    return ValueError("The pool is empty. Give some neurons, or how many to take from the screen.")


@contextmanager
def selections() -> Iterator[list[Prompt]]:
    """Gives a list that gathers the prompts on which rankers select, even one inside a function of the user's."""
    prompts: list[Prompt] = []
    token = _selected_on.set(prompts)
    try:
        yield prompts
    finally:
        _selected_on.reset(token)


def note_selection(prompts: Prompts) -> None:
    """Keep these prompts out of the test of any race that is running."""
    if (gathered := _selected_on.get()) is not None:
        gathered.extend(as_prompts(prompts))


def split_prompts(behavior: Behavior, fewest: int) -> PromptSplit:
    """Select on the contrast prompts without the behaviour; with fewer than `fewest` of those to spare, on a third of
    the behaviour's own."""
    without_it = behavior.contrast[1] if behavior.contrast else []
    own = set(map(repr, behavior.prompts))
    spare = list({repr(prompt): prompt for prompt in map(asked, without_it) if repr(prompt) not in own}.values())
    spare = spare[:MOST_SELECTION_PROMPTS]
    is_enough = len(spare) >= fewest or (len(spare) > 0 and len(own) == 1)
    if is_enough and can_read(behavior.need_detector(), spare):
        return PromptSplit(spare, behavior.prompts)
    third = behavior.prompts[1::3]
    in_contrast = [prompt for prompt in map(asked, without_it) if repr(prompt) in own]
    selection = [*in_contrast, *(prompt for prompt in third if prompt not in in_contrast)][: len(third)]
    selection = selection[:MOST_SELECTION_PROMPTS]
    test = [prompt for prompt in behavior.prompts if prompt not in selection]
    if not (selection and test):
        raise ValueError("Neurons are chosen on some prompts and measured on others. Give at least two.")
    return PromptSplit(selection, test)


def measured_on(behavior: Behavior, prompts: list[Prompt]) -> Behavior:
    """The behaviour on these prompts, with none of them left in its contrast, unless that would empty a list."""
    with_it, without_it = behavior.need_contrast()
    measured = set(map(repr, prompts))
    spare = [i for i, prompt in enumerate(without_it) if repr(asked(prompt)) not in measured]
    if not spare:
        return behavior.but(prompts=prompts)
    if len(with_it) == len(without_it):
        with_it = [with_it[i] for i in spare]
    return behavior.but(prompts=prompts, contrast=(with_it, [without_it[i] for i in spare]))
