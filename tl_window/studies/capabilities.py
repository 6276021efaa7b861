"""The price of a dose: can the model still do a task?"""

from collections.abc import Iterable
from typing import overload

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.functions import ReplyTest
from tl_window.behaviors.quiz import QUIZ, HasAnswer, Quiz
from tl_window.core.doses import Dose, Pin, as_doses
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.identity import check_same_model
from tl_window.measure.sweeps import DOSE_COLUMNS, Sweep
from tl_window.measure.tables import gated, rates, scores_of
from tl_window.measure.window_tables import Windows
from tl_window.model.subject import Subject
from tl_window.scoring.detectors import DetectorScorer
from tl_window.storage.result import Result

Doses = Windows | Dose | Iterable[Dose]


class Capability(Result, kind="Capability"):
    """Per target and dose: the share `hit` (leverage), and the `rate` that is also coherent and capable (reach)."""

    def summary(self) -> str:
        return f"the behaviour outruns capability by at most {(self._table.hit - self._table.rate).max():.2f}"


class Price(Result, kind="Price"):
    """A row for the undosed model and for each dose: the `rate` of coherent replies that have the right answer, and
    how much of it is `lost`. `tables["replies"]` has the text."""

    shown = ("target", "g", "n", "coherent", "rate", "rate_low", "rate_high", "lost")

    def summary(self) -> str:
        undosed = self._table.iloc[0]
        return f"undosed, the model answers {undosed['count']} of {undosed.n} questions"


@overload
def capability(sweep: Sweep, capable: ReplyTest | None = None) -> Capability: ...
@overload
def capability(subject: Subject, doses: Doses, /, *, questions: Quiz = QUIZ) -> Price: ...
def capability(
    sweep: Sweep | Subject, capable: ReplyTest | Doses | None = None, *, questions: Quiz = QUIZ
) -> Capability | Price:
    """What a dose costs, in one of two ways.

    `capability(subject, doses)`: the share of 24 easy `questions` that are still answered, under each `Dose` by itself,
    or at the peak of each open window of a `Windows`. Your own are a dict of answers.
    `capability(sweep, capable)`: a sweep's raw behaviour, against its replies that are also coherent and, by
    `capable(prompt, reply)`, do the task.
    """
    if isinstance(sweep, Sweep) and (capable is None or callable(capable)) and questions is QUIZ:
        return _leverage_and_reach(sweep, capable)
    if isinstance(sweep, Subject) and isinstance(capable, Windows | Dose | Iterable):
        return _price(sweep, capable, questions)
    raise TypeError(
        "Call tw.capability(subject, doses) with a tw.Dose, a list of them or some windows; or "
        "tw.capability(sweep, capable) with a result of tw.sweep and a function of the prompt and reply."
    )


def _price(subject: Subject, doses: Doses, questions: Quiz) -> Price:
    has_answer = HasAnswer(questions)
    experiment = Experiment.of(subject, Behavior(list(questions), has_answer, name="quiz"), "capability")
    if isinstance(doses, Windows):
        check_same_model(doses.settings, experiment.settings)
        doses = doses.doses
    conditions: list[Condition] = [({"target": "undosed", "g": 0.0, "dose": 0}, [])]
    given = as_doses(doses)
    for number, dose in enumerate(given, 1):
        g = dose.value / subject.budget(dose.target) if isinstance(dose, Pin) else dose.g
        conditions.append(({"target": str(dose.target), "g": g, "dose": number}, [dose]))
    replies = experiment.table(conditions)
    table = rates(replies, [*DOSE_COLUMNS, "dose"], subject.criteria.confidence).drop(columns="dose")
    price = Price(table.assign(lost=table.rate[0] - table.rate), experiment.settings, replies=replies)
    return price.holding(dose.target for dose in given)


def _leverage_and_reach(sweep: Sweep, capable: ReplyTest | None) -> Capability:
    table = gated(sweep.to_frame()).copy()
    if capable is not None:
        table["coherent"] &= scores_of(table, DetectorScorer(capable), DOSE_COLUMNS).fillna(False)
    found = rates(table, DOSE_COLUMNS, sweep.settings.criteria.confidence).rename(columns={"coherent": "capable"})
    found.insert(2, "cosine", sweep.cosines_of(found))
    return Capability(found, sweep.settings.for_call("capability"))
