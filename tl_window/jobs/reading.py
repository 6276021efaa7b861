"""Read a saved result."""

from pathlib import Path

import tl_window
from tl_window.measure.recording import read_unfinished
from tl_window.storage.files import PathLike, read_file
from tl_window.storage.folders import RunFolder
from tl_window.storage.result import KINDS, Result
from tl_window.storage.vector_files import is_vector_file


def read(path: PathLike) -> Result:
    """A result from the file that `result.save` wrote, or from a run's folder. It needs no model.

    An unfinished run gives a `Sweep` of its replies so far, which `.rescore(detect)` scores.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        folder = RunFolder(path)
        result_file = folder.result_file()
        if result_file is None:
            return read_unfinished(folder)
        path = result_file
    if is_vector_file(path):
        raise ValueError(f"{path} is no result. tw.read_direction opens a steering vector.")
    table, header, tables = read_file(path)
    kind = header.get("kind")
    if kind not in KINDS:
        _define_every_kind()
    if kind not in KINDS:
        raise ValueError(f"{path} is part of a run, or a newer kind of result. Read the run's folder, or upgrade.")
    return KINDS[kind](table, header["meta"], **tables)


def _define_every_kind() -> None:
    """Public names load on first use, and each kind of result is defined beside the call that gives it."""
    for name in dir(tl_window):
        getattr(tl_window, name)
