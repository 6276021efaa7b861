"""Read a saved result."""

from pathlib import Path

from tl_window import edges, sweeps
from tl_window.ranking import attribution, comparison, curves, offaxis, scores
from tl_window.storage.files import PathLike, decode
from tl_window.storage.result import Result
from tl_window.studies import audits, ceilings, controls, drives, mechanism, onset, predictions, schedules

_HOMES = (
    sweeps,
    edges,
    attribution,
    comparison,
    curves,
    offaxis,
    scores,
    audits,
    ceilings,
    controls,
    drives,
    mechanism,
    onset,
    predictions,
    schedules,
)
KINDS = {
    name: kind
    for home in _HOMES
    for name, kind in vars(home).items()
    if isinstance(kind, type) and issubclass(kind, Result)
}


def read(path: PathLike) -> Result:
    """A result from the file that `result.save` wrote, or from the folder of a finished run. It needs no model."""
    path = Path(path).expanduser()
    if path.is_dir():
        finished = [file for name in ("windows", "sweep") if (file := path / f"{name}.parquet").exists()]
        if not finished:
            raise FileNotFoundError(
                f"{path} holds no finished run. If one was cut short, repeat its call to resume it."
            )
        path = finished[0]
    table, header, tables = decode(path.read_bytes(), str(path))
    if header.get("kind") not in KINDS:
        raise ValueError(
            f"{path} is a part of a run, or a kind of result that this version lacks. Read the run's folder, or upgrade."
        )
    return KINDS[header["kind"]](table, header["meta"], **tables)
