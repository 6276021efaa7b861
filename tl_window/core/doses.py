"""How much of a target is given, in what way, and when."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from tl_window.core.checks import check_count
from tl_window.core.targets import Direction, Target, TargetLike, as_target
from tl_window.core.wording import worded

Mode = Literal["inject", "neuron", "pin"]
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


@dataclass(frozen=True, init=False)
class Dose:
    """A signed dose `g` of one target, in budgets: the raw dose is t = g·B.

    `inject` adds t·v to the residual, `neuron` adds t to the activation, and `pin` sets the activation to t.
    It acts at every prompt token and reply step, unless `start` or `stop` says otherwise. Step s is the
    position that produces reply token s, so `start=0` doses from the last prompt token on, and `stop=8`
    releases the dose once eight tokens are out.
    """

    target: Target
    g: float
    mode: Mode
    start: int | None
    stop: int | None

    def __init__(
        self, target: TargetLike, g: float, mode: Mode = "inject", start: int | None = None, stop: int | None = None
    ) -> None:
        target = as_target(target)
        check_dose(target, g, mode, start, stop)
        vars(self).update(target=target, g=float(g), mode=mode, start=start, stop=stop)


@dataclass(frozen=True, init=False)
class Pin:
    """A neuron held at a raw activation `value`. `start` and `stop` are reply steps, as for `Dose`."""

    target: Target
    value: float
    start: int | None
    stop: int | None

    def __init__(self, target: TargetLike, value: float, start: int | None = None, stop: int | None = None) -> None:
        target = as_target(target)
        check_dose(target, value, "pin", start, stop)
        vars(self).update(target=target, value=float(value), start=start, stop=stop)


def as_doses(doses: Dose | Pin | Iterable[Dose | Pin]) -> tuple[Dose | Pin, ...]:
    """One dose or many, checked to be doses."""
    given = tuple(doses) if isinstance(doses, Iterable) else (doses,)
    if not all(isinstance(dose, Dose | Pin) for dose in given):
        raise TypeError(f'{doses!r:.80} is not a dose. Pass tw.Dose("L21/F2122", g=-0.4), a tw.Pin, or a list of them.')
    return given


def as_floats(numbers: ArrayLike) -> list[float]:
    """One number or many as a list, in which −0 is 0."""
    return [float(number) + 0.0 for number in np.ravel(numbers)]
