"""Read a saved result."""

from pathlib import Path

import tl_window.ranking.comparison
import tl_window.studies.audits
import tl_window.studies.ceilings
import tl_window.studies.controls
import tl_window.studies.curves
import tl_window.studies.drives
import tl_window.studies.mechanism
import tl_window.studies.schedules  # noqa: F401 (with those above, this defines every kind of result)
from tl_window.storage.files import PathLike, decode
from tl_window.storage.result import KINDS, Result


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
        raise ValueError(f"{path} is part of a run, or a newer kind of result. Read the run's folder, or upgrade.")
    return KINDS[header["kind"]](table, header["meta"], **tables)
