"""Each command, with its arguments."""

from pathlib import Path
from typing import Annotated

import typer

import tl_window as tw
from tl_window.cli.inputs import (
    asked_or_named,
    features_in,
    numbers_in,
    on_prompts,
    peak_dose,
    sampling_of,
    targets_named,
)
from tl_window.cli.next_steps import next_step
from tl_window.cli.options import (
    DEFAULT_MODEL,
    TARGETS,
    AnyModel,
    Ask,
    Behavior,
    Column,
    Device,
    Dtype,
    Layers,
    Memory,
    Model,
    Out,
    Prompts,
    Regex,
    Sae,
    Sheet,
)
from tl_window.cli.running import is_first_process, load_subject, plain_errors, show

app = typer.Typer(
    help="Find the single neurons that control a behaviour, and the doses at which they do.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def discover(
    context: typer.Context,
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = None,
    ask: Ask = None,
    regex: Regex = None,
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="The most neurons that get their windows.")] = 20,
    layers: Layers = None,
    effort: Annotated[
        float, typer.Option(min=0.01, help="Scales how many neurons are probed; 1000 probes them all.")
    ] = 1,
    sae: Sae = None,
    any_model: AnyModel = False,
    prompts: Prompts = None,
    column: Column = None,
    sheet: Sheet = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Find the neurons that control a behaviour, and their windows."""
    band = numbers_in(layers, "--layers")
    with plain_errors(out):
        chosen = on_prompts(asked_or_named(ask, regex, behavior), prompts, column, sheet)
        chosen.need_detector()
        chosen.need_contrast()
        among = features_in(sae, any_model)
        subject = load_subject(model, device, dtype, memory)
        result = tw.discover(subject, chosen, k, layers=band, among=among, effort=effort, out=out)
    show(result, out, next_step(context, result))


@app.command()
def scan(
    context: typer.Context,
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = None,
    ask: Ask = None,
    regex: Regex = None,
    layers: Layers = None,
    neurons: Annotated[
        str | None, typer.Option(help="Neurons of each layer, such as 0:64.", show_default="all")
    ] = None,
    keep: Annotated[int, typer.Option(min=1, help="How many survivors per layer get their windows.")] = 24,
    experts: Annotated[str | None, typer.Option(help="Experts of each layer, such as 3.", show_default="all")] = None,
    sae: Sae = None,
    any_model: AnyModel = False,
    prompts: Prompts = None,
    column: Column = None,
    sheet: Sheet = None,
    out: Out = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Dose every neuron of some layers. It needs no contrast prompts."""
    band, indices = numbers_in(layers, "--layers"), numbers_in(neurons, "--neurons")
    in_experts = numbers_in(experts, "--experts")
    with plain_errors(out):
        chosen = on_prompts(asked_or_named(ask, regex, behavior), prompts, column, sheet)
        chosen.need_detector()
        among = features_in(sae, any_model)
        subject = load_subject(model, device, dtype, memory)
        result = tw.scan(subject, chosen, band, indices, experts=in_experts, among=among, keep=keep, out=out)
    show(result, out, next_step(context, result))


@app.command()
def sweep(
    context: typer.Context,
    targets: Annotated[list[str], typer.Argument(help=f"Targets: {TARGETS}")],
    model: Model = DEFAULT_MODEL,
    behavior: Behavior = None,
    ask: Ask = None,
    regex: Regex = None,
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
    """Dose some neurons or vectors up the whole ladder, and keep every reply."""
    with plain_errors(out):
        chosen = on_prompts(asked_or_named(ask, regex, behavior), prompts, column, sheet)
        found = targets_named(targets)
        sampling = sampling_of(temperature, top_p, samples, seed)
        subject = load_subject(model, device, dtype, memory)
        swept = tw.sweep(subject, found, chosen, g or None, mode=None, controls=3, out=out, **vars(sampling))
        has_windows = swept.settings.behavior.detect is not None and swept.to_frame().g.any()
        result = tw.windows(swept) if has_windows else swept
        if out and is_first_process():
            swept.to_csv(out / "sweep.csv")
            if isinstance(result, tw.Windows):
                tw.plot.report(result, out / "report.html", subject=subject)
    show(result, out, next_step(context, result))


@app.command()
def describe(
    target: Annotated[str, typer.Argument(help=f"The target: {TARGETS}")],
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
    with plain_errors(None, resumes=False):
        (found,) = targets_named([target])
        if texts is None and (column or sheet):
            raise ValueError("--column and --sheet are for a file given as --texts.")
        read = None if texts is None else tw.read_prompts(texts, column, sheet=sheet)
        result = tw.describe(load_subject(model, device, dtype, memory), found, read, horizon=horizon)
        show(result, None)
        if out:
            stem = str(found).replace("/", "-")
            result.save(out / f"{stem}.parquet")
            result.to_html(out / f"{stem}.html")
            typer.echo(f"The card is {out / stem}.html")


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="A .gguf or .safetensors file, or a new folder for a steered checkpoint.")],
    target: Annotated[
        str | None, typer.Argument(help=f"The target: {TARGETS}", show_default="the best controller of --run")
    ] = None,
    g: Annotated[
        float | None, typer.Option("--g", "-g", help="The signed dose in budgets.", show_default="its peak in --run")
    ] = None,
    run: Annotated[Path | None, typer.Option(help="The folder or file of some windows, to take the dose from.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face name, or a folder.", show_default=f"--run's, or {DEFAULT_MODEL}")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    memory: Memory = None,
) -> None:
    """Write a dose as a llama.cpp control vector, a safetensors file, or a checkpoint that is already steered."""
    with plain_errors(None, resumes=False):
        from tl_window.measure.identity import check_same_model

        if run is not None:
            dose, found_on = peak_dose(run, target, g)
            subject = load_subject(model or found_on.model.name, device, dtype or found_on.model.dtype, memory)
            check_same_model(found_on, subject.settings("export"))
        elif target is None or g is None:
            raise ValueError("Say what to export: a target with -g, or the folder of some windows with --run.")
        else:
            dose = tw.Dose(targets_named([target])[0], g)
            subject = load_subject(model or DEFAULT_MODEL, device, dtype, memory)
        tw.export(subject, dose, out)
    typer.echo(f"{dose.target} at g = {dose.g:.3g} is in {out}")
