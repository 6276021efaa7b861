"""Check the shapes in the package's signatures, under pytest only."""

import jaxtyping
from beartype import BeartypeConf, beartype

check = beartype(conf=BeartypeConf(is_pep484_tower=True))
_jaxtyped = jaxtyping.jaxtyped


def _jaxtyped_if_it_has_a_shape(typechecker):
    """Bad input to the other functions must meet the same errors that users get, and mypy checks their types.

    jaxtyping's wrapper alone, on every function, would also take a third of the tests' time.
    """

    def decorate(function):
        has_shape = "jaxtyping." in repr(getattr(function, "__annotations__", {}))
        is_closure = "<locals>" in function.__qualname__  # its check would be compiled anew at every call
        return _jaxtyped(function, typechecker=typechecker) if has_shape and not is_closure else function

    return decorate


def enforce():
    jaxtyping.jaxtyped = _jaxtyped_if_it_has_a_shape  # which the import hook puts on every function
    jaxtyping.install_import_hook("tl_window", "shapes.check")
