"""How a job ends: its candidates' windows, their random controls, and the run's files."""

from collections.abc import Sequence

import pandas as pd

from tl_window.core.targets import Branch, Target
from tl_window.measure.experiments import Experiment
from tl_window.measure.requests import ScoredReply
from tl_window.measure.search import search
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows, windows
from tl_window.plot.reports import report


def verify(
    experiment: Experiment,
    baseline: Sequence[ScoredReply],
    candidates: Sequence[Target],
    n_controls: int,
    **tables: pd.DataFrame,
) -> Windows:
    """The candidates' windows, ranked, with `n_controls` matched neurons searched for each open one."""

    def controls_for(branch: Branch) -> list[Branch]:
        if n_controls == 0:
            return []
        matched = experiment.subject.matched_neurons(branch.target, n_controls, avoid=candidates)
        return [Branch(neuron, branch.sign) for neuron in matched]

    sweep = search(experiment, baseline, candidates, when_open=controls_for)
    found = windows(sweep.only(candidates)).ranked()
    table = found.to_frame()
    by_name = {str(target): target for target in candidates}
    table["candidate"] = table.target.map({name: place for place, name in enumerate(by_name, 1)})

    opened = table[table.verdict == Verdict.OPEN].itertuples() if n_controls else ()
    controls_by_row = {row.Index: controls_for(Branch(by_name[row.target], row.sign)) for row in opened}
    neurons = dict.fromkeys(control.target for own in controls_by_row.values() for control in own)
    controls = windows(sweep.only(list(neurons))).to_frame()
    open_controls = {(row.target, row.sign) for row in controls.itertuples() if row.verdict == Verdict.OPEN}

    def count_open(own: list[Branch]) -> int:
        return sum((str(control.target), control.sign) in open_controls for control in own)

    table["controls"] = pd.Series({row: len(own) for row, own in controls_by_row.items()}, dtype="Int64")
    table["controls_open"] = pd.Series({row: count_open(own) for row, own in controls_by_row.items()}, dtype="Int64")

    result = Windows(table, found.settings, **found.tables, controls=controls, **tables)
    if folder := experiment.store.folder:
        result.to_csv(folder / "windows.csv")
        report(result, folder / "report.html")
        result.save(folder / "windows.parquet")  # last, since it marks the run as finished
    return result
