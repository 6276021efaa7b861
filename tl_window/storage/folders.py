"""A run's folder: its lock, its `run.json`, and its results."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from tl_window.core.settings import Json
from tl_window.storage.files import FORMAT, PathLike, newer_format, write_atomically

T = TypeVar("T")
RESULTS = ("windows.parquet", "sweep.parquet", "windows.csv", "sweep.csv", "report.html")
WORK = ("parts", "scores", "progress")


@dataclass(frozen=True)
class RunFolder:
    """The files of one folder."""

    path: Path

    def result_file(self) -> Path | None:
        """The saved result of the latest call, if that finished."""
        return next((file for file in self._existing(RESULTS) if file.suffix == ".parquet"), None)

    def read_run(self, parse: Callable[[int, Json], T]) -> T | None:
        """What `parse` makes of the format and the contents of `run.json`; None in a new folder."""
        file = self.path / "run.json"
        if not file.exists():
            if found := self._existing(WORK + RESULTS):
                raise ValueError(
                    f"{self.path} holds {found[0].name} but no run.json to say what made it. Use another folder."
                )
            return None
        try:
            run = json.loads(file.read_bytes())
            version = int(run.pop("format"))
            if version <= FORMAT:
                return parse(version, run)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{file} is damaged ({error!r}). Restore it, or use another folder.") from error
        raise newer_format(version, str(file))

    def begin_call(self, run: Json, *, repeats_last: bool, outdated: Sequence[Path] = ()) -> None:
        """Make `run` the folder's latest call. Another call's results move to `earlier/`, with its `run.json` and any
        `outdated` parts, so that nothing is overwritten."""
        results = [] if repeats_last else self._existing(RESULTS)
        earlier = next(path for n in count(1) if not (path := self.path / "earlier" / str(n)).exists())
        if results or outdated:
            write_atomically(earlier / "run.json", (self.path / "run.json").read_bytes())
        for file in results:
            file.rename(earlier / file.name)
        if (self.path / "progress").exists():
            shutil.rmtree(self.path / "progress")
        write_atomically(self.path / "run.json", json.dumps({"format": FORMAT, **run}, indent=1).encode())
        for part in outdated:  # last, so that the old run.json is never without them
            (earlier / "parts").mkdir(exist_ok=True)
            part.rename(earlier / "parts" / part.name)

    def _existing(self, names: Sequence[str]) -> list[Path]:
        return [self.path / name for name in names if (self.path / name).exists()]


@contextmanager
def locked_folder(out: PathLike) -> Iterator[RunFolder]:
    """The folder `out`, which no other run may use meanwhile."""
    path = Path(out).expanduser()
    if path.is_file():
        raise ValueError(f"{path} is a file. Give a folder for the run's output.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"{path} is busy: another run is writing to it. Wait for it, or use another folder.") from None
    with lock:
        yield RunFolder(path)
