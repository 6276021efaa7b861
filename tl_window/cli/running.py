"""How a command starts, fails and prints."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

import tl_window as tw


def is_first_process() -> bool:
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
def plain_errors(out: Path | None, resumes: bool = True) -> Iterator[None]:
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


def load_subject(model: str, device: str | None, dtype: str | None, gibibytes: float | None) -> "tw.Subject":
    with _starting_up():
        loaded = tw.load(model, device, dtype)
    return tw.calibrate(loaded, memory=None if gibibytes is None else gibibytes * 2**30)


def show(result: "tw.Result", out: Path | None, next_step: str = "") -> None:
    if not is_first_process():
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    typer.echo(repr(result).replace("in .to_frame()", f"in {out}" if out else "written with --out"))
    if out:
        report = out / "report.html"
        typer.echo(f"Results are in {out}" + (f"; open {report} in a browser" if report.exists() else ""))
    if next_step:
        typer.echo(f"\n{next_step}")
