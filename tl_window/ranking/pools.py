"""What the costly rankers work on: a pool of neurons, and prompts to select them on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tl_window.behaviors.behavior import Behavior
from tl_window.core.criteria import Criteria
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.replies import Reply
from tl_window.core.targets import Neuron, Targets, listed, neurons_only
from tl_window.model.features import neurons_of
from tl_window.model.subject import Subject
from tl_window.ranking.scores import ranked
from tl_window.ranking.screens import screen
from tl_window.scoring.detectors import DetectorScorer

Pool = int | Targets | None  # neurons, or how many to take from the top of the screen
POOL_SIZE = 64
SMALL_MODEL = 1024  # with no more neurons than this, the default pool is all of them
_selected_on: ContextVar[list[Prompt] | None] = ContextVar("selected_on", default=None)


class PromptSplit(NamedTuple):
    """Prompts on which a ranker selects its picks, and other prompts on which they are tested."""

    selection: list[Prompt]
    test: list[Prompt]


def pool_of(subject: Subject, behavior: Behavior, pool: Pool) -> list[Neuron]:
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


def split_prompts(behavior: Behavior, criteria: Criteria) -> PromptSplit:
    """Select on the contrast prompts without the behaviour; failing those, on a third of the behaviour's own."""
    without_it = behavior.contrast[1] if behavior.contrast else []
    spare = [prompt for prompt in without_it if prompt not in behavior.prompts]
    try:
        DetectorScorer(behavior.need_detector())(spare, [Reply("")] * len(spare))
    except LookupError:  # a detector that knows only its own prompts
        spare = []
    if len(spare) >= criteria.selection_prompts:
        return PromptSplit(spare, behavior.prompts)
    selection = behavior.prompts[1::3]
    test = [prompt for prompt in behavior.prompts if prompt not in selection]
    if not (selection and test):
        raise ValueError("The causal filter selects on some prompts and is scored on others. Give at least two.")
    return PromptSplit(selection, test)
