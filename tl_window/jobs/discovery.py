"""The main job: screen, then find the windows."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count, check_rows
from tl_window.core.doses import Target, as_target
from tl_window.measure.experiments import Lab
from tl_window.measure.search import RUNGS, Side, both_signs, search
from tl_window.measure.sweeps import Sweeper, sweeping
from tl_window.measure.verdicts import Verdict, Windows, windows
from tl_window.model.subject import Subject
from tl_window.plot.reports import report
from tl_window.ranking.screens import screen
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike


def discover(
    subject: Subject,
    behavior: Behavior,
    k: int = 20,
    *,
    layers: int | Iterable[int] | None = None,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Windows:
    """The windows of the screen's top `k` neurons: open ones first, by peak and then by width.

    For each open window, `controls` budget-matched random neurons of its layer are dosed on the same sign, and
    `controls_open` counts those that open one too. With `out`, the run resumes from that folder, and leaves
    `windows.csv`, `windows.parquet` and `report.html` in it.
    """
    check_count("k", k)
    check_count("controls", controls, least=0)
    behavior.need("detect")
    behavior.need("contrast")
    check_rows(2 * k * len(RUNGS) * len(behavior.prompts))
    band = None if layers is None else subject.layers(layers)
    lab = Lab(subject, behavior, gate, give_up=True)
    meta = lab.settings("discover", k=k, layers=band, controls=controls)
    with sweeping(lab, meta, out) as sweeper:
        # Kept like any other work, so that every process and every sitting doses the same neurons.
        (found,) = sweeper.journal.complete(
            {"screen": None},
            lambda _: [{"top": list(map(str, screen(subject, behavior, layers=band).top(k)))}],
            1,
            "screening",
        )
        return verify(sweeper, [as_target(name) for name in found["top"]], meta)


def verify(sweeper: Sweeper, candidates: Sequence[Target], meta: dict[str, Any], **tables: pd.DataFrame) -> Windows:
    """Find the candidates' windows, run controls for the open ones, and write the run's files."""
    subject, n = sweeper.lab.subject, meta["controls"]

    def controls_for(side: Side) -> list[Side]:
        return [(neuron, side[1]) for neuron in subject.matched_neurons(side[0], n, candidates)] if n else []

    search(sweeper, both_signs(candidates), when_open=controls_for)
    found = windows(sweeper.result(candidates, meta)).ranked()
    table = found.to_frame()
    table["candidate"] = table.target.map({str(target): i for i, target in enumerate(candidates, 1)})

    opened = table[table.verdict == Verdict.OPEN].itertuples() if n else ()
    matched = {row.Index: controls_for((as_target(row.target), row.sign)) for row in opened}
    wanted = [side for own in matched.values() for side in own]
    controls = windows(sweeper.result(list(dict.fromkeys(neuron for neuron, _ in wanted)), meta)).to_frame()
    opens = {(row.target, row.sign) for row in controls.itertuples() if row.verdict == Verdict.OPEN}
    table["controls"] = pd.Series({i: len(own) for i, own in matched.items()}, dtype="Int64")
    table["controls_open"] = pd.Series(
        {i: sum((str(t), s) in opens for t, s in own) for i, own in matched.items()}, dtype="Int64"
    )

    result = Windows(table, found.meta, **found.tables, controls=controls, **tables)
    if folder := sweeper.journal.folder:
        result.save(folder / "windows.parquet")
        result.to_csv(folder / "windows.csv")
        report(result, folder / "report.html")
    return result
