"""What `tw.` offers is documented and typed."""

import ast
import inspect
import pkgutil
import re

import jaxtyping
import pytest
import torch

import tl_window as tw
from tl_window.core.geometry import alignment

PUBLIC = {
    f"{module.__name__}.{name}": thing
    for module in (tw, tw.plot, tw.behaviors)
    for name in module.__all__
    if not inspect.ismodule(thing := getattr(module, name))
}
PUBLIC |= {f"tl_window.rankers.{name}": ranker for name, ranker in tw.rankers.RANKERS.items()}


def definition(thing):
    """The source of a function or class. A dataclass makes up a docstring and a class may inherit one; this cannot."""
    (node,) = ast.parse(inspect.getsource(inspect.unwrap(thing))).body
    return node


def test_every_public_name_has_a_docstring_in_its_source():
    assert [
        name for name, thing in PUBLIC.items() if len((ast.get_docstring(definition(thing)) or "").split()) < 4
    ] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_public_signatures_say_what_goes_in(name):
    node = definition(PUBLIC[name])
    members = node.body if isinstance(node, ast.ClassDef) else [node]
    annotations = {field.target.id: field.annotation for field in members if isinstance(field, ast.AnnAssign)}
    for function in members:
        if isinstance(function, ast.FunctionDef) and not re.match(r"_(?!_init__)", function.name):
            annotations |= {arg.arg: arg.annotation for arg in function.args.args + function.args.kwonlyargs}
    vague = [arg for arg, kind in annotations.items() if kind and re.search(r"\b(Any|object)\b", ast.unparse(kind))]
    assert set(vague) <= {"model"}  # TransformerLens has no one type for its models


def test_no_module_shares_its_name_with_a_public_function():
    modules = {module.name.rpartition(".")[2] for module in pkgutil.walk_packages(tw.__path__, "tl_window.")}
    assert not modules & {name for name in tw.__all__ if inspect.isfunction(getattr(tw, name))}


def test_shapes_are_enforced_under_pytest():
    with pytest.raises(jaxtyping.TypeCheckError):
        alignment(torch.ones(2, 3), torch.ones(4), centred=False)
