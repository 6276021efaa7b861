"""A behaviour: its prompts, how to see it in a reply, and how to find its neurons."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from tl_window.core.checks import check_count
from tl_window.core.prompts import Prompt, as_prompts

Answers = str | Sequence[str] | Callable[[Any], str | Sequence[str]]


@dataclass(frozen=True)
class Margin:
    """The mean over prompts of log p(target) − log p(default) as the reply's opening, in nats.

    Each side is a string, alternatives whose probabilities add, or a function of the prompt that gives either.
    `first_token` reads only each string's first token, leaving out those that both sides share.
    `normalize` divides each string's log-probability by its length in tokens.
    """

    target: Answers
    default: Answers
    _: KW_ONLY
    first_token: bool = False
    normalize: bool = False

    def answers(self, prompt: Prompt) -> tuple[list[str], list[str]]:
        """The target's strings and the default's, for one prompt."""
        sides = [side(prompt) if callable(side) else side for side in (self.target, self.default)]
        target, default = ([side] if isinstance(side, str) else list(side) for side in sides)
        return target, default


@dataclass(frozen=True)
class GroupDetector:
    """A detector that sees all of one dose's replies: `detect(prompts, replies)` gives a verdict for each."""

    detect: Callable[..., Any]


Detector = Callable[..., Any] | GroupDetector


@dataclass(frozen=True, repr=False)
class Behavior:
    """What to look for, and on which prompts.

    `detect(prompt, reply)` gives True, False, or None when it cannot read the reply. `contrast` is two lists
    for the screen: prompts that show the behaviour, and matched prompts that do not. `horizon` is the reply's
    length in tokens. A window opens where the share `level` of prompts is hit and coherent.
    `expected_trigger`, a cosine, only names the way in which a closed window is closed. `system` is a system
    prompt for every prompt.
    """

    prompts: Any
    detect: Any = None
    contrast: Any = None
    margin: Margin | None = None
    horizon: Any = 32
    level: float = 0.5
    expected_trigger: float = 0.3
    _: KW_ONLY
    system: str | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompts", as_prompts(self.prompts))
        check_count("horizon", self.horizon)
        check_detector(self.detect)
        for name in ("level", "expected_trigger"):
            if not 0 < getattr(self, name) <= 1:
                raise ValueError(f"{name} must be above 0 and at most 1, not {getattr(self, name)}.")
        if self.contrast is not None:
            if len(self.contrast) != 2 or any(isinstance(side, str) for side in self.contrast):
                raise ValueError("contrast is a pair of lists: (prompts that show it, matched prompts that do not).")
            sides = tuple(as_prompts(side, "contrast prompts") for side in self.contrast)
            if sides[0] == sides[1]:
                raise ValueError(
                    "The two contrast lists are the same. The first should show the behaviour, the second not."
                )
            object.__setattr__(self, "contrast", sides)

    def but(self, **changes: Any) -> "Behavior":
        """A copy with some fields changed, such as `behavior.but(horizon=64)`."""
        return replace(self, **changes)

    def need(self, field: str) -> Any:
        """A field that the caller cannot do without."""
        remedy = {
            "detect": "detector. Give it detect=lambda prompt, reply: ..., or read its replies with tw.sweep",
            "contrast": "contrast prompts. Give it contrast=(with_it, without_it), or use tw.scan, which needs none",
            "margin": "margin. Give it margin=tw.Margin(target, default)",
        }
        if getattr(self, field) is None:
            raise ValueError(f"The behaviour {self.name!r} has no {remedy[field]}.")
        return getattr(self, field)

    def describe(self) -> dict[str, Any]:
        """What identifies this behaviour in a saved result."""
        return vars(self) | {"detect": identify(self.detect), "margin": identify(self.margin)}

    def __repr__(self) -> str:
        has = [name for name in ("detect", "contrast", "margin") if getattr(self, name) is not None]
        return (
            f"Behavior({self.name!r}: {', '.join([f'{len(self.prompts)} prompts', f'horizon {self.horizon}', *has])})"
        )


def check_detector(detect: object) -> None:
    """Refuse, before any long work, what cannot be called as `detect(prompt, reply)`."""
    function = detect.detect if isinstance(detect, GroupDetector) else detect
    try:
        if function is not None:
            inspect.signature(function).bind("prompt", "reply")  # type: ignore[arg-type]
    except TypeError:
        raise TypeError("A detector is a function of two arguments: detect(prompt, reply).") from None
    except ValueError:  # a builtin that publishes no signature
        pass


def answer_of(reply: str) -> str | None:
    """A reply without its thinking; None when the thinking never ended."""
    _, closed, answer = reply.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return None
    return answer.lstrip() if closed else answer


def detect_all(detect: Detector, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[bool | None]:
    """The detector's verdict on each reply of one dose."""
    answers = [answer_of(reply) for reply in replies]
    if isinstance(detect, GroupDetector):
        found = list(detect.detect(list(prompts), [answer or "" for answer in answers]))
        if len(found) != len(replies):
            raise ValueError(
                f"The group detector gave {len(found)} verdicts for {len(replies)} replies. Give one each."
            )
    else:
        found = [answer if answer is None else detect(p, answer) for p, answer in zip(prompts, answers, strict=True)]
    return [None if answer is None else _verdict(hit) for hit, answer in zip(found, answers, strict=True)]


def _verdict(hit: object) -> bool | None:
    if hit is None or (isinstance(hit, float) and np.isnan(hit)):
        return None
    if hit not in (True, False):
        raise TypeError(
            f"The detector gave {hit!r:.60}. It must give True, False, or None for a reply that it cannot read; "
            "wrap a regular expression's match in bool()."
        )
    return bool(hit)


def identify(thing: object, depth: int = 0) -> str | None:
    """A name for a detector, margin or gate that changes when its code or its settings do."""
    if thing is None or depth > 4:
        return None
    inner = partial(identify, depth=depth + 1)
    if isinstance(thing, partial):
        return f"{inner(thing.func)}{inner([*thing.args, *thing.keywords.items()])}"
    if isinstance(thing, Margin | GroupDetector):
        return inner(list(vars(thing).values()))
    if isinstance(thing, list | tuple):
        return f"({', '.join(str(inner(item)) for item in thing)})"
    if isinstance(thing, CodeType):
        return f"{thing.co_code.hex()}{thing.co_names}{inner(thing.co_consts)}"
    if inspect.isfunction(thing):
        if str(thing.__module__).startswith("tl_window."):
            return thing.__name__.lstrip("_")
        # A list or dict that the function reaches may be its log, which would differ from run to run.
        reached = inspect.getclosurevars(thing)
        values = [
            v for _, v in sorted({**reached.globals, **reached.nonlocals}.items()) if not isinstance(v, list | dict)
        ]
        digest = hashlib.sha256(str(inner([thing.__code__, thing.__defaults__, values])).encode()).hexdigest()
        return f"{thing.__name__}#{digest[:8]}"
    plain = isinstance(thing, str | int | float) or hasattr(thing, "pattern")
    return repr(getattr(thing, "pattern", thing)) if plain else type(thing).__name__
