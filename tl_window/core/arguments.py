"""Refuse an argument of the wrong kind, such as a list of prompts in place of a behaviour, by saying how to get one."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import NoneType, UnionType
from typing import ParamSpec, TypeVar, get_args

P = ParamSpec("P")
T = TypeVar("T")


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Check each argument whose annotation has only classes that say `how_to_get` one, and perhaps None."""
    signature = inspect.signature(function)
    expected = {name: _classes(parameter.annotation) for name, parameter in signature.parameters.items()}

    @wraps(function)
    def with_check(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in (dict(zip(expected, args, strict=False)) | kwargs).items():
            if (classes := expected.get(name)) and not isinstance(value, classes):
                raise TypeError(
                    f"{name} must be a {classes[0].__name__}, not a {type(value).__name__}. "
                    f"{getattr(classes[0], 'how_to_get', '')}"
                )
        return function(*args, **kwargs)

    return with_check


def _classes(annotation: type | UnionType) -> tuple[type, ...]:
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return members if all(member is NoneType or hasattr(member, "how_to_get") for member in members) else ()
