"""The tables that a report's script reads, each as a list for each column."""

import numpy as np
import pandas as pd

from tl_window.core.prompts import text_of
from tl_window.core.replies import StopReason
from tl_window.core.settings import Json
from tl_window.measure.sweeps import CONTROL_REPLIES, DOSE_COLUMNS
from tl_window.measure.verdicts import Verdict
from tl_window.plot.dose_tables import State, dose_table, states_of
from tl_window.plot.report_readings import Readings
from tl_window.plot.style import branch_name

BRANCH_COLUMNS = ["name", "target", "sign", "verdict", "reason", "trigger", "width", "ceiling", "g"]
DOSE_FIGURES = ["cosine", "n", "rate", "coherent", "rate_line", "coherent_line"]
UNDOSED_ROW = -1  # in place of the number of a reply's dose


def report_data(branches: pd.DataFrame, readings: Readings) -> Json:
    """Every reply of the `branches`' targets. A reply names its dose, its text and its state by their numbers."""
    sweep = readings.sweep.only(list(branches.target.unique()))
    doses = dose_table(sweep)
    numbered = doses[doses.g != 0][DOSE_COLUMNS].reset_index(names="dose")

    undosed = sweep.tables["baseline"].assign(dose=UNDOSED_ROW)
    dosed = sweep.to_frame().merge(numbered, on=DOSE_COLUMNS)
    replies = pd.concat([own.assign(state=states_of(own, sweep)) for own in (undosed, dosed)])
    if CONTROL_REPLIES in sweep.tables:
        controls = sweep.tables[CONTROL_REPLIES].merge(numbered, on=DOSE_COLUMNS)
        # They are not gated, since their hits count even in collapsed replies.
        misses = np.where(controls.stop == StopReason.COLLAPSE, State.COLLAPSED, State.NO_HIT)
        states = np.where(controls.hit.fillna(False), State.HIT, misses)
        replies = pd.concat([replies, controls.assign(state=states)])
    replies = replies.reindex(columns=["dose", "prompt_index", "control", "reply", "state"])
    replies["reply"], texts = pd.factorize(replies.reply)
    replies["state"], states_in_use = pd.factorize(replies.state)

    named = branches.assign(
        name=list(map(branch_name, branches.target, branches["sign"])),
        reason=[Verdict(verdict).reason for verdict in branches.verdict],
    )
    return {
        "level": sweep.settings.behavior.level,
        "prompts": list(map(text_of, sweep.settings.behavior.prompts or [])),
        "texts": texts.tolist(),
        "states": states_in_use.tolist(),
        "branches": _by_column(named[BRANCH_COLUMNS]),
        "doses": _by_column(doses[[*DOSE_COLUMNS, *DOSE_FIGURES]]),
        "replies": _by_column(replies),
        "cards": readings.cards,
    }


def _by_column(table: pd.DataFrame) -> Json:
    """JSON has no NaN."""
    return {name: column.astype(object).where(column.notna(), None).tolist() for name, column in table.items()}
