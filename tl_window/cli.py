"""The `tl-window` command. It imports the heavy libraries only once there is work to do."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import tl_window as tw

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

app = typer.Typer(
    help="Find the single neurons that control a behaviour, and the doses at which they do.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Behavior = Annotated[
    str, typer.Option(help="operator, language:CODE, framing, json, sort_direction, numbered_list, or a .toml file.")
]
Prompts = Annotated[
    Path | None,
    typer.Option(
        help="A text, CSV, JSON, Parquet or Excel file of prompts to measure on.", show_default="the behaviour's"
    ),
]
Column = Annotated[str | None, typer.Option(help="The column or key of --prompts.", show_default="prompt")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of --prompts, if several have prompts.")]
Out = Annotated[
    Path | None, typer.Option(help="A folder for the results. A later command builds on the replies in it.")
]
Layers = Annotated[
    str | None, typer.Option(help="Layers, such as 21, 16:28 (end excluded) or 3,7,9.", show_default="all")
]
Device = Annotated[
    str | None,
    typer.Option(help="cpu, cuda:1, mps, or auto to split the model over GPUs.", show_default="a GPU, if any"),
]
Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16.", show_default="float32 on a CPU, else the model's")
]
Memory = Annotated[
    float | None,
    typer.Option(min=0.001, help="The most to use beyond the model, in GiB.", show_default="half of what is free"),
]


@app.command()
def discover(
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="The most neurons that get their windows.")] = 20,
    layers: Layers = None,
    effort: Annotated[
        float, typer.Option(min=0.01, help="Scales how many neurons are probed; 1000 probes them all.")
    ] = 1,
    prompts: Prompts = None,
    column: Column = None,
    sheet: Sheet = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Find the neurons that control a behaviour, and their windows."""
    band = _numbers(layers, "--layers")
    with _plain_errors(out):
        chosen = _behavior(behavior, prompts, column, sheet)
        chosen.need_detector()
        chosen.need_contrast()
        result = tw.discover(_subject(model, device, dtype, memory), chosen, k, layers=band, effort=effort, out=out)
    _show(result, out)


@app.command()
def scan(
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    layers: Layers = None,
    neurons: Annotated[
        str | None, typer.Option(help="Neurons of each layer, such as 0:64.", show_default="all")
    ] = None,
    keep: Annotated[int, typer.Option(min=1, help="How many survivors per layer get their windows.")] = 24,
    prompts: Prompts = None,
    column: Column = None,
    sheet: Sheet = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Dose every neuron of some layers. It needs no contrast prompts."""
    band, indices = _numbers(layers, "--layers"), _numbers(neurons, "--neurons")
    with _plain_errors(out):
        chosen = _behavior(behavior, prompts, column, sheet)
        chosen.need_detector()
        result = tw.scan(_subject(model, device, dtype, memory), chosen, band, indices, keep=keep, out=out)
    _show(result, out)


@app.command()
def sweep(
    targets: Annotated[list[str], typer.Argument(help="Neurons, such as L21/F2122.")],
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    g: Annotated[
        list[float] | None,
        typer.Option("--g", "-g", help="A signed dose in budgets; repeat it for more.", show_default="the ladder"),
    ] = None,
    prompts: Prompts = None,
    column: Column = None,
    sheet: Sheet = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Dose some neurons up the whole ladder, and keep every reply."""
    with _plain_errors(out):
        chosen = _behavior(behavior, prompts, column, sheet)
        neurons = _neurons(targets)
        swept = tw.sweep(
            _subject(model, device, dtype, memory), neurons, chosen, g or None, mode=None, controls=3, out=out
        )
        if out and _is_first_process():
            swept.to_csv(out / "sweep.csv")
        has_windows = chosen.detect is not None and swept.to_frame().g.any()
        result = tw.windows(swept) if has_windows else swept
    _show(result, out)


def _numbers(text: str | None, option: str) -> list[int] | None:
    if text is None:
        return None
    try:
        spans = [[int(end) for end in part.split(":")] for part in text.split(",")]
        ranges = [range(ends[0], ends[0] + 1) if len(ends) == 1 else range(*ends) for ends in spans]
    except (TypeError, ValueError):
        ranges = []
    if not ranges or not all(0 < len(each) <= 10**6 for each in ranges):
        raise typer.BadParameter(
            f"{text!r} is not a number, a range such as 0:64, or a list of them.", param_hint=option
        )
    return [number for each in ranges for number in each]


def _is_first_process() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _starting_up() -> Iterator[None]:
    """Imports and a model make a million lasting objects. Searching them for garbage takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _plain_errors(out: Path | None) -> Iterator[None]:
    """Start up, and end a job that fails with a message in place of a traceback."""
    with _starting_up():
        from tl_window.core.wording import called_from
        from tl_window.storage.processes import launched

    try:
        if launched() and out is None:
            raise ValueError("Under torchrun, give --out: the processes merge their work there.")
        with called_from("command"):
            yield
    except (ValueError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        advice = "The same command resumes the run." if out else "With --out, a run can be resumed."
        typer.echo(f"Stopped. {advice}", err=True)
        raise typer.Exit(130) from None


def _neurons(names: list[str]) -> "list[tw.Neuron | tw.Direction]":
    from tl_window.core.targets import as_targets

    return as_targets(names)


def _behavior(name_or_file: str, prompts: Path | None, column: str | None, sheet: str | None) -> "tw.Behavior":
    if prompts is None and (column or sheet):
        raise ValueError(
            "--column and --sheet are for a file given as --prompts. A .toml file has keys of those names."
        )
    is_file = Path(name_or_file).suffix or Path(name_or_file).is_file()
    behavior = tw.read_behavior(name_or_file) if is_file else tw.behaviors.named(name_or_file)
    return behavior if prompts is None else behavior.but(prompts=tw.read_prompts(prompts, column, sheet=sheet))


def _subject(model: str, device: str | None, dtype: str | None, gibibytes: float | None) -> "tw.Subject":
    with _starting_up():
        loaded = tw.load(model, device, dtype)
    return tw.calibrate(loaded, memory=None if gibibytes is None else gibibytes * 2**30)


def _show(result: "tw.Result", out: Path | None) -> None:
    if not _is_first_process():
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    typer.echo(repr(result).replace("in .to_frame()", f"in {out}" if out else "are written with --out"))
    if out:
        typer.echo(f"Results are in {out}")
