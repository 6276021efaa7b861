"""What a neuron or direction does, with no behaviour in mind."""

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.questions import QUESTIONS, VARIED_PROMPTS
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.prompts import Prompts
from tl_window.core.targets import Target, TargetLike
from tl_window.measure.experiments import Experiment
from tl_window.model.subject import Subject
from tl_window.plot.cards import card, card_text
from tl_window.plot.pages import save_page
from tl_window.ranking.probes import probe_dose
from tl_window.storage.files import PathLike
from tl_window.storage.result import Result
from tl_window.studies.contexts import activities
from tl_window.studies.vocabulary import promoted_tokens

MULTIPLES = (-2, -1, -0.5, 0, 0.5, 1, 2)  # the replies' doses, as multiples of the one that just moves the model's text
ASKED = QUESTIONS[:2]


class Description(Result, kind="Description"):
    """A target's natural range: a row for prompts and one for replies, with the ends in budgets (`g_lowest`,
    `g_highest`), which can be set against a dose. It shows as one card.

    `tables["promoted"]` has the tokens that its write raises and lowers, `tables["contexts"]` where it fires hardest,
    and `tables["replies"]` the replies up both signs.
    """

    def summary(self) -> str:
        table, details = self._table, self.settings.details
        return (
            f"over {details['texts']:,} texts, {details['target']} ranges from g = {table.g_lowest.min():.2f} to "
            f"{table.g_highest.max():.2f}"
        )

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{card_text(self)}"

    def _repr_html_(self) -> str:
        return card(self, self._heading())

    def to_html(self, path: PathLike) -> None:
        """Write the card as a page of its own."""
        save_page(path, self._repr_html_())


@checked
def describe(
    subject: Subject, target: TargetLike, texts: Prompts | None = None, *, horizon: int = 32, k: int = 10
) -> Description:
    """The `k` tokens that a target promotes and suppresses, its `k` strongest contexts on each sign in prompts and in
    replies, its natural range, and replies under doses of it.

    Each of the `texts` is read as a prompt, and then with up to `horizon` tokens of the model's own reply; 0 reads the
    texts alone. By default they are 48 varied requests. An iterator of texts may be of any length.
    """
    check_count("horizon", horizon, least=0)
    check_count("k", k)
    found = subject.target(target)
    (activity,) = activities(subject, [found], VARIED_PROMPTS if texts is None else texts, horizon, k)
    details = {"target": str(found), "budget": subject.budget(found), "texts": activity.texts, "horizon": horizon}
    return Description(
        activity.ranges(),
        subject.settings("describe", None, **details),
        promoted=promoted_tokens(subject, found, k),
        contexts=activity.contexts(),
        replies=_dosed_replies(subject, found),
    ).holding([found])


def _dosed_replies(subject: Subject, target: Target) -> pd.DataFrame:
    unit = probe_dose(subject)
    experiment = Experiment.of(subject, Behavior(ASKED), "describe")
    doses = [subject.dose(target, round(multiple * unit, 3)) for multiple in MULTIPLES]
    return experiment.table([({"g": dose.g}, [dose]) for dose in doses])[["g", "prompt", "reply", "coherent", "cosine"]]
