"""Dose targets up a ladder and keep every reply."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tl_window.behaviors.behavior import Behavior, check_detector, identify
from tl_window.core.checks import check_rows
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Direction, Dose, Neuron, Target
from tl_window.core.geometry import ladder
from tl_window.measure.experiments import Lab, Trial, rates, scored
from tl_window.model.calibration import reach
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate, by_text, check_gate
from tl_window.storage.files import PathLike
from tl_window.storage.result import Result
from tl_window.storage.store import Journal, Record, open_journal


class Sweep(Result):
    """A row per target, dose `g` (in budgets) and prompt: the `reply`, whether it is a `hit`, and whether it is
    `coherent`. Either is missing where it could not be read. `cosine` is the measured cos θ over the reply.

    `tables["baseline"]` holds the undosed replies, and `tables["targets"]` each target's budget and reach.
    """

    shown = ("target", "g", "prompt", "reply", "hit", "coherent")
    detect: Any = None  # the function that scored it; code is never saved, so a sweep that was read has none

    def scored_by(self, detect: Any) -> "Sweep":
        self.detect = detect
        return self

    def summary(self) -> str:
        table = self._table
        return f"{table.target.nunique()} target(s), {table.g.nunique()} doses, {len(table):,} replies"

    def rates(self) -> pd.DataFrame:
        """A row per target and dose: the shares of replies that are hit, coherent, and both (`rate`)."""
        return rates(self._table, ["target", "g"], self.meta["criteria"]["confidence"])

    def rescore(self, detect: Any = None, *, gate: Gate | None = None) -> "Sweep":
        """The same replies under another detector, or another gate that needs no model: `"paper"` or a function."""
        check_detector(detect)
        table, baseline, meta = self._table, self.tables["baseline"], dict(self.meta)
        if detect is not None:
            table, baseline = (scored(rows, detect, ["target", "g"]) for rows in (table, baseline))
            meta["behavior"] = meta["behavior"] | {"detect": identify(detect)}
        if gate is not None and gate != meta["gate"]:
            check_gate(gate)
            if gate == "default":
                raise ValueError("The default gate needs the model. Use tw.coherent(subject, prompts, replies).")
            table, baseline = (_regated(rows, gate, Criteria(**meta["criteria"])) for rows in (table, baseline))
            meta["gate"] = gate if isinstance(gate, str) else identify(gate)
        return Sweep(table, meta, baseline=baseline, targets=self.tables["targets"]).scored_by(detect or self.detect)


def _regated(rows: pd.DataFrame, gate: Gate, criteria: Criteria) -> pd.DataFrame:
    verdicts = pd.Series(by_text(gate, criteria, list(rows.prompt), list(rows.reply)), rows.index, "boolean")
    return rows.assign(coherent=verdicts.mask(rows.stop == "non-finite"))


class Cell(NamedTuple):
    """One reply of a sweep. At dose 0 the target is None, since all targets share that reply."""

    target: Target | None
    g: float
    prompt: int


class Sweeper:
    """Measures the cells that are asked of it, each once, and assembles them into a `Sweep`."""

    def __init__(self, lab: Lab, journal: Journal, mode: str | None, start: int | None) -> None:
        self.lab, self.journal, self._mode, self._start = lab, journal, mode, start
        self.baseline = [Cell(None, 0.0, i) for i in range(len(lab.ids))]
        self.other_work: dict[str, Callable[[], pd.DataFrame]] = {}  # more tables to save from an interrupt
        self._asked: dict[Cell, None] = {}
        self._hits: dict[Cell, Any] = {}

    def mode(self, target: Target) -> str:
        return self._mode or self.lab.subject.mode_for(target)

    def trial(self, cell: Cell) -> Trial:
        if cell.target is None:
            return Trial(cell.prompt)
        return Trial(cell.prompt, (Dose(cell.target, cell.g, self.mode(cell.target), self._start),))

    def measure(self, cells: Sequence[Cell], description: str) -> list[Record]:
        """Each cell's record. Cells of one layer go together, since they share the most."""
        self._asked |= dict.fromkeys(cells)
        ordered = sorted(cells, key=lambda cell: -1 if cell.target is None else cell.target.layer)
        jobs = {_key(cell): self.trial(cell) for cell in ordered}
        self.journal.complete(jobs, self.lab.run, self.lab.subject.engine.batch_rows, description)
        return [self.journal.done[_key(cell)] for cell in cells]

    def hits(self, cells: Sequence[Cell]) -> list[bool | None]:
        """The detector's verdict on each measured cell. It may be slow or paid for, so it reads each reply once."""
        fresh = sorted({cell: None for cell in cells if cell not in self._hits}, key=lambda cell: cell.prompt)
        if fresh:
            found = self._rows([(cell.target, cell) for cell in fresh]).hit
            self._hits.update(zip(fresh, found.to_numpy(object, na_value=None), strict=True))
        return [self._hits[cell] for cell in cells]

    def undosed(self) -> pd.DataFrame:
        """The undosed replies, scored."""
        self.measure(self.baseline, "undosed replies")
        return self._table([("", cell) for cell in self.baseline])

    def result(self, targets: Sequence[Target], meta: dict[str, Any], with_zero: bool = False) -> Sweep:
        """The finished cells of these targets. `with_zero` repeats the undosed replies under each of them."""
        order = {target: i for i, target in enumerate(targets)}
        rows = [(cell.target, cell) for cell in self._asked if cell.target in order and _key(cell) in self.journal.done]
        rows += [(target, cell) for target in targets for cell in self.baseline if with_zero]
        rows.sort(key=lambda row: (order[row[0]], row[1].g, row[1].prompt))
        baseline, about = self.undosed(), self._describe(targets)
        table = self._table(rows) if rows else baseline.iloc[:0]
        table = table.assign(cosine=table.cosine.where(table.g != 0, table.target.map(about.set_index("target").c0)))
        return Sweep(table, meta, baseline=baseline, targets=about).scored_by(self.lab.behavior.detect)

    def _table(self, rows: Sequence[tuple[Any, Cell]]) -> pd.DataFrame:
        return self._rows(rows, self.hits([cell for _, cell in rows]))

    def _rows(self, rows: Sequence[tuple[Any, Cell]], hits: Sequence[bool | None] | None = None) -> pd.DataFrame:
        labels = [{"target": str(target), "g": cell.g} for target, cell in rows]
        records = [self.journal.done[_key(cell)] for _, cell in rows]
        return self.lab.table(labels, [Trial(cell.prompt) for _, cell in rows], records, hits)

    def _describe(self, targets: Sequence[Target]) -> pd.DataFrame:
        subject = self.lab.subject
        rows = [
            (str(t), t.layer, self.mode(t), subject.budget(t), subject.baseline_cosine(t), 1.0, 1.0) for t in targets
        ]
        table = pd.DataFrame(rows, columns=["target", "layer", "mode", "budget", "c0", "reach_plus", "reach_minus"])
        neurons = {i: target for i, target in enumerate(targets) if isinstance(target, Neuron)}
        if subject.post_norm and neurons:
            for column, sign in (("reach_plus", 1), ("reach_minus", -1)):
                table.loc[list(neurons), column] = reach(subject, list(neurons.values()), sign)
        return table

    def finished(self, meta: dict[str, Any]) -> Sweep | None:
        """Whatever has been measured so far. It is left unscored, since the detector may be what failed."""
        if not all(_key(cell) in self.journal.done for cell in self.baseline):
            return None
        done = [cell.target for cell in self._asked if cell.target and _key(cell) in self.journal.done]
        self.lab.behavior, self._hits = self.lab.behavior.but(detect=None), {}
        sweep = self.result(list(dict.fromkeys(done)), meta | {"behavior": self.lab.behavior.describe()})
        sweep.tables |= {name: table() for name, table in self.other_work.items()}
        return sweep


def _key(cell: Cell) -> str:
    return f"{cell.target}|{cell.g!r}|{cell.prompt}"


@contextmanager
def sweeping(lab: Lab, meta: dict[str, Any], out: PathLike | None = None) -> Iterator[Sweeper]:
    """A sweeper that writes to `out` as it goes, and leaves its finished work on the subject if interrupted."""
    with open_journal(out, meta) as journal:
        sweeper = Sweeper(lab, journal, meta.get("mode"), meta.get("start"))
        try:
            yield sweeper
        except BaseException as interrupt:
            lab.subject.interrupted = sweeper.finished(meta)
            if lab.subject.interrupted is not None:
                interrupt.add_note("The finished replies are in subject.interrupted; .rescore(detect) scores them.")
            raise


def checked_targets(subject: Subject, targets: object, mode: str | None, start: int | None) -> list[Target]:
    """Targets that this model has, and that can take a dose of this mode and schedule."""
    found = subject.targets(targets)
    for target in found:
        Dose(target, 1.0, mode or "inject", start)
    return found


def name_targets(targets: Iterable[Target]) -> list[str]:
    """Targets for a result's settings, where a direction's name alone would not tell two runs apart."""
    return [f"{target}#{target.digest}" if isinstance(target, Direction) else str(target) for target in targets]


def sweep(
    subject: Subject,
    targets: object,
    behavior: Behavior,
    g: Any = None,
    mode: str | None = "inject",
    gate: Gate = "default",
    *,
    start: int | None = None,
    out: PathLike | None = None,
) -> Sweep:
    """Every prompt's reply under each target at each signed dose in `g`, in budgets; by default `tw.ladder()`.

    `mode` and `start` are as for `Dose`, except that dose 0 is always the undosed model; `mode=None` picks as
    `find_windows` does. With `out`, work is kept in that folder as it is done, and the same call resumes it.
    """
    found = checked_targets(subject, targets, mode, start)
    doses = sorted({float(dose) + 0.0 for dose in np.ravel(ladder() if g is None else g)})
    if not doses:
        raise ValueError("g is empty. Pass signed doses such as g=[-0.4, 0, 0.4], or leave it out for the ladder.")
    for dose in doses:
        Dose(found[0], dose)
    check_rows(len(found) * len(doses) * len(behavior.prompts))
    lab = Lab(subject, behavior, gate)
    meta = lab.settings("sweep", targets=name_targets(found), g=doses, mode=mode, start=start)
    cells = [Cell(target, dose, i) for target in found for dose in doses if dose for i in range(len(lab.ids))]
    with sweeping(lab, meta, out) as sweeper:
        if len(cells) > subject.engine.batch_rows:
            # A fault in the detector should show on the first replies, not after the last.
            sweeper.undosed()
        sweeper.measure(sweeper.baseline + cells, "sweeping")
        result = sweeper.result(found, meta, with_zero=0 in doses)
        if sweeper.journal.folder:
            result.save(sweeper.journal.folder / "sweep.parquet")
    return result
