"""What every measurement returns."""

import html
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import pandas as pd

from tl_window.core.directions import Direction
from tl_window.core.settings import Json, Settings, plain
from tl_window.core.targets import Target, TargetLike, neuron_named
from tl_window.storage.display import as_html, as_text, untypeset
from tl_window.storage.files import PathLike, encode, write_atomically
from tl_window.storage.spreadsheets import as_csv
from tl_window.storage.vector_cells import as_cell, direction_in

SHOWN_ROWS = 20
TEXT_AND_SHEETS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".html", ".xlsx", ".xls")
KINDS: dict[str, type["Result"]] = {}


class Result:
    """A table, the `settings` that made it, and any supporting `tables`. It holds no model.

    `meta` is the settings as they are saved. A subclass gives the `kind` by which its files name it, which must
    never change: `class Sweep(Result, kind="Sweep")`.
    """

    how_to_get: ClassVar[str] = "Pass the result itself, and not its table; tw.read opens a saved one."
    saved_kind: ClassVar[str] = "Result"
    shown: ClassVar[tuple[str, ...]] = ()  # the columns of the short display; all of them if empty
    unsaved: ClassVar[tuple[str, ...]] = ()  # attributes that hold a model or a function

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.saved_kind = kind or cls.__name__
        holder = KINDS.get(cls.saved_kind, cls)
        if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(
                f"{holder.__name__} is already saved as {cls.saved_kind!r}. Give {cls.__name__} another kind=."
            )
        KINDS[cls.saved_kind] = cls

    def __init__(self, table: pd.DataFrame, settings: Settings | Json, /, **tables: pd.DataFrame) -> None:
        self._table = table.reset_index(drop=True).infer_objects()
        self._settings = settings if isinstance(settings, Settings) else plain(settings)
        self.meta: Json = settings.to_meta() if isinstance(settings, Settings) else plain(settings)
        self.tables = {name: other.reset_index(drop=True).infer_objects() for name, other in tables.items()}

    @cached_property
    def settings(self) -> Settings:
        """How this result was made."""
        return self._settings if isinstance(self._settings, Settings) else Settings.from_meta(self._settings)

    def __getstate__(self) -> dict[str, object]:
        """A pickle, like a saved file, leaves out any model or function that a result refers to."""
        return {name: value for name, value in vars(self).items() if name not in self.unsaved}

    def to_frame(self) -> pd.DataFrame:
        """The whole table, as a copy."""
        return self._table.copy()

    def target(self, name: TargetLike) -> Target:
        """One of this result's targets, by its name in the table, ready to be dosed again."""
        held = self.tables.get("targets")
        if held is not None and "vector" in held:
            for row in held[held.target == str(name)].dropna(subset="vector").itertuples():
                return direction_in(row.target, row.layer, row.vector)
        if (neuron := neuron_named(str(name))) is None:
            raise ValueError(
                f"This result does not hold the vector of {name}. Check the name; an SAE's feature is also "
                "features[name]."
            )
        return neuron

    def holding(self, targets: Iterable[Target]) -> Self:
        """Keep the vectors of any directions among the `targets`, so that they are saved too."""
        if directions := [target for target in dict.fromkeys(targets) if isinstance(target, Direction)]:
            rows = [(str(direction), direction.layer, as_cell(direction)) for direction in directions]
            self.tables["targets"] = pd.DataFrame(rows, columns=["target", "layer", "vector"])
        return self

    def save(self, path: PathLike) -> None:
        """Write everything to one Parquet file, atomically. `tw.read` gives it back."""
        if (suffix := Path(path).suffix.lower()) in TEXT_AND_SHEETS:
            raise ValueError(f"save writes Parquet, not {suffix}. Name the file .parquet, or use .to_csv(path).")
        write_atomically(path, encode(self._table, {"kind": self.saved_kind, "meta": self.meta}, self.tables))

    def to_csv(self, path: PathLike) -> None:
        """Write the table for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""
        if (suffix := Path(path).suffix.lower()) in (".parquet", ".xlsx", ".xls", ".json", ".jsonl"):
            raise ValueError(f"to_csv writes CSV, not {suffix}. Name the file .csv, or use .save(path).")
        write_atomically(path, as_csv(self._table))

    def __len__(self) -> int:
        return len(self._table)

    def summary(self) -> str:
        """The result in a line."""
        return f"{len(self):,} rows"

    def _heading(self) -> str:
        about = [self.meta[key]["name"] for key in ("behavior", "model") if key in self.meta]
        return f"{type(self).__name__} ({', '.join(map(str, about))}): {self.summary()}"

    def _shown_rows(self) -> pd.DataFrame:
        return self._table

    def _notes(self) -> list[str]:
        """The lines under the short display."""
        return []

    def _brief(self) -> tuple[pd.DataFrame, list[str]]:
        rows = self._shown_rows()
        columns = [name for name in self.shown or rows if name in rows]
        hidden = len(rows) - SHOWN_ROWS
        more = [f"… {hidden:,} more rows in .to_frame()"] if hidden > 0 else []
        return rows[columns].head(SHOWN_ROWS), more + self._notes()

    def __repr__(self) -> str:
        table, notes = self._brief()
        body = [as_text(table)] if len(table) else []
        return "\n".join([self._heading(), *body, *notes])

    def _repr_html_(self) -> str:
        table, notes = self._brief()
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        return untypeset(f"<p><b>{html.escape(self._heading())}</b></p>{as_html(table)}{paragraphs}")
