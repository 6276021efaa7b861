"""A behaviour: its prompts, how to see it in a reply, and how to find its neurons."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NoReturn, TypedDict, Unpack

from tl_window.behaviors.functions import Detector, GroupDetector, Instructed, check_reply_test, name_of
from tl_window.behaviors.questions import QUESTIONS, with_and_without
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, check_share
from tl_window.core.functions import check_function
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.settings import BehaviorSettings
from tl_window.core.wording import worded

Answers = str | Sequence[str] | Callable[[Prompt], str | Sequence[str]]
Contrast = tuple[list[Prompt], list[Prompt]]


@dataclass(frozen=True)
class Margin:
    """The mean over prompts of log p(target) − log p(default) as the reply's opening, in nats.

    Each side is a string, alternatives whose probabilities add, or a function of the prompt that gives either.
    `first_token` reads only each string's first token, leaving out those that both sides share.
    `normalize` divides each string's log-probability by its length in tokens.
    """

    how_to_get: ClassVar[str] = "Make one with tw.Margin(target, default)."

    target: Answers
    default: Answers
    _: KW_ONLY
    first_token: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        for side in filter(callable, (self.target, self.default)):
            check_function(side, "side of a margin", "prompt")

    def answers(self, prompt: Prompt) -> tuple[list[str], list[str]]:
        """The target's strings and the default's, for one prompt."""
        return _strings(self.target, prompt), _strings(self.default, prompt)

    def describe(self) -> str:
        target, default = (name_of(side) if callable(side) else repr(side) for side in (self.target, self.default))
        return f"Margin({target}, {default}, first_token={self.first_token}, normalize={self.normalize})"


def _strings(answers: Answers, prompt: Prompt) -> list[str]:
    found = answers(prompt) if callable(answers) else answers
    strings = list(found) if isinstance(found, Iterable) and not isinstance(found, str | Mapping) else [found]
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(
            f"A side of the margin is {found!r:.60}. Give text, a list of texts, or a function of the prompt."
        )
    return strings


class BehaviorFields(TypedDict, total=False):
    """What `Behavior.but` can change."""

    prompts: Prompts
    detect: Detector | None
    contrast: Sequence[Prompts] | None
    margin: Margin | None
    horizon: int
    level: float
    expected_trigger: float
    system: str | None
    name: str


@dataclass(frozen=True, init=False, repr=False)
class Behavior:
    """What to look for, and on which prompts.

    `detect(prompt, reply)` gives True, False, or None when it cannot read the reply. `contrast` is two lists
    for the screen: prompts that show the behaviour, and matched prompts that do not. `horizon` is the reply's
    length in tokens. A window opens where the share `level` of prompts is hit and coherent.
    `expected_trigger`, a cosine, only names the way in which a closed window is closed. `system` is a system
    prompt for every prompt.
    """

    how_to_get: ClassVar[str] = "Make one with tw.Behavior(prompts, detect), or take one from tw.behaviors."

    prompts: list[Prompt]
    detect: Detector | None
    contrast: Contrast | None
    margin: Margin | None
    horizon: int
    level: float
    expected_trigger: float
    system: str | None
    name: str

    @checked
    def __init__(
        self,
        prompts: Prompts,
        detect: Detector | None = None,
        contrast: Sequence[Prompts] | None = None,
        margin: Margin | None = None,
        horizon: int = 32,
        level: float = 0.5,
        expected_trigger: float = 0.3,
        *,
        system: str | None = None,
        name: str = "custom",
    ) -> None:
        check_count("horizon", horizon)
        if detect is not None:
            check_reply_test(detect, "detector")
        if not isinstance(system, str | None):
            raise TypeError(f"system is the text of a system prompt, not {system!r:.60}.")
        check_share("level", level)
        check_share("expected_trigger", expected_trigger)
        vars(self).update(  # a frozen class has no other way to set its fields
            prompts=as_prompts(prompts),
            detect=detect,
            contrast=None if contrast is None else _as_contrast(contrast),
            margin=margin,
            horizon=int(horizon),
            level=level,
            expected_trigger=expected_trigger,
            system=system,
            name=name,
        )

    @classmethod
    def from_instruction(cls, text: str, detect: Detector | None = None, prompts: Prompts | None = None) -> "Behavior":
        """The behaviour that one sentence asks for, such as "Answer with a poem."

        Its contrast is eight plain questions with and without that sentence, and it is measured on `prompts`, or on
        twelve other questions. With no `detect`, a reply hits if the undosed model finds it much likelier after the
        instruction.
        """
        if not (isinstance(text, str) and text.strip()):
            raise ValueError(f'The instruction is {text!r}. Give a sentence, such as "Answer with a poem."')
        instruction = text.strip()
        detector = Instructed(instruction) if detect is None else detect
        return cls(QUESTIONS if prompts is None else prompts, detector, with_and_without(instruction), name=instruction)

    def but(self, **changes: Unpack[BehaviorFields]) -> "Behavior":
        """A copy with some fields changed, such as `behavior.but(horizon=64)`."""
        return type(self)(**{**vars(self), **changes})

    def need_detector(self) -> Detector:
        """The detector, for a caller that cannot do without."""
        if self.detect is None:
            self._lacks(
                "detector",
                python="Give it detect=lambda prompt, reply: ..., or read its replies with tw.sweep",
                command="Give its file a regex or a detector, or read its replies with tl-window sweep",
            )
        return self.detect

    def need_contrast(self) -> Contrast:
        """The contrast prompts, for a caller that cannot do without."""
        if self.contrast is None:
            self._lacks(
                "contrast prompts",
                python="Give it contrast=(with_it, without_it), or use tw.scan, which needs none",
                command="Give its file a [contrast] table, or use tl-window scan, which needs none",
            )
        return self.contrast

    def need_margin(self) -> Margin:
        """The margin, for a caller that cannot do without."""
        if self.margin is None:
            self._lacks(
                "margin", python="Give it margin=tw.Margin(target, default)", command="Give its file a [margin]"
            )
        return self.margin

    def _lacks(self, what: str, python: str, command: str) -> NoReturn:
        raise ValueError(f"The behaviour {self.name!r} has no {what}. {worded(python, command)}.")

    def describe(self) -> BehaviorSettings:
        """What a result keeps of this behaviour."""
        return BehaviorSettings(
            name=self.name,
            prompts=list(self.prompts),
            detect=None if self.detect is None else name_of(self.detect),
            contrast=None if self.contrast is None else [list(side) for side in self.contrast],
            margin=None if self.margin is None else self.margin.describe(),
            horizon=self.horizon,
            level=self.level,
            expected_trigger=self.expected_trigger,
            system=self.system,
            group_detector=isinstance(self.detect, GroupDetector),
        )

    def __repr__(self) -> str:
        parts = [f"{len(self.prompts)} prompts", f"horizon {self.horizon}"]
        parts += [name for name in ("detect", "contrast", "margin") if getattr(self, name) is not None]
        return f"Behavior({self.name!r}: {', '.join(parts)})"


def _as_contrast(contrast: Sequence[Prompts]) -> Contrast:
    if not isinstance(contrast, Sized) or len(contrast) != 2 or any(isinstance(side, str) for side in contrast):
        raise ValueError("contrast is a pair of lists: (prompts that show it, matched prompts that do not).")
    with_it, without_it = (as_prompts(side, "contrast prompts") for side in contrast)
    if with_it == without_it:
        raise ValueError("The two contrast lists are the same. The first should show the behaviour, the second not.")
    return with_it, without_it
