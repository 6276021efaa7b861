"""The command that a user is likeliest to want next, ready to be pasted."""

import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import typer

import tl_window as tw

MODEL_OPTIONS = ("model", "device", "dtype", "memory")
BEHAVIOR_OPTIONS = ("behavior", "ask", "regex", "prompts", "column", "sheet")
MORE_EFFORT = 4


def next_step(context: typer.Context, result: "tw.Result") -> str:
    """A line of advice and then a command; empty if no command would help."""
    if not isinstance(result, tw.Windows) or result.why_unmeasured:
        return ""
    if not result.controllers:
        return _look_further(context) if context.command.name == "discover" else ""

    best, out = result.ranked().to_frame().iloc[0], context.params["out"]
    stem = re.sub(r"\W+", "-", best.target)
    is_neuron = isinstance(result.target(best.target), tw.Neuron)
    if out is not None and best.coordinate == "nominal":  # any other dose adds no fixed vector
        file = Path(out, f"{stem}.safetensors")
        return _step(f"To export {best.target}'s peak dose", "export", "--run", out, "--out", file)
    if not is_neuron:
        return ""
    if out is None and context.command.name != "sweep":
        options = _as_typed(context, [*MODEL_OPTIONS, *BEHAVIOR_OPTIONS])
        return _step(
            f"For a page of {best.target}'s replies at every dose", "sweep", best.target, *options, "--out", stem
        )
    return _step(
        f"To see what {best.target} normally does", "describe", best.target, *_as_typed(context, MODEL_OPTIONS)
    )


def _look_further(context: typer.Context) -> str:
    options = _as_typed(context, [name for name in context.params if name != "effort"])
    effort = MORE_EFFORT * context.params["effort"]
    return _step("To look at more neurons", "discover", *options, "--effort", f"{effort:g}")


def _as_typed(context: typer.Context, names: Iterable[str]) -> list[object]:
    """Those of some options that differ from their defaults."""
    options = {option.name: option for option in context.command.params}
    words: list[object] = []
    for name in names:
        value, flag = context.params[name], options[name].opts[0]
        if value is None or value == options[name].default:
            continue
        if value is True:
            words.append(flag)
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [flag, each]
    return words


def _step(purpose: str, *words: object) -> str:
    return f"{purpose}:\n  {shlex.join([*_program(), *map(str, words)])}"


def _program() -> list[str]:
    """The command as this user can call it, whose environment may not be activated."""
    called = Path(sys.argv[0])
    if called.name == "__main__.py":
        return [sys.executable, "-m", "tl_window"]
    is_on_path = shutil.which("tl-window") == str(called)
    return [str(called) if called.name == "tl-window" and not is_on_path else "tl-window"]
