"""The `tl-window` command. It imports the heavy libraries only once there is work to do."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tl_window as tw

if TYPE_CHECKING:
    from tl_window.core.sampling import Sampling

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BEHAVIORS = "operator, language:CODE, framing, json, sort_direction, numbered_list, or a .toml file."

app = typer.Typer(
    help="Find the single neurons that control a behaviour, and the doses at which they do.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Behavior = Annotated[str, typer.Option(help=BEHAVIORS)]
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
    behavior: Annotated[str | None, typer.Option(help=BEHAVIORS, show_default="operator")] = None,
    ask: Annotated[
        str | None, typer.Option(help='In place of --behavior, a sentence such as "Answer with a poem."')
    ] = None,
    regex: Annotated[
        str | None, typer.Option(help="What a reply that follows --ask contains.", show_default="the model judges")
    ] = None,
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
        chosen = _on_prompts(_asked_or_named(ask, regex, behavior), prompts, column, sheet)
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
        chosen = _on_prompts(_named(behavior), prompts, column, sheet)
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
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, replies are sampled and not greedy.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that together have this share.")] = 1,
    samples: Annotated[int, typer.Option(min=1, help="Draws for each prompt and dose.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same draws.")] = 0,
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
        chosen = _on_prompts(_named(behavior), prompts, column, sheet)
        neurons = _neurons(targets)
        sampling = _sampling(temperature, top_p, samples, seed)
        subject = _subject(model, device, dtype, memory)
        swept = tw.sweep(subject, neurons, chosen, g or None, mode=None, controls=3, out=out, **vars(sampling))
        if out and _is_first_process():
            swept.to_csv(out / "sweep.csv")
        has_windows = chosen.detect is not None and swept.to_frame().g.any()
        result = tw.windows(swept) if has_windows else swept
    _show(result, out)


@app.command()
def describe(
    target: Annotated[str, typer.Argument(help="A neuron, such as L22/F999.")],
    model: Model = DEFAULT_MODEL,
    texts: Annotated[
        Path | None, typer.Option(help="A file of prompts to read, of any kind.", show_default="48 varied requests")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column or key of --texts.", show_default="prompt")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of --texts, if several have prompts.")] = None,
    horizon: Annotated[int, typer.Option(min=0, help="Tokens of the model's reply to each text; 0 for none.")] = 32,
    out: Annotated[Path | None, typer.Option(help="A folder for the card and its tables.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Show what a neuron does: its tokens, its strongest contexts, its natural range, and dosed replies."""
    with _plain_errors(None, resumes=False):
        (neuron,) = _neurons([target])
        if texts is None and (column or sheet):
            raise ValueError("--column and --sheet are for a file given as --texts.")
        read = None if texts is None else tw.read_prompts(texts, column, sheet=sheet)
        result = tw.describe(_subject(model, device, dtype, memory), neuron, read, horizon=horizon)
        _show(result, None)
        if out:
            stem = str(neuron).replace("/", "-")
            result.save(out / f"{stem}.parquet")
            result.to_html(out / f"{stem}.html")
            typer.echo(f"The card is {out / stem}.html")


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
def _plain_errors(out: Path | None, resumes: bool = True) -> Iterator[None]:
    """Start up, and end a job that fails with a message in place of a traceback."""
    with _starting_up():
        from tl_window.core.wording import called_from
        from tl_window.storage.processes import launched

    try:
        if launched() and resumes and out is None:
            raise ValueError("Under torchrun, give --out: the processes merge their work there.")
        with called_from("command"):
            yield
    except (ValueError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        advice = "The same command resumes the run." if out else "With --out, a run can be resumed."
        typer.echo(f"Stopped. {advice}" if resumes else "Stopped.", err=True)
        raise typer.Exit(130) from None


def _neurons(names: list[str]) -> "list[tw.Neuron | tw.Direction]":
    from tl_window.core.targets import as_targets

    return as_targets(names)


def _sampling(temperature: float, top_p: float, samples: int, seed: int) -> "Sampling":
    from tl_window.core.sampling import Sampling

    return Sampling.of(temperature, top_p, samples, seed)


def _asked_or_named(ask: str | None, regex: str | None, name_or_file: str | None) -> "tw.Behavior":
    if ask is None:
        if regex is not None:
            raise ValueError("--regex is the detector for --ask. A .toml file has a key of that name.")
        return _named(name_or_file or "operator")
    if name_or_file is not None:
        raise ValueError("--ask and --behavior each say what to look for. Keep one.")
    return tw.Behavior.from_instruction(ask, None if regex is None else tw.behaviors.matching(regex))


def _named(name_or_file: str) -> "tw.Behavior":
    is_file = Path(name_or_file).suffix or Path(name_or_file).is_file()
    return tw.read_behavior(name_or_file) if is_file else tw.behaviors.named(name_or_file)


def _on_prompts(behavior: "tw.Behavior", file: Path | None, column: str | None, sheet: str | None) -> "tw.Behavior":
    if file is None and (column or sheet):
        raise ValueError(
            "--column and --sheet are for a file given as --prompts. A .toml file has keys of those names."
        )
    return behavior if file is None else behavior.but(prompts=tw.read_prompts(file, column, sheet=sheet))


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
