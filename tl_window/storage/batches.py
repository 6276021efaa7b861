"""A growing set of tables, of which a crash can lose only the one being written."""

import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tl_window.storage.files import DamagedFile, encode, read_file, write_atomically


class Batches:
    """Tables that are added one at a time and never changed: as files under `folder`, or else in memory.

    With `set_aside`, a damaged file is renamed when it is met, so that its work is done again.
    """

    def __init__(self, folder: Path | None, set_aside: bool) -> None:
        self._folder = folder
        self._set_aside = set_aside
        self._in_memory: dict[str, pd.DataFrame] = {}
        self._added = 0

    def add(self, table: pd.DataFrame) -> str:
        """Keep a table, and give its name. One call's names sort in the order of adding."""
        self._added += 1
        name = f"{self._added:06}-{uuid.uuid4().hex}.parquet"
        if self._folder is None:
            self._in_memory[name] = table
        else:
            write_atomically(self._folder / name, encode(table))
        return name

    def get(self, name: str) -> pd.DataFrame:
        return self._in_memory[name] if self._folder is None else read_file(self._folder / name).table

    def __iter__(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Each table that can be read, with its name."""
        if self._folder is None:
            yield from self._in_memory.items()
            return
        for path in sorted(self._folder.glob("*.parquet")):
            try:
                yield path.name, read_file(path).table
            except DamagedFile:
                if self._set_aside:
                    path.rename(path.with_suffix(".damaged"))
                remedy = "It is set aside, and its batch will run again" if self._set_aside else "It is left out"
                warnings.warn(f"{path} is truncated or damaged. {remedy}.", stacklevel=1)

    def joined(self) -> pd.DataFrame | None:
        """All the tables as one."""
        tables = [table for _, table in self]
        return pd.concat(tables, ignore_index=True) if tables else None
