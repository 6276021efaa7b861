"""Where a target fires by itself, over texts that are read a batch at a time and then forgotten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.stats import Floats
from tl_window.core.targets import Neuron, Target
from tl_window.engine import ForcedBatch, Row, Site
from tl_window.model.activations import site_of
from tl_window.model.subject import Subject

TEXTS_AT_ONCE = 128
BEFORE, AFTER = 16, 4  # the tokens that are kept around a context's strongest


@dataclass(frozen=True)
class Context:
    """The strongest `token` of one sign in one prompt or reply, at a `position` of the text numbered `text_index`.

    `text` is what stands around it, whose tokens end at `cuts` and have the `activations`.
    """

    place: str
    sign: int
    activation: float
    g: float
    token: str
    text: str
    text_index: int
    position: int
    cuts: list[int]
    activations: list[float]


@dataclass
class _Place:
    """The running figures of the prompts' tokens, or of the replies'."""

    tokens: int = 0
    total: float = 0.0
    lowest: float = float("inf")
    highest: float = -float("inf")
    strongest: dict[int, list[Context]] = field(default_factory=lambda: {1: [], -1: []})


class Activity:
    """A target's activations so far: their range, and the `n` texts where they are strongest on each sign.

    A direction's activation is the multiple of it that the residual holds. A template's opening is left out: it is
    the same in every text, and holds the attention sink.
    """

    def __init__(self, subject: Subject, target: Target, n: int) -> None:
        self._subject = subject
        self._target = target
        self._budget = subject.budget(target)
        self._n = n
        self._places = {"prompt": _Place(), "reply": _Place()}
        self.texts = 0

    def read(self, texts: Prompts, horizon: int) -> None:
        """Add some prompts, each with up to `horizon` tokens of the model's own reply."""
        for batch in _batches(texts):
            rows = self._rows(batch, horizon)
            for row, activations in zip(rows, self._activations(rows), strict=True):
                self._add("prompt", row, activations, range(row.positions[0], len(row.prompt)))
                self._add("reply", row, activations, range(len(row.prompt), len(row.tokens)))
                self.texts += 1

    def ranges(self) -> pd.DataFrame:
        """A row per place: the lowest, mean and highest activation, and the two ends in budgets."""
        rows = [
            (name, own.tokens, own.lowest, own.total / own.tokens, own.highest)
            for name, own in self._places.items()
            if own.tokens
        ]
        table = pd.DataFrame(rows, columns=["place", "tokens", "lowest", "mean", "highest"])
        return table.assign(g_lowest=table.lowest / self._budget, g_highest=table.highest / self._budget)

    def contexts(self) -> pd.DataFrame:
        """A row per context, the strongest first."""
        found = [own for place in self._places.values() for kept in place.strongest.values() for own in kept]
        return pd.DataFrame(sorted(found, key=_weakness), columns=[column.name for column in fields(Context)])

    def _rows(self, prompts: Sequence[Prompt], horizon: int) -> list[Row]:
        """Each prompt and its reply, read at every token after the template's opening."""
        subject = self._subject
        ids = subject.encode(prompts, horizon)
        replies = [own.tokens for own in subject.engine.generate(list(map(Row, ids)), horizon)] if horizon else None
        return [
            Row(prompt, opening=reply, reads=tuple(range(subject.question_step(prompt), len(reply) + 1)))
            for prompt, reply in zip(ids, replies or [()] * len(ids), strict=True)
        ]

    def _activations(self, rows: Sequence[Row]) -> Iterator[Floats]:
        target = self._target
        site, column = (
            site_of(self._subject, target) if isinstance(target, Neuron) else (Site("resid", target.layer), 0)
        )
        write = self._subject.visible(self._subject.vector(target))

        def activation(values: Float[Tensor, "read d"]) -> Float[Tensor, "read"]:
            if isinstance(target, Neuron):
                return values[:, column].float().cpu()
            return values.float().cpu() @ write / write.square().sum()

        def read(batch: ForcedBatch) -> list[Floats]:
            seen = batch.run({site: activation}).seen[site].double()
            if not seen.isfinite().all():
                raise FloatingPointError("The undosed model's activations are not finite. Load it in a wider dtype.")
            return [own.numpy() for own in seen.split([len(row.reads) for row in batch.rows])]

        for batch in self._subject.engine.teacher_force([[row] for row in rows], read, "reading contexts", [site]):
            yield from batch

    def _add(self, name: str, row: Row, activations: Floats, positions: range) -> None:
        place, first = self._places[name], row.positions[0]
        own = activations[positions.start - first : positions.stop - first]
        if not len(own):
            return
        place.tokens += len(own)
        place.total += own.sum()
        place.lowest, place.highest = min(place.lowest, own.min()), max(place.highest, own.max())
        for sign, kept in place.strongest.items():
            bar = abs(kept[-1].activation) if len(kept) == self._n else 0
            if (sign * own).max() > bar:
                kept.append(self._context(name, sign, row, activations, positions[(sign * own).argmax()]))
                kept[:] = sorted(kept, key=_weakness)[: self._n]

    def _context(self, place: str, sign: int, row: Row, activations: Floats, position: int) -> Context:
        tokenizer, first = self._subject.engine.tokenizer, row.positions[0]
        start, stop = max(position - BEFORE, first), position + AFTER + 1
        ids, activation = row.tokens[start:stop], float(activations[position - first])
        text = tokenizer.decode(ids)
        return Context(
            place=place,
            sign=sign,
            activation=activation,
            g=activation / self._budget,
            token=tokenizer.decode([row.tokens[position]]),
            text=text,
            text_index=self.texts,
            position=position,
            cuts=list(tokenizer.cuts(text, ids)),
            activations=activations[start - first : stop - first].tolist(),
        )


def _weakness(context: Context) -> float:
    return -abs(context.activation)


def _batches(texts: Prompts) -> Iterator[list[Prompt]]:
    """An iterator is never held whole, so it may be of any length."""
    stream = texts if isinstance(texts, Iterator) else iter(as_prompts(texts, "texts"))
    yield as_prompts(list(islice(stream, TEXTS_AT_ONCE)), "texts")  # which refuses an empty one
    while batch := list(islice(stream, TEXTS_AT_ONCE)):
        yield as_prompts(batch, "texts")
