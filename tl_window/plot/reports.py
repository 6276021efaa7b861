"""One self-contained page for a set of windows."""

import base64
import json
from io import BytesIO
from typing import Any

import pandas as pd

from tl_window.core.prompts import text_of
from tl_window.measure.verdicts import REASONS, Verdict, Windows
from tl_window.plot.dose_response import window
from tl_window.plot.pages import render
from tl_window.plot.style import branch_name
from tl_window.plot.token_views import with_states
from tl_window.storage.files import PathLike, write_atomically
from tl_window.storage.result import readable

ARGUMENTS = {"discover": ("k", "layers", "controls"), "scan": ("layers", "neurons", "keep", "probe")}


def report(result: Windows, path: PathLike) -> None:
    """Write the ranked windows, each controller's figure and replies by dose, and the settings, as one HTML file."""
    table = result.ranked().to_frame()
    page = render(
        "report.html",
        meta=result.meta,
        summary=result.summary().rstrip("."),
        table=readable(table[[column for column in Windows.shown if column in table]], 100),
        reasons={verdict: REASONS[Verdict(verdict)] for verdict in table.verdict},
        sections=[_section(result, row) for row in table[table.verdict == Verdict.OPEN].itertuples()],
        call=_call(result.meta),
        settings=json.dumps(result.meta, indent=1, ensure_ascii=False),
    )
    write_atomically(path, page.encode(errors="replace"))


def _section(result: Windows, row: Any) -> dict[str, Any]:
    image = BytesIO()
    window(result, row.target).savefig(image, format="png", dpi=150)
    replies, baseline = result.tables["replies"], result.tables["baseline"]
    replies = with_states(pd.concat([baseline, replies[(replies.target == row.target) & (replies.g * row.sign > 0)]]))
    # A search runs only some prompts at a dose. Show the sample's prompt where it ran, and another elsewhere.
    order = replies.assign(size=replies.g.abs(), other=[prompt != row.sample_prompt for prompt in replies.prompt])
    shown = order.sort_values(["size", "other"], kind="stable").drop_duplicates("g")
    return {
        "title": branch_name(row.target, row.sign),
        "image": base64.b64encode(image.getvalue()).decode(),
        "replies": shown.assign(prompt=list(map(text_of, shown.prompt))).to_dict("records"),
    }


def _call(meta: dict[str, Any]) -> str:
    model, call = meta["model"], meta["call"] if meta["call"] in ARGUMENTS else "find_windows"
    arguments = "".join(f", {key}={meta[key]!r}" for key in ARGUMENTS.get(call, ()) if meta[key] is not None)
    return (
        f"model = tw.load({model['name']!r}, dtype={model['dtype']!r}, revision={model['revision']!r})\n"
        f"subject = tw.calibrate(model, chat={model['chat']})\n"
        f"# behavior is {meta['behavior']['name']!r}; its prompts and thresholds are under Every setting\n"
        f"tw.{call}(subject, {'' if call in ARGUMENTS else 'targets, '}behavior{arguments})"
    )
