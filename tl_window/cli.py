"""The `tl-window` command. It imports the heavy libraries only once there is work to do."""

import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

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
Out = Annotated[Path | None, typer.Option(help="A folder for the results. The same command again resumes from it.")]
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
    float | None, typer.Option(help="The most to use beyond the model, in GiB.", show_default="half of what is free")
]


@app.command()
def discover(
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="How many screened neurons to dose.")] = 20,
    layers: Layers = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Screen for a behaviour's neurons, and find their windows."""
    band = _numbers(layers, "--layers")
    _run(
        lambda s, b: tw.discover(s, b, k, layers=band, out=out),
        model,
        behavior,
        ["detect", "contrast"],
        out,
        device,
        dtype,
        memory,
    )


@app.command()
def scan(
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    layers: Layers = None,
    neurons: Annotated[
        str | None, typer.Option(help="Neurons of each layer, such as 0:64.", show_default="all")
    ] = None,
    keep: Annotated[int, typer.Option(min=1, help="How many survivors per layer get their windows.")] = 24,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Dose every neuron of some layers. It needs no contrast prompts."""
    band, indices = _numbers(layers, "--layers"), _numbers(neurons, "--neurons")
    _run(
        lambda s, b: tw.scan(s, b, band, indices, keep=keep, out=out),
        model,
        behavior,
        ["detect"],
        out,
        device,
        dtype,
        memory,
    )


@app.command()
def sweep(
    targets: Annotated[list[str], typer.Argument(help="Neurons, such as L21/F2122.")],
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = "operator",
    g: Annotated[
        list[float] | None,
        typer.Option("--g", "-g", help="A signed dose in budgets; repeat it for more.", show_default="the ladder"),
    ] = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Dose some neurons up the whole ladder, and keep every reply."""

    def job(subject: Any, chosen: Any) -> Any:
        result = tw.sweep(subject, targets, chosen, g or None, None, out=out)
        if out and _speaks():
            result.to_csv(out / "sweep.csv")
        return tw.windows(result) if chosen.detect and any(g or [1]) else result

    _run(job, model, behavior, [], out, device, dtype, memory)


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


def _speaks() -> bool:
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


def _run(
    job: Callable[[Any, Any], Any],
    model: str,
    behavior: str,
    needs: list[str],
    out: Path | None,
    device: str | None,
    dtype: str | None,
    memory: float | None,
) -> None:
    with _starting_up():
        import torch

        from tl_window.storage.processes import launched

    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if launched() and out is None:
            raise ValueError("Under torchrun, give --out: the processes merge their work there.")
        if launched() and device is None and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        is_file = Path(behavior).suffix or Path(behavior).is_file()
        chosen = tw.read_behavior(behavior) if is_file else tw.behaviors.named(behavior)
        for field in needs:
            chosen.need(field)
        with _starting_up():
            loaded = tw.load(model, device, dtype)
        result = job(tw.calibrate(loaded, memory=None if memory is None else memory * 2**30), chosen)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo(
            "Stopped. " + ("The same command resumes the run." if out else "With --out, a run can be resumed."),
            err=True,
        )
        raise typer.Exit(130) from None
    if _speaks():
        typer.echo(repr(result).replace("in .to_frame()", f"in {out}" if out else "are written with --out"))
        if out:
            typer.echo(f"Results are in {out}")
