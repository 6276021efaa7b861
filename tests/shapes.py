"""Check the shapes in the package's signatures, under pytest only."""

import functools
import inspect
from collections import Counter

import jaxtyping
from beartype import BeartypeConf, beartype

CHECKED_CALLS = 6  # of each function in each test; checking every decode step would take half of the tests' time
calls = Counter()
check = beartype(conf=BeartypeConf(is_pep484_tower=True))
_jaxtyped = jaxtyping.jaxtyped


def _checked_if_it_has_a_shape(function, typechecker):
    """Bad input to the other functions must meet the same errors that users get, and mypy checks their types."""
    has_shape = "jaxtyping." in repr(getattr(function, "__annotations__", {}))
    if not has_shape or "<locals>" in function.__qualname__:  # a closure's check would be compiled at every call
        return function
    checked = _jaxtyped(function, typechecker=typechecker)
    if inspect.isclass(function):
        return checked

    @functools.wraps(function)
    def checked_at_first(*arguments, **options):
        calls[function] += 1
        return (checked if calls[function] <= CHECKED_CALLS else function)(*arguments, **options)

    return checked_at_first


def enforce():
    # The import hook puts jaxtyping.jaxtyped on every function and class.
    jaxtyping.jaxtyped = lambda typechecker: functools.partial(_checked_if_it_has_a_shape, typechecker=typechecker)
    jaxtyping.install_import_hook("tl_window", "shapes.check")
