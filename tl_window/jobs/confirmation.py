"""Does a window hold on prompts that had no say in its dose?"""

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.doses import Dose
from tl_window.core.prompts import text_of
from tl_window.core.sampling import Sampling
from tl_window.measure.experiments import Condition, Experiment
from tl_window.measure.identity import check_same_model
from tl_window.measure.sweeps import DOSE_COLUMNS
from tl_window.measure.tables import rates
from tl_window.measure.verdicts import baseline_fault, fault_reason
from tl_window.measure.window_tables import Windows
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.result import Result


class Confirmation(Result, kind="Confirmation"):
    """A row per open window: the `rate` of hit, coherent replies at its dose `g` on the new prompts, beside their
    undosed rate (`baseline`) and the `peak` on the prompts that chose the dose. It `holds` if the rate reaches the
    behaviour's level and the baseline does not. `tables["replies"]` has the text."""

    shown = ("target", "sign", "g", "peak", "rate", "rate_low", "rate_high", "coherent", "baseline", "holds")

    @property
    def doses(self) -> list[Dose]:
        """The doses that hold, by their rate and then by their share of coherent replies."""
        holding = self._table[self._table.holds].sort_values(["rate", "coherent"], ascending=False, kind="stable")
        start, positions = self.settings.start, self.settings.positions
        return [Dose(self.target(row.target), row.g, row.mode, start, None, positions) for row in holding.itertuples()]

    def summary(self) -> str:
        if caution := self.settings.details["caution"]:
            return f"nothing to confirm. {caution}"
        prompts = len(self.settings.behavior.prompts or [])
        return f"{self._table.holds.sum()} of {len(self)} open windows hold on {prompts} new prompts"


@checked
def confirm(
    subject: Subject,
    windows: Windows,
    behavior: Behavior,
    *,
    gate: Gate = "default",
    temperature: float = 0,
    top_p: float = 1,
    samples: int = 1,
    seed: int = 0,
) -> Confirmation:
    """Give each open window's peak dose again, on other prompts: pass `behavior.but(prompts=new_prompts)`.

    A peak is the best of many doses, so it flatters itself, and this rate does not. Sampling is as in `generate`.
    """
    behavior.need_detector()
    sampling = Sampling.of(temperature, top_p, samples, seed)
    _check_fresh(windows, behavior)
    start, positions = windows.settings.start, windows.settings.positions
    experiment = Experiment.of(subject, behavior, "confirm", gate, start=start, positions=positions, sampling=sampling)
    check_same_model(windows.settings, experiment.settings)

    doses = windows.doses
    conditions: list[Condition] = [({"target": str(dose.target), "g": dose.g}, [dose]) for dose in doses]
    replies = experiment.table([({"target": "", "g": 0.0}, []), *conditions])
    measured = rates(replies, DOSE_COLUMNS, subject.criteria.confidence)
    undosed, dosed = replies[replies.target == ""], measured[measured.target != ""]

    peaks = windows.to_frame()[["target", "sign", "g", "peak"]].astype({"target": str, "g": float})
    table = pd.merge(peaks, dosed, on=DOSE_COLUMNS).assign(baseline=measured.rate[0])
    fault = baseline_fault(undosed, experiment.settings)
    table["holds"] = (table.rate >= behavior.level) & (fault is None)
    table["mode"] = table.target.map({str(dose.target): dose.mode for dose in doses})
    caution = ""
    if fault:
        caution = fault_reason(fault, undosed)
    elif not doses:
        caution = "None of these windows is open."
    settings = experiment.settings.with_details(caution=caution)
    return Confirmation(table, settings, replies=replies).holding(dose.target for dose in doses)


def _check_fresh(windows: Windows, behavior: Behavior) -> None:
    chose_the_dose = set(map(repr, windows.settings.behavior.prompts or []))
    if used := [prompt for prompt in behavior.prompts if repr(prompt) in chose_the_dose]:
        raise ValueError(
            f"{len(used)} of these {len(behavior.prompts)} prompts, such as {text_of(used[0])[:40]!r}, chose the "
            "windows' doses, so they cannot confirm them. Pass behavior.but(prompts=[...]) with new ones."
        )
