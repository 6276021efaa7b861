"""The functions that a user brings to judge replies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Generic, ParamSpec, TypeVar

from tl_window.core.functions import check_function
from tl_window.core.prompts import Prompt

P = ParamSpec("P")
T = TypeVar("T")
ReplyTest = Callable[[Prompt, str], bool | None]


@dataclass(frozen=True)
class GroupDetector:
    """A detector that sees all of one dose's replies: `detect(prompts, replies)` gives a verdict for each."""

    detect: Callable[[list[Prompt], list[str]], Iterable[bool | None]]


@dataclass(frozen=True)
class BatchDetector:
    """A detector that is faster on many replies at once, though each verdict depends on its own reply alone."""

    detect: Callable[[list[Prompt], list[str]], Iterable[bool | None]]


@dataclass(frozen=True)
class Instructed:
    """Stands for a detector that only the model can give: is a reply likelier with this `instruction` than without?"""

    instruction: str


Detector = ReplyTest | GroupDetector | BatchDetector | Instructed


@dataclass(frozen=True)
class Versioned(Generic[P, T]):
    """A slow or paid detector or gate, whose verdicts a run's folder keeps under this `name` and `version`.

    Any other function reads the stored replies again on each call. Change the version whenever this one would
    answer differently.
    """

    function: Callable[P, T]
    name: str
    version: int | str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)


def name_of(function: object) -> str:
    """What results call a function. It is a label: two functions may share it."""
    if isinstance(function, GroupDetector | BatchDetector):
        return name_of(function.detect)
    if isinstance(function, Instructed):
        return f"likelihood ratio of {function.instruction!r}"
    if isinstance(function, Versioned):
        return f"{function.name} (version {function.version})"
    if isinstance(function, partial):
        arguments = [repr(argument) for argument in function.args if isinstance(argument, str | int | float)]
        return f"{name_of(function.func)}({', '.join(arguments)})"
    return getattr(function, "__name__", type(function).__name__).lstrip("_")


def check_reply_test(function: Detector | Callable[..., object], role: str) -> None:
    """Refuse, before any long work, a `role` that cannot be called with a prompt and its reply."""
    if role == "detector" and isinstance(function, Instructed):
        return
    plain = function.detect if role == "detector" and isinstance(function, GroupDetector | BatchDetector) else function
    check_function(plain.function if isinstance(plain, Versioned) else plain, role, "prompt", "reply")
