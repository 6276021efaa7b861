"""Several doses at once: stacked, or mixed in pairs."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.doses import Dose, as_floats
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.tables import rates
from tl_window.model.subject import Subject
from tl_window.storage.result import Result


class Stack(Result, kind="Stack"):
    """A row per number `k` of neurons dosed at once, with the `rate` of hit, coherent replies."""

    def summary(self) -> str:
        best = self._table.loc[self._table.rate.idxmax()]
        return f"best at K = {best.k:.0f}, with rate {best.rate:.2f}"


class PairSearch(Result, kind="PairSearch"):
    """A row per pair of doses `g_a`, `g_b`, best first, with the `rate` of hit, coherent replies.

    The best of many pairs flatters itself; confirm it on other prompts.
    """

    def summary(self) -> str:
        table = self._table
        alone = table.rate[(table.g_a == 0) | (table.g_b == 0)].max()
        return f"best {table.rate[0]:.2f} at g = ({table.g_a[0]:.2f}, {table.g_b[0]:.2f}); one alone, {alone:.2f}"


def _checked(doses: Iterable[Dose], least: int) -> list[Dose]:
    given = list(doses)
    if len(given) < least or not all(isinstance(dose, Dose) for dose in given):
        raise ValueError(
            f'Give at least {least} doses, each on its controlling sign, such as tw.Dose("L21/F2122", -0.4).'
        )
    return given


@checked
def stack(subject: Subject, doses: Iterable[Dose], behavior: Behavior) -> Stack:
    """Apply the first dose, then the first two, and so on. Give them one size in budgets for the paper's test."""
    behavior.need_detector()
    given = _checked(doses, least=1)
    experiment = Experiment.of(subject, behavior, "stack", g=[dose.g for dose in given])
    conditions: list[Condition] = [({"k": 0, "added": ""}, [])]
    conditions += [({"k": k, "added": str(dose.target)}, given[:k]) for k, dose in enumerate(given, 1)]
    replies = experiment.table(conditions)
    table = rates(replies, ["k", "added"], subject.criteria.confidence)
    return Stack(table, experiment.settings, replies=replies).holding(dose.target for dose in given)


@checked
def search_pair(subject: Subject, a: Dose, b: Dose, behavior: Behavior, steps: int = 4) -> PairSearch:
    """Try every mix of two doses, each from none to its full size in `steps` equal steps."""
    behavior.need_detector()
    _checked([a, b], least=2)
    check_count("steps", steps)

    def fractions_of(dose: Dose) -> list[Dose]:
        return [replace(dose, g=g) for g in as_floats([dose.g * step / steps for step in range(steps + 1)])]

    experiment = Experiment.of(subject, behavior, "search_pair", a=str(a.target), b=str(b.target))
    mixes = product(fractions_of(a), fractions_of(b))
    # A pin of size 0 would ablate its neuron, where the first step stands for the other dose alone.
    replies = experiment.table([({"g_a": mix[0].g, "g_b": mix[1].g}, [own for own in mix if own.g]) for mix in mixes])
    table = rates(replies, ["g_a", "g_b"], subject.criteria.confidence)
    best_first = table.sort_values("rate", ascending=False, kind="stable")
    return PairSearch(best_first, experiment.settings, replies=replies).holding([a.target, b.target])
