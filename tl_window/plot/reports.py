"""One self-contained page for a set of windows."""

import base64
import json
from collections.abc import Iterable
from io import BytesIO

import pandas as pd

from tl_window.core.arguments import checked
from tl_window.core.prompts import text_of
from tl_window.core.settings import Settings
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.plot.dose_response import window
from tl_window.plot.pages import render
from tl_window.plot.style import branch_name
from tl_window.plot.token_views import ladder_rows
from tl_window.storage.files import PathLike, write_atomically
from tl_window.storage.result import readable

ARGUMENTS = {"discover": ("k", "layers", "effort", "controls"), "scan": ("layers", "neurons", "keep", "probe")}


@checked
def report(result: Windows, path: PathLike) -> None:
    """Write the ranked windows, each controller's figure and replies by dose, and the settings, as one HTML file."""
    table = result.ranked().to_frame()
    opened = table[table.verdict == Verdict.OPEN]
    controllers = _by_target(result, opened.target)
    page = render(
        "report.html",
        meta=result.meta,
        summary=result.summary().rstrip("."),
        table=readable(table[[column for column in Windows.shown if column in table]], 100),
        reasons={verdict: Verdict(verdict).reason for verdict in table.verdict},
        sections=[_section(controllers[row.target], row) for _, row in opened.iterrows()],
        call=_call(result.settings),
        settings=json.dumps(result.meta, indent=1, ensure_ascii=False),
    )
    write_atomically(path, page.encode(errors="replace"))


def _by_target(result: Windows, targets: Iterable[str]) -> dict[str, Windows]:
    """Some targets' windows, each on its own, so that no section has to go through the others' replies."""
    tables = result.to_frame(), result.tables["replies"], result.tables["targets"]
    branches, replies, about = (table.groupby("target") for table in tables)
    return {
        name: Windows(
            branches.get_group(name),
            result.settings,
            replies=replies.get_group(name),
            baseline=result.tables["baseline"],
            targets=about.get_group(name),
        )
        for name in targets
    }


def _section(result: Windows, row: pd.Series) -> dict[str, object]:
    image = BytesIO()
    window(result, row.target).savefig(image, format="png", dpi=150)
    replies = ladder_rows(result.sweep, row.target)
    replies = replies[replies.g * row.sign >= 0]
    # A search runs only some prompts at a dose. Show the sample's prompt where it ran, and another elsewhere.
    order = replies.assign(size=replies.g.abs(), other=[prompt != row.sample_prompt for prompt in replies.prompt])
    shown = order.sort_values(["size", "other"], kind="stable").drop_duplicates("g")
    return {
        "title": branch_name(row.target, row.sign),
        "image": base64.b64encode(image.getvalue()).decode(),
        "replies": shown.assign(prompt=list(map(text_of, shown.prompt))).to_dict("records"),
    }


def _call(settings: Settings) -> str:
    model = settings.model
    if settings.call in ARGUMENTS:
        given = {key: settings.details.get(key) for key in ARGUMENTS[settings.call]}
        arguments = "".join(f", {key}={value!r}" for key, value in given.items() if value is not None)
        call = f"tw.{settings.call}(subject, behavior{arguments})"
    else:
        call = "tw.find_windows(subject, targets, behavior)"
    return (
        f"model = tw.load({model.name!r}, dtype={model.dtype!r}, revision={model.revision!r})\n"
        f"subject = tw.calibrate(model, chat={model.chat})\n"
        f"# behavior is {settings.behavior.name!r}; its prompts and thresholds are under Every setting\n{call}"
    )
