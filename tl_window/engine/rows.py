"""What the engine is given: rows, each a prompt with the writes made to it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

FOREVER = 2**62


class Site(NamedTuple):
    """The residual that leaves a block (`resid`), or the block's neuron activations (`mlp`).

    The packed route can also watch that residual before the writes to it (`unwritten`).
    """

    kind: str
    layer: int

    @property
    def first_block(self) -> int:
        """The first block whose work an edit here changes."""
        return self.layer + (self.kind == "resid")


@dataclass(frozen=True)
class Write:
    """A raw edit: add `amount` times `vector` to the residual, or `amount` to neuron `source`.

    `source` tells vectors apart. `start` and `stop` are reply steps; step 0 is the last prompt token.
    """

    site: Site
    source: Hashable
    amount: float
    vector: Float[Tensor, "d_model"] | None = field(default=None, compare=False)
    pin: bool = False
    start: int | None = None
    stop: int | None = None


class Known(NamedTuple):
    """Work that need not be done again: the undosed residual of each of a reply's `tokens` as it enters `block`."""

    block: int
    tokens: tuple[int, ...]
    resid: Float[Tensor, "token d_model"]


@dataclass(frozen=True)
class Row:
    """A prompt, its writes, and the reply tokens that are forced on it.

    A teacher-forced pass reads the steps in `reads`. A rollout reports the residual's cosine with `probe`.
    If `known` covers the opening of a row with no writes, those tokens may skip the blocks below, unwatched.
    """

    prompt: tuple[int, ...]
    writes: tuple[Write, ...] = ()
    opening: tuple[int, ...] = ()
    reads: tuple[int, ...] = ()
    probe: Write | None = None
    known: Known | None = field(default=None, compare=False)

    @property
    def positions(self) -> list[int]:
        """The positions that are read: by default the last one."""
        return [len(self.prompt) - 1 + step for step in self.reads or (len(self.opening),)]

    @property
    def tokens(self) -> tuple[int, ...]:
        """The tokens to run, which end at the last position that is read."""
        return (self.prompt + self.opening)[: max(self.positions) + 1]

    @property
    def entry(self) -> int:
        """The first block that the opening's tokens must run."""
        run = self.tokens[len(self.prompt) :] if self.known and not self.writes else ()
        return self.known.block if self.known and run and self.known.tokens[: len(run)] == run else 0

    def known_at(self, position: int, count: int) -> Float[Tensor, "count d_model"]:
        """The known residuals of `count` of the opening's tokens, from a position on."""
        assert self.known is not None
        return self.known.resid[position - len(self.prompt) :][:count]

    def span(self, write: Write) -> tuple[int, int]:
        """The positions at which a write acts, end excluded."""
        last = len(self.prompt) - 1
        return (0 if write.start is None else last + write.start, FOREVER if write.stop is None else last + write.stop)


class _Edit:
    """At most one write per row at one site, as tensors that a row's number indexes."""

    def __init__(self, rows: Sequence[Row], writes: dict[int, Write], device: torch.device) -> None:
        vectors = {w.source: w.vector for w in writes.values() if w.vector is not None}
        number = {source: i for i, source in enumerate(vectors)}
        table: list[tuple[int, int, Hashable, bool]] = [(0, 0, 0, False)] * len(rows)
        amounts = [0.0] * len(rows)
        for i, write in writes.items():
            table[i] = (*rows[i].span(write), number.get(write.source, write.source), write.pin)
            amounts[i] = write.amount
        self.table = torch.tensor(table, device=device)
        self.amounts = torch.tensor(amounts, dtype=torch.float32, device=device)
        self.vectors = torch.stack([v.to(device) for v in vectors.values()]) if vectors else None

    def __call__(
        self, values: Float[Tensor, "*token d"], row: Int[Tensor, "*token"], position: Int[Tensor, "*token"]
    ) -> Float[Tensor, "*token d"]:
        start, stop, source, pin = self.table[row].unbind(-1)
        acting = (start <= position) & (position < stop)
        amount = torch.where(acting, self.amounts[row], 0.0)[..., None]
        if self.vectors is not None:
            return values + (amount * self.vectors[source]).to(values)
        neuron = source[..., None].to(values.device)
        kept = values.gather(-1, neuron).masked_fill((acting & (pin > 0))[..., None].to(values.device), 0)
        return values.scatter(-1, neuron, kept + amount.to(values))


class Edits:
    """Every write of a batch of rows, applied site by site with no work per row."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        slots: dict[tuple[Site, int], dict[int, Write]] = defaultdict(dict)
        for i, row in enumerate(rows):
            taken: Counter[Site] = Counter()
            for write in row.writes:
                slots[write.site, taken[write.site]][i] = write
                taken[write.site] += 1
        self.sites: dict[Site, list[_Edit]] = {}
        for (site, _), writes in slots.items():
            self.sites.setdefault(site, []).append(_Edit(rows, writes, device))

    def apply(
        self, site: Site, values: Float[Tensor, "*token d"], row: Int[Tensor, "*token"], position: Int[Tensor, "*token"]
    ) -> Float[Tensor, "*token d"]:
        """The values at a site after its writes. Padding has a negative position, and is never dosed."""
        for edit in self.sites.get(site, ()):
            values = edit(values, row, position)
        return values
