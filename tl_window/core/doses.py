"""How much of a target is given, in what way, and when."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from tl_window.core.checks import check_count, whole_numbers
from tl_window.core.directions import Direction
from tl_window.core.targets import Target, TargetLike, as_target
from tl_window.core.wording import worded

Mode = Literal["inject", "neuron", "pin"]
Positions = int | Iterable[int] | None
MODES: tuple[Mode, ...] = get_args(Mode)


def check_dose(target: Target, amount: float, mode: Mode, start: int | None = None, stop: int | None = None) -> None:
    """Refuse a dose that cannot be given."""
    if not math.isfinite(amount):
        raise ValueError(
            f"The dose for {target} is {amount}. Pass a finite number, such as {worded('g=0.4', '-g 0.4')}."
        )
    if mode not in MODES:
        raise ValueError(f"There is no mode {mode!r}. Choose from {', '.join(MODES)}.")
    if mode != "inject" and isinstance(target, Direction):
        raise ValueError(f"{target} is a direction: it has no activation for mode {mode!r} to change. Inject it.")
    if start is not None:
        check_count("start", start, least=0)
    if stop is not None:
        check_count("stop", stop, least=start or 0)


def as_positions(positions: Positions, start: int | None, stop: int | None = None) -> tuple[int, ...] | None:
    """The prompt positions that a dose names, checked."""
    if positions is None:
        return None
    if start is not None or stop is not None:
        raise ValueError("positions are in the prompt, and start and stop in the reply. For both, give two doses.")
    given = list(positions) if isinstance(positions, Iterable) else [positions]
    if np.asarray(given).dtype == bool:
        raise ValueError("positions are numbers, not a mask. Pass mask.nonzero().flatten().")
    if not (numbers := whole_numbers("positions", given)):
        raise ValueError("positions is empty. Name some, such as range(-4, 0), or leave it out to dose every token.")
    return tuple(numbers)


@dataclass(frozen=True, init=False)
class Dose:
    """A signed dose `g` of one target, in budgets: the raw dose is t = g·B.

    `inject` adds t·v to the residual, `neuron` adds t to the activation, and `pin` sets the activation to t.
    It acts at every prompt token and reply step, unless `start` or `stop` says otherwise. Step s is the
    position that produces reply token s, so `start=0` doses from the last prompt token on, and `stop=8`
    releases the dose once eight tokens are out. With `positions` it acts only at those of the prompt's tokens,
    as `subject.tokens` gives them; −1 is the last.
    """

    target: Target
    g: float
    mode: Mode
    start: int | None
    stop: int | None
    positions: tuple[int, ...] | None

    def __init__(
        self,
        target: TargetLike,
        g: float,
        mode: Mode = "inject",
        start: int | None = None,
        stop: int | None = None,
        positions: Positions = None,
    ) -> None:
        target = as_target(target)
        check_dose(target, g, mode, start, stop)
        named = as_positions(positions, start, stop)
        vars(self).update(target=target, g=float(g), mode=mode, start=start, stop=stop, positions=named)


@dataclass(frozen=True, init=False)
class Pin:
    """A neuron held at a raw activation `value`. `start`, `stop` and `positions` are as for `Dose`."""

    target: Target
    value: float
    start: int | None
    stop: int | None
    positions: tuple[int, ...] | None

    def __init__(
        self,
        target: TargetLike,
        value: float,
        start: int | None = None,
        stop: int | None = None,
        positions: Positions = None,
    ) -> None:
        target = as_target(target)
        check_dose(target, value, "pin", start, stop)
        named = as_positions(positions, start, stop)
        vars(self).update(target=target, value=float(value), start=start, stop=stop, positions=named)


def mode_of(dose: Dose | Pin) -> Mode:
    return "pin" if isinstance(dose, Pin) else dose.mode


def steps_of(dose: Dose | Pin, prompt_length: int) -> list[tuple[int | None, int | None]]:
    """The stretches in which a dose acts, each from one step up to another. The prompt's steps are 0 and below."""
    if dose.positions is None:
        return [(dose.start, dose.stop)]
    if outside := [position for position in dose.positions if not -prompt_length <= position < prompt_length]:
        raise ValueError(
            f"The dose of {dose.target} names position {outside[0]}, and a prompt has only {prompt_length} tokens. "
            "subject.tokens(prompt) shows them; negative positions count from the end."
        )
    steps = {position % prompt_length - prompt_length + 1 for position in dose.positions}
    starts = sorted(step for step in steps if step - 1 not in steps)
    stops = sorted(step + 1 for step in steps if step + 1 not in steps)
    return list(zip(starts, stops, strict=True))


def as_doses(doses: Dose | Pin | Iterable[Dose | Pin]) -> tuple[Dose | Pin, ...]:
    """One dose or many, checked to be doses."""
    given = tuple(doses) if isinstance(doses, Iterable) else (doses,)
    if not all(isinstance(dose, Dose | Pin) for dose in given):
        raise TypeError(f'{doses!r:.80} is not a dose. Pass tw.Dose("L21/F2122", g=-0.4), a tw.Pin, or a list of them.')
    return given


def as_floats(numbers: ArrayLike) -> list[float]:
    """One number or many as a list, in which −0 is 0."""
    return [float(number) + 0.0 for number in np.ravel(numbers)]
