"""Text coloured token by token, with circuitsvis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_window.behaviors.behavior import Behavior
from tl_window.core.doses import Dose, Pin
from tl_window.core.geometry import alignment
from tl_window.core.prompts import Prompts, as_prompts, text_of
from tl_window.core.targets import Neuron, TargetLike
from tl_window.engine import Row, Site
from tl_window.measure.sweeps import Sweep
from tl_window.measure.tables import controlled
from tl_window.measure.window_tables import Windows
from tl_window.model.activations import site_of, values_at
from tl_window.model.subject import Subject
from tl_window.plot.dose_response import chosen
from tl_window.plot.dose_tables import dose_table, states_of
from tl_window.plot.pages import render, save_page
from tl_window.plot.style import BLUE, ORANGE
from tl_window.storage.files import PathLike

SHADE = 0.6  # of full colour, for a whole reply


class Line(NamedTuple):
    """Some tokens with a value for each."""

    label: str
    tokens: list[str]
    values: list[float]


@dataclass(repr=False)
class TokenView:
    """Labelled lines of tokens. It shows in a notebook, carries its own script, and needs no network."""

    title: str
    lines: list[Line]
    limit: float  # the value at full colour
    key: str = "orange is positive and blue negative; hover for a value"

    def _repr_html_(self) -> str:
        # circuitsvis's own renderer asks the network where to load from, and does not escape tokens.
        script = (files("circuitsvis") / "dist" / "cdn" / "iife.js").read_text(encoding="utf-8")
        scale = {
            "minValue": -self.limit,
            "maxValue": self.limit,
            "negativeColor": BLUE,
            "positiveColor": ORANGE,
            "paddingBottom": 0,
        }
        return render("tokens.html", view=self, scale=scale, script=script.replace("</script", r"<\/script"))

    def save(self, path: PathLike) -> None:
        """Write the view as a page of its own."""
        save_page(path, self._repr_html_())

    def __repr__(self) -> str:
        return f"TokenView({self.title!r}, {len(self.lines)} lines)"


def tokens(
    source: Subject | Sweep | Windows,
    target: TargetLike | Dose | Pin | None = None,
    text: Behavior | Prompts | None = None,
    *,
    horizon: int = 32,
) -> TokenView:
    """Show values on tokens, in one of three ways.

    `tokens(subject, neuron, behavior)`: the neuron's activation over the contrast prompts (or any prompts).
    `tokens(subject, dose, prompt)`: the measured cosine and the dosed positions over the dosed reply.
    `tokens(sweep, target, prompt)`: one prompt's replies up the ladder; by default the first target and prompt.
    """
    if isinstance(source, Sweep | Windows):
        return _ladder(source, target.target if isinstance(target, Dose | Pin) else target, text)
    if target is None or text is None:
        raise ValueError("With a subject, give a neuron and a behaviour, or a tw.Dose and a prompt.")
    if isinstance(target, Dose | Pin):
        return _dosed_replies(source, target, text, horizon)
    return _activations(source, target, text)


def line_of(label: str, text: str, cuts: Sequence[int], values: Sequence[float]) -> Line:
    """Text in tokens. A token that ends inside a character has no text, and gives way to the one that completes it."""
    pieces = [text[start:end] for start, end in pairwise([0, *cuts])]
    kept = [(piece, value) for piece, value in zip(pieces, values, strict=True) if piece]
    return Line(label, [piece for piece, _ in kept], [0.0 if pd.isna(value) else round(value, 4) for _, value in kept])


def _line_of_ids(subject: Subject, label: str, ids: Sequence[int], values: Sequence[float]) -> Line:
    text = subject.engine.tokenizer.decode(ids)
    return line_of(label, text, subject.engine.tokenizer.cuts(text, ids), values)


def _at_every_position(subject: Subject, row: Row, site: Site) -> Float[Tensor, "position d"]:
    steps = tuple(range(1 - len(row.prompt), len(row.opening) + 1))
    return values_at(subject, [replace(row, reads=steps)], [site])[site]


def _activations(subject: Subject, target: TargetLike, text: Behavior | Prompts) -> TokenView:
    neuron = subject.target(target)
    if not isinstance(neuron, Neuron):
        raise ValueError(f"{neuron} is a direction, and has no activation. Give a tw.Dose of it to see its cosine.")
    if isinstance(text, Behavior):
        with_it, without_it = text.need_contrast()
        labels = ["with it"] * len(with_it) + ["without it"] * len(without_it)
        prompts = subject.encode(with_it + without_it, system=text.system)
    else:
        prompts = subject.encode(as_prompts(text))
        labels = ["prompt"] * len(prompts)
    # What all prompts open with, such as the system prompt, has the same activations in each.
    shared = next((i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)
    site, column = site_of(subject, neuron)
    lines = []
    for label, ids in zip(labels, prompts, strict=True):
        activations = _at_every_position(subject, Row(ids), site)[shared:, column]
        lines.append(_line_of_ids(subject, label, ids[shared:], activations.tolist()))
    largest = max((abs(value) for line in lines for value in line.values), default=0)
    return TokenView(f"Activation of {neuron}", lines, largest or 1.0)


def _dosed_replies(subject: Subject, dose: Dose | Pin, text: Behavior | Prompts, horizon: int) -> TokenView:
    if isinstance(text, Behavior):
        prompts = subject.encode(text.prompts[:1], horizon, text.system)
    else:
        prompts = subject.encode(as_prompts(text), horizon)
    rows = [Row(ids, subject.edits([dose], ids)) for ids in prompts]
    lines = []
    for row, reply in zip(rows, subject.engine.generate(rows, horizon), strict=True):
        ids = row.prompt + reply.tokens
        resid = _at_every_position(subject, replace(row, opening=reply.tokens), Site("resid", dose.target.layer))
        cosines = alignment(resid, subject.vector(dose.target), subject.engine.sizes.centred)
        spans = [row.span(edit) for edit in row.edits]
        is_dosed = [any(start <= position < stop for start, stop in spans) for position in range(len(ids))]
        lines.append(_line_of_ids(subject, "cos θ", ids, cosines.tolist()))
        lines.append(_line_of_ids(subject, "dosed", ids, [0.5 if dosed else 0.0 for dosed in is_dosed]))
    return TokenView(f"The residual's cosine with {dose.target}, and the positions that were dosed", lines, 1.0)


def _ladder(result: Sweep | Windows, target: TargetLike | None, prompt: object) -> TokenView:
    sweep = result if isinstance(result, Sweep) else result.sweep
    name = chosen(result.to_frame().target, target)[0]
    prompts = sweep.settings.behavior.prompts or []
    number = next((i for i, own in enumerate(prompts) if prompt is None or own == prompt), None)
    if number is None:
        raise ValueError(f"This sweep has no prompt {prompt!r}. Its first is {prompts[0]!r}.")
    table = sweep.to_frame()
    replies = pd.concat([sweep.tables["baseline"], table[(table.target == name) & (table.g != 0)]], ignore_index=True)
    replies = replies[replies.prompt_index == number].sort_values("g")
    cosines = dose_table(sweep.only([name])).set_index("g").cosine.reindex(replies.g)
    shades = np.select([controlled(replies), ~replies.coherent.fillna(True).astype(bool)], [SHADE, -SHADE], 0.0)
    lines = [
        line_of(f"cos θ {cosine:+.2f}, {state}", row.reply, row.cuts, [float(shade)] * len(row.cuts))
        for row, cosine, state, shade in zip(
            replies.itertuples(), cosines, states_of(replies, sweep), shades, strict=True
        )
    ]
    return TokenView(f"{name} on: {text_of(prompts[number])}", lines, 1.0, "orange is a hit and blue collapsed")
