"""How a job ends: its candidates' windows, their random controls, and the run's files."""

from collections.abc import Mapping, Sequence

import pandas as pd

from tl_window.core.progress import announce
from tl_window.core.targets import Branch
from tl_window.measure.experiments import Experiment
from tl_window.measure.search import looks_open_near, search_windows
from tl_window.measure.window_tables import Windows
from tl_window.plot.report_readings import read_by_model
from tl_window.plot.reports import write_report
from tl_window.plot.style import branch_name


class Announcer:
    """Tells the user of each branch that shows the behaviour, once."""

    def __init__(self) -> None:
        self._told: set[Branch] = set()

    def tell(self, branch: Branch) -> None:
        if branch not in self._told:
            self._told.add(branch)
            announce(f"{branch_name(str(branch.target), branch.sign)} shows the behaviour in coherent replies")

    def look_ahead(self, experiment: Experiment, doses: Mapping[Branch, float]) -> None:
        """While there has been nothing to tell, try some branches on every prompt, each near one dose."""
        for branch, g in doses.items():
            if not self._told and looks_open_near(experiment, branch, g):
                self.tell(branch)


def verify(
    experiment: Experiment, candidates: Sequence[Branch], n_controls: int, announcer: Announcer | None = None
) -> Windows:
    """The candidates' windows, ranked, with `n_controls` matched neurons dosed for each open one."""
    found = search_windows(experiment, candidates, n_controls, when_open=(announcer or Announcer()).tell).ranked()
    names = dict.fromkeys(str(branch.target) for branch in candidates)
    table = found.to_frame()
    table["candidate"] = table.target.map({name: place for place, name in enumerate(names, 1)})
    return Windows(table, found.settings, **found.tables)


def finished(experiment: Experiment, found: Windows, **tables: pd.DataFrame) -> Windows:
    """The job's result, with its own `tables`. It is written to the run's folder, if there is one."""
    result = Windows(found.to_frame(), found.settings, **found.tables, **tables)
    if not experiment.store.lasts:
        return result
    readings = read_by_model(experiment, result)  # every process takes part, though only the first has the folder
    if folder := experiment.store.folder:
        result.to_csv(folder / "windows.csv")
        write_report(result, readings, folder / "report.html")
        result.save(folder / "windows.parquet")  # last, since it marks the run as finished
    return result
