"""One self-contained page on which to explore a set of windows."""

import base64
import hashlib
import json
from importlib.resources import files

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.settings import Settings
from tl_window.measure.experiments import Experiment
from tl_window.measure.identity import check_same_model
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.model.subject import Subject
from tl_window.plot.dose_response import what_was_measured
from tl_window.plot.pages import render
from tl_window.plot.report_data import report_data
from tl_window.plot.report_readings import Readings, explored, read_by_model
from tl_window.storage.display import readable
from tl_window.storage.files import PathLike, write_atomically

ARGUMENTS = {"discover": ("k", "layers", "effort", "controls"), "scan": ("layers", "neurons", "keep", "probe")}


@checked
def report(result: Windows, path: PathLike, *, subject: Subject | None = None) -> None:
    """Write one HTML file, in which a slider moves through each branch's doses and shows every reply at each.

    With the `subject`, the page also has each controller's card, and says of every hit whether it is on topic.
    Without it, only the hits at a window's peak have been read for that.
    """
    readings = Readings(result.sweep, {})
    if subject is not None:
        measured = result.settings.behavior
        behavior = Behavior(measured.prompts or [], horizon=measured.horizon, system=measured.system)
        experiment = Experiment.of(subject, behavior, "report")
        check_same_model(result.settings, experiment.settings)
        readings = read_by_model(experiment, result)
    write_report(result, readings, path)


def write_report(result: Windows, readings: Readings, path: PathLike) -> None:
    table, branches = result.ranked().to_frame(), explored(result)
    is_open = branches.verdict == Verdict.OPEN
    script = (files("tl_window.plot") / "templates" / "report.js").read_text(encoding="utf-8")
    page = render(
        "report.html",
        behavior=result.settings.behavior.name,
        measured=what_was_measured(result.settings),
        summary=result.summary().rstrip("."),
        funnel=result.funnel,
        opened=_listed(branches[is_open]),
        closed=_listed(branches[~is_open]),
        others=_listed(table.drop(branches.index)),
        reasons={verdict: Verdict(verdict).reason for verdict in table.verdict},
        data=report_data(branches, readings),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        call=_call(result.settings),
        settings=json.dumps(result.meta, indent=1, ensure_ascii=False),
    )
    write_atomically(path, page.encode(errors="replace"))


def _listed(branches: pd.DataFrame) -> pd.DataFrame:
    """One reply could flatter a branch, so the page lists none."""
    return readable(branches[[name for name in Windows.shown if name in branches and name != "sample"]], 100)


def _call(settings: Settings) -> str:
    model = settings.model
    if settings.call in ARGUMENTS:
        given = {key: settings.details.get(key) for key in ARGUMENTS[settings.call]}
        arguments = "".join(f", {key}={value!r}" for key, value in given.items() if value is not None)
        call = f"tw.{settings.call}(subject, behavior{arguments})"
    elif settings.call == "sweep":
        call = "tw.windows(tw.sweep(subject, targets, behavior))"
    else:
        call = "tw.find_windows(subject, targets, behavior)"
    return (
        f"model = tw.load({model.name!r}, dtype={model.dtype!r}, revision={model.revision!r})\n"
        f"subject = tw.calibrate(model, chat={model.chat})\n"
        f"# behavior is {settings.behavior.name!r}; its prompts and thresholds are under Every setting\n{call}"
    )
