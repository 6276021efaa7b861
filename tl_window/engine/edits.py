"""A batch's edits as tensors, so that applying them takes no work per row."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.engine.rows import Edit, Row, Site


class _EditTable:
    """At most one edit per row at one site, as tensors that a row's number indexes."""

    def __init__(self, rows: Sequence[Row], edits: dict[int, Edit], device: torch.device) -> None:
        vectors = {edit.source: edit.vector for edit in edits.values() if edit.vector is not None}
        vector_number = {source: i for i, source in enumerate(vectors)}
        table: list[tuple[int, int, Hashable, bool]] = [(0, 0, 0, False)] * len(rows)
        amounts = [0.0] * len(rows)
        for i, edit in edits.items():
            start, stop = rows[i].span(edit)
            source = edit.source if edit.vector is None else vector_number[edit.source]
            table[i] = start, stop, source, edit.pin
            amounts[i] = edit.amount
        self._table = torch.tensor(table, device=device)
        self._amounts = torch.tensor(amounts, dtype=torch.float32, device=device)
        self._vectors = torch.stack([vector.to(device) for vector in vectors.values()]) if vectors else None

    def apply(
        self,
        values: Float[Tensor, "*token d"],
        row: Int[Tensor, "*token"],
        position: Int[Tensor, "*token"],
        first: Int[Tensor, "*token"] | int,
    ) -> Float[Tensor, "*token d"]:
        start, stop, source, pin = self._table[row].unbind(-1)
        acting = (start <= position) & (position < stop)
        if self._vectors is not None:
            amount = torch.where(acting, self._amounts[row], 0.0)[..., None]
            return values + (amount * self._vectors[source]).to(values)
        column = (source - first).clamp(0, values.shape[-1] - 1)
        acting &= column == source - first
        amount = torch.where(acting, self._amounts[row], 0.0)[..., None]
        neuron = column[..., None].to(values.device)
        pinned = (acting & (pin > 0))[..., None].to(values.device)
        kept = values.gather(-1, neuron).masked_fill(pinned, 0)
        return values.scatter(-1, neuron, kept + amount.to(values))


class BatchEdits:
    """Every edit of a batch of rows, site by site. A row's second edit at a site goes in a second table."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        tables: dict[tuple[Site, int], dict[int, Edit]] = defaultdict(dict)
        for i, row in enumerate(rows):
            earlier: Counter[Site] = Counter()
            for edit in row.edits:
                tables[edit.site, earlier[edit.site]][i] = edit
                earlier[edit.site] += 1
        self.sites: dict[Site, list[_EditTable]] = {}
        for (site, _), edits in tables.items():
            self.sites.setdefault(site, []).append(_EditTable(rows, edits, device))

    def apply(
        self,
        site: Site,
        values: Float[Tensor, "*token d"],
        row: Int[Tensor, "*token"],
        position: Int[Tensor, "*token"],
        first: Int[Tensor, "*token"] | int = 0,
    ) -> Float[Tensor, "*token d"]:
        """The values at a site after its edits. Padding has a negative position, and is never dosed.

        Where the values are one expert's neurons, `first` is the number of its first among all of the layer's.
        """
        for table in self.sites.get(site, ()):
            values = table.apply(values, row, position, first)
        return values
