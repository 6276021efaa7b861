"""The type checker that the tests give jaxtyping."""

from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check(function):
    """Check the functions that have a shape in their signature. Bad input to the others must meet the same errors
    that users get, and mypy checks their types."""
    has_shape = "jaxtyping." in repr(getattr(function, "__annotations__", {}))
    return _check(function) if has_shape else function
