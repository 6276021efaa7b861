"""Where a target fires by itself, over texts that are read a batch at a time and then forgotten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import islice

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.replies import Tokens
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
        self._budget = subject.budget(target)
        self._n = n
        self._places = {"prompt": _Place(), "reply": _Place()}
        self.texts = 0

    def add(self, row: Row, activations: Floats) -> None:
        """One more prompt and reply, with the activation at each token that the row reads."""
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


def activities(
    subject: Subject, targets: Sequence[Target], texts: Prompts, horizon: int, n: int, system: str | None = None
) -> list[Activity]:
    """Each target's activity over some prompts, each with up to `horizon` tokens of the model's own reply."""
    found = [Activity(subject, target, n) for target in targets]
    for batch in _batches(texts):
        rows = _rows(subject, subject.encode(batch, horizon, system), horizon)
        for row, by_target in zip(rows, _activations(subject, targets, rows), strict=True):
            for activity, own in zip(found, by_target, strict=True):
                activity.add(row, own)
    return found


def _rows(subject: Subject, prompts: Sequence[Tokens], horizon: int) -> list[Row]:
    """Each prompt and its reply, read at every token after the template's opening."""
    replies: list[Tokens] = [()] * len(prompts)
    if horizon:
        replies = [own.tokens for own in subject.engine.generate(list(map(Row, prompts)), horizon)]
    return [
        Row(prompt, opening=reply, reads=tuple(range(subject.question_step(prompt), len(reply) + 1)))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def _activations(subject: Subject, targets: Sequence[Target], rows: Sequence[Row]) -> Iterator[Floats]:
    """`[target read]`, for each row."""
    sites = [site_of(subject, own)[0] if isinstance(own, Neuron) else Site("resid", own.layer) for own in targets]
    at_site = grouped(range(len(targets)), sites.__getitem__)

    def activation(target: Target, values: Float[Tensor, "read d"]) -> Float[Tensor, "read"]:
        if isinstance(target, Neuron):
            return values[:, site_of(subject, target)[1]].float().cpu()
        write = subject.visible(subject.vector(target))
        return values.float().cpu() @ write / write.square().sum()

    def of_site(numbers: Sequence[int], values: Float[Tensor, "read d"]) -> Float[Tensor, "read target"]:
        return torch.stack([activation(targets[i], values) for i in numbers], dim=1)

    def read(batch: ForcedBatch) -> list[Floats]:
        seen = batch.run({site: partial(of_site, numbers) for site, numbers in at_site.items()}).seen
        values = torch.stack([seen[site][:, at_site[site].index(i)] for i, site in enumerate(sites)]).double()
        if not values.isfinite().all():
            raise FloatingPointError("The undosed model's activations are not finite. Load it in a wider dtype.")
        return [own.numpy() for own in values.split([len(row.reads) for row in batch.rows], dim=1)]

    for batch in subject.engine.teacher_force([[row] for row in rows], read, "reading contexts", list(at_site)):
        yield from batch


def _weakness(context: Context) -> float:
    return -abs(context.activation)


def _batches(texts: Prompts) -> Iterator[list[Prompt]]:
    """An iterator is never held whole, so it may be of any length."""
    stream = texts if isinstance(texts, Iterator) else iter(as_prompts(texts, "texts"))
    yield as_prompts(list(islice(stream, TEXTS_AT_ONCE)), "texts")  # which refuses an empty one
    while batch := list(islice(stream, TEXTS_AT_ONCE)):
        yield as_prompts(batch, "texts")
