"""Finished work, kept as it is done, so that the same call again does only what is missing."""

import json
import math
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from tl_window.core.progress import Progress
from tl_window.storage.files import FORMAT, DamagedFile, PathLike, decode, encode, write_atomically
from tl_window.storage.processes import Team
from tl_window.storage.result import plain

Record = dict[str, Any]
OUTPUTS = ("parts", "sweep.parquet", "sweep.csv", "windows.parquet", "windows.csv", "report.html")
# What may differ between the sittings of one run: none of it changes a reply, beyond rounding.
INCIDENTAL = ("versions", "engine")


class Journal:
    """Records by key. `folder` is where this process keeps them: None without one, and on all ranks but 0."""

    def __init__(self, team: Team, folder: Path | None = None) -> None:
        self.team, self.folder = team, folder
        self.done: dict[str, Record] = dict(team.pool(list(_read_parts(folder)) if folder else []))

    def complete(
        self, jobs: Mapping[str, Any], work: Callable[[list[Any]], list[Record]], size: int, description: str
    ) -> list[Record]:
        """The record of each job, running those that are missing in batches of at most `size` per process."""
        missing = [key for key in jobs if key not in self.done]
        with Progress(description, len(missing)) as progress:
            for keys in _split(missing, -(-len(missing) // (size * self.team.size))):
                mine = _split(keys, self.team.size)[self.team.rank]
                with progress.part(len(keys)):
                    records = self.team.pool(work([jobs[key] for key in mine]) if mine else [])
                self.done.update(zip(keys, records, strict=True))
                if self.folder:
                    part = pd.DataFrame({"key": keys, "record": map(json.dumps, records)})
                    write_atomically(self.folder / "parts" / f"{uuid.uuid4().hex}.parquet", encode(part, {}, {}))
        return [self.done[key] for key in jobs]


@contextmanager
def open_journal(out: PathLike | None, settings: dict[str, Any]) -> Iterator[Journal]:
    """The journal in the folder `out`, which must be new or made with the same settings; or one in memory."""
    team = Team(together=out is not None)
    if out is None or team.rank > 0:
        yield Journal(team)
        return
    folder = Path(out).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give a folder for the run's output.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"{folder} is busy: another run is writing to it. Wait for it, or use another folder."
        ) from None
    with lock:
        _claim(folder, plain(settings))
        yield Journal(team, folder)


def _split(keys: Sequence[str], pieces: int) -> list[Sequence[str]]:
    return [keys[len(keys) * i // pieces : len(keys) * (i + 1) // pieces] for i in range(pieces)]


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    file, settings = folder / "run.json", {"format": FORMAT, **settings}
    if not file.exists():
        if found := [name for name in OUTPUTS if (folder / name).exists()]:
            raise ValueError(f"{folder} holds {found[0]} but no run.json to say what made it. Use another folder.")
        write_atomically(file, json.dumps(settings, indent=1).encode())
        return
    try:
        saved = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Restore it, or use another folder.") from error
    changes = [
        line for key in settings if key not in INCIDENTAL for line in _changes(key, saved.get(key), settings[key])
    ]
    if changes:
        raise ValueError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:4])}. "
            "Repeat that run's call to resume it, or use another folder."
        )


def _changes(name: str, saved: Any, wanted: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(wanted, dict):
        for key in saved | wanted:
            yield from _changes(f"{name}.{key}", saved.get(key), wanted.get(key))
    elif isinstance(saved, list) and isinstance(wanted, list) and len(saved) == len(wanted):
        inner = (
            line for i, pair in enumerate(zip(saved, wanted, strict=True)) for line in _changes(f"{name}[{i}]", *pair)
        )
        yield from [first] if (first := next(inner, None)) else []
    elif name.startswith("calibration") and isinstance(saved, float) and isinstance(wanted, float):
        if not math.isclose(saved, wanted, rel_tol=0.02):  # measured, so another machine rounds it otherwise
            yield f"{name} was {saved:.4g}, now {wanted:.4g}"
    elif saved != wanted:
        yield f"{name} was {saved!r:.70}, now {wanted!r:.70}"


def _read_parts(folder: Path) -> Iterator[tuple[str, Record]]:
    for path in sorted(folder.glob("parts/*.parquet")):
        try:
            part = decode(path.read_bytes(), str(path))[0]
        except DamagedFile:
            path.rename(path.with_suffix(".damaged"))
            warnings.warn(
                f"{path} is truncated or damaged. It is set aside, and its batch will run again.", stacklevel=1
            )
            continue
        yield from zip(part.key, map(json.loads, part.record), strict=True)
