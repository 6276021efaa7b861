"""The one check of the functions that users bring: how they are called, and what they give back."""

import inspect
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor, nn

# The words by which people name each argument.
USUAL_WORDS = {
    "prompt": r"prompts?|questions?|query|queries|requests?|inputs?|inp|p|q",
    "reply": r"reply|replies|responses?|resp|completions?|answers?|outputs?|out|generations?|generated|r",
    "subject": r"subject",
    "behavior": r"behaviou?r",
}


def check_function(function: object, role: str, *arguments: str, keywords: Sequence[str] = ()) -> None:
    """Refuse, before any long work, a `role` that cannot be called with these `arguments`, in this order."""
    usage = f"A {role} is a function of ({', '.join([*arguments, *keywords])})"
    if not callable(function):
        raise TypeError(f"{usage}, not {function!r:.60}.")
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        raise TypeError(f"{usage}, and this one is async. Wrap its call in asyncio.run.")
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a builtin that publishes no signature
        return
    takes = f"This one takes ({', '.join(signature.parameters)})"
    try:
        bound = signature.bind(*arguments, **dict.fromkeys(keywords))
    except TypeError:
        count = ("one argument", "two arguments")[len(arguments) - 1]
        raise TypeError(f"{usage}, by position: {count}. {takes}.") from None
    given = {name: argument for name, argument in bound.arguments.items() if argument in arguments}
    if len(given) == 2 and _are_swapped(*given, *given.values()):
        raise TypeError(f"{usage}, in that order. {takes}: swap them, or rename them if they are right.")
    for name, argument in given.items():
        is_an_option = all(signature.parameters[name].default is not blank for blank in (None, signature.empty))
        if is_an_option and argument != arguments[0] and not _names(name, argument):
            raise TypeError(f"{usage}. {takes}, so its {name} would be given the {argument}.")


def _names(parameter: str, argument: str) -> bool:
    return any(re.fullmatch(USUAL_WORDS[argument], word) for word in parameter.lower().split("_"))


def _are_swapped(first: str, second: str, first_argument: str, second_argument: str) -> bool:
    """Whether one parameter is named for the other's argument, and neither for its own."""
    if _names(first, first_argument) or _names(second, second_argument):
        return False
    return _names(first, second_argument) or _names(second, first_argument) or (first, second) == ("text", "_")


def as_verdict(answer: object, role: str) -> bool:
    """What a `role` gave, if that is plainly true or false."""
    if isinstance(answer, np.ndarray | np.generic | Tensor) and len(flat := answer.reshape(-1)) == 1:
        answer = flat[0].item()
    if isinstance(answer, int | float) and answer in (0, 1):
        return bool(answer)
    allowed = "True, False, or None for a reply that it cannot read" if role == "detector" else "True or False"
    shown = f"a {type(answer).__name__}" if isinstance(answer, str) else f"{answer!r:.40}"  # text may be a reply's
    if isinstance(answer, re.Match):
        shown = "a regular expression's match"
    raise TypeError(f"The {role} gave {shown}. It must give {allowed}. {_remedy(answer)}".rstrip())


def as_verdict_or_none(answer: object, role: str) -> bool | None:
    """The same where the function may decline to say."""
    is_missing = answer is None or answer is pd.NA or (isinstance(answer, float | np.floating) and np.isnan(answer))
    return None if is_missing else as_verdict(answer, role)


def _remedy(answer: object) -> str:
    if inspect.iscoroutine(answer):
        answer.close()
        return "Wrap the call in asyncio.run."
    if answer is None or type(answer).__name__ == "Match":
        return "Wrap a regular expression's search in bool(), and end every path with a return."
    if isinstance(answer, int | float):
        return "Compare the number with a threshold, as in score > 0.5."
    if isinstance(answer, str):
        return 'Compare the text with what it should be, as in answer == "yes".'
    return ""
