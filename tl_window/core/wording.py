"""Errors in the caller's terms: arguments in Python, options on the command line, keys in a behaviour's file."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Caller = Literal["python", "command", "file"]
_caller: ContextVar[Caller] = ContextVar("caller", default="python")


@contextmanager
def called_from(caller: Caller) -> Iterator[None]:
    """Inside, messages are worded for this caller."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def worded(python: str, command: str) -> str:
    """A remedy as someone would type it in Python, or else with the command and its files."""
    return python if _caller.get() == "python" else command


def setting(name: str, value: str) -> str:
    """How the caller gives a setting some text as its value."""
    spellings = {"python": f'{name}="{value}"', "command": f'--{name} "{value}"', "file": f'{name} = "{value}"'}
    return spellings[_caller.get()]
