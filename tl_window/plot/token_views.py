"""Text coloured token by token, with circuitsvis."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from typing import Any

import pandas as pd
import torch

from tl_window.behaviors.behavior import Behavior
from tl_window.core.doses import Dose, Neuron, Pin
from tl_window.core.geometry import alignment, drive
from tl_window.core.prompts import as_prompts, text_of
from tl_window.engine.rows import Row, Site
from tl_window.measure.sweeps import Sweep
from tl_window.measure.verdicts import Windows
from tl_window.model.subject import Subject
from tl_window.plot.dose_response import chosen
from tl_window.plot.pages import render
from tl_window.plot.style import BLUE, ORANGE
from tl_window.storage.files import PathLike, write_atomically

Line = tuple[str, list[str], list[float]]  # a label, tokens, and a value for each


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
        page = f'<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">{self._repr_html_()}'
        write_atomically(path, page.encode(errors="replace"))

    def __repr__(self) -> str:
        return f"TokenView({self.title!r}, {len(self.lines)} lines)"


def tokens(source: Subject | Sweep | Windows, target: Any = None, text: Any = None, *, horizon: int = 32) -> TokenView:
    """Show values on tokens, in one of three ways.

    `tokens(subject, neuron, behavior)`: the neuron's activation over the contrast prompts (or any prompts).
    `tokens(subject, dose, prompt)`: the measured cosine and the dosed positions over the dosed reply.
    `tokens(sweep, target, prompt)`: one prompt's replies up the ladder; by default the first target and prompt.
    """
    if isinstance(source, Sweep | Windows):
        return _ladder(source, target, text)
    if target is None or text is None:
        raise ValueError("With a subject, give a neuron and a behaviour, or a tw.Dose and a prompt.")
    if isinstance(target, Dose | Pin):
        return _dosed_replies(source, target, text, horizon)
    return _activations(source, target, text)


def _split(text: str, cuts: Sequence[int], values: Sequence[float]) -> tuple[list[str], list[float]]:
    """Text in tokens. A token that ends inside a character has no text, and gives way to the one that completes it."""
    kept = [(text[a:b], value) for (a, b), value in zip(pairwise([0, *cuts]), values, strict=True) if a < b]
    return [piece for piece, _ in kept], [0.0 if pd.isna(value) else round(value, 4) for _, value in kept]


def _line(subject: Subject, label: str, ids: Sequence[int], values: Sequence[float]) -> Line:
    text = subject.engine.codec.decode(ids)
    return label, *_split(text, subject.engine.codec.cuts(text, ids), values)


@torch.no_grad()
def _every_position(subject: Subject, row: Row, site: Site) -> torch.Tensor:
    whole = Row(row.prompt, row.writes, row.opening, tuple(range(1 - len(row.prompt), len(row.opening) + 1)))
    return subject.engine.forward([whole], {site: torch.Tensor.float}).seen[site]


def _activations(subject: Subject, target: Any, text: Any) -> TokenView:
    neuron = subject.target(target)
    if not isinstance(neuron, Neuron):
        raise ValueError(f"{neuron} is a direction, and has no activation. Give a tw.Dose of it to see its cosine.")
    if isinstance(text, Behavior):
        groups, system = dict(zip(("with it", "without it"), text.need("contrast"), strict=True)), text.system
    else:
        groups, system = {"prompt": as_prompts(text)}, None
    rows = [(label, Row(ids)) for label, prompts in groups.items() for ids in subject.encode(prompts, system=system)]
    # What all prompts open with, such as the system prompt, has the same activations in each.
    same = next((i for i, ids in enumerate(zip(*(r.prompt for _, r in rows), strict=False)) if len(set(ids)) > 1), 0)
    site = Site("mlp", neuron.layer)
    lines = [
        _line(subject, label, r.prompt[same:], _every_position(subject, r, site)[same:, neuron.index].tolist())
        for label, r in rows
    ]
    return TokenView(
        f"Activation of {neuron}", lines, max((abs(v) for line in lines for v in line[2]), default=0) or 1.0
    )


def _dosed_replies(subject: Subject, dose: Dose | Pin, text: Any, horizon: int) -> TokenView:
    target, write, lines = subject.target(dose.target), subject.write(dose), []
    prompts, system = (text.prompts[:1], text.system) if isinstance(text, Behavior) else (as_prompts(text), None)
    rows = [Row(ids, (write,)) for ids in subject.encode(prompts, horizon, system)]
    for row, rollout in zip(rows, subject.engine.rollout(rows, horizon), strict=True):
        ids, (start, stop) = row.prompt + tuple(rollout.tokens), row.span(write)
        resid = _every_position(
            subject, Row(row.prompt, row.writes, tuple(rollout.tokens)), Site("resid", target.layer)
        )
        lines.append(
            _line(subject, "cos θ", ids, alignment(resid, subject.vector(target), subject.engine.lens.centred).tolist())
        )
        lines.append(_line(subject, "dosed", ids, [0.5 * (start <= i < stop) for i in range(len(ids))]))
    return TokenView(f"The residual's cosine with {target}, and the positions that were dosed", lines, 1.0)


def with_states(rows: pd.DataFrame) -> pd.DataFrame:
    """A sweep's rows, each with its `nominal` cosine and its `state` in a word."""
    states = [
        "not finite" if pd.isna(coherent) else "collapsed" if not coherent else "controlled" if hit else "inert"
        for hit, coherent in zip(rows.hit.fillna(False), rows.coherent, strict=True)
    ]
    return rows.assign(state=states, nominal=drive(rows.g))


def _ladder(result: Sweep | Windows, target: Any, prompt: Any) -> TokenView:
    sweep = result if isinstance(result, Sweep) else result.sweep
    name, prompts = chosen(result.to_frame().target, target)[0], sweep.meta["behavior"]["prompts"]
    if prompt is not None and prompt not in prompts:
        raise ValueError(f"This sweep has no prompt {prompt!r}. Its first is {prompts[0]!r}.")
    number = 0 if prompt is None else prompts.index(prompt)
    table, shade = sweep.to_frame(), {"controlled": 0.6, "collapsed": -0.6}
    rows = pd.concat([sweep.tables["baseline"], table[(table.target == name) & (table.g != 0)]])
    lines = [
        (
            f"cos θ {row.nominal:+.2f}, {row.state}",
            *_split(row.reply, row.cuts, [shade.get(row.state, 0.0)] * len(row.cuts)),
        )
        for row in with_states(rows[rows.prompt_index == number].sort_values("g")).itertuples()
    ]
    return TokenView(f"{name} on: {text_of(prompts[number])}", lines, 1.0, "orange is controlled and blue collapsed")
