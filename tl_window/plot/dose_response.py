"""The window figure."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_window.measure.experiments import with_interval
from tl_window.measure.sweeps import Sweep
from tl_window.measure.verdicts import Branch, Verdict, Windows, branches, windows
from tl_window.plot.style import BLUE, COSINE, GREEN, GREY, ORANGE, RED, SHARE, curve, legend, name, panels


def chosen(available: Iterable[str], targets: Any) -> list[str]:
    """The names of the `targets` asked for; by default all that a result has."""
    names = list(dict.fromkeys(available))
    if targets is None:
        return names
    wanted = [
        str(t) for t in (targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets])
    ]
    if missing := [target for target in wanted if target not in names]:
        raise ValueError(f"This result has no target {missing[0]}. It has {', '.join(names[:10])}.")
    return wanted


def window(result: Sweep | Windows, targets: Any = None, *, ax: Axes | None = None) -> Figure:
    """Control and coherence against the signed dose, with 95% intervals and the window shaded; a panel per target."""
    sweep = result if isinstance(result, Sweep) else result.sweep
    detected = sweep.meta["behavior"]["detect"] is not None
    found = result if isinstance(result, Windows) else windows(sweep) if detected else None
    names = chosen((sweep.tables["targets"] if found is None else found.to_frame()).target, targets)
    figure, axes = panels(len(names), ax)
    dosed = [branch for branch in branches(sweep) if branch.target.target in names]
    for target, axis in zip(names, axes, strict=True):
        own = [branch for branch in dosed if branch.target.target == target]
        _curves(axis, own, sweep.meta["criteria"]["confidence"], detected)
        edges = [] if found is None else [row for row in found.to_frame().itertuples() if row.target == target]
        for row in edges:
            _edges(axis, row)
        axis.axhline(sweep.meta["behavior"]["level"], color=GREY, linewidth=0.7, linestyle=":")
        axis.set(xlim=(-1, 1), ylim=(-0.03, 1.05), xticks=[-1, -0.5, 0, 0.5, 1])
        verdicts = ", ".join(
            f"{'+' if row.sign > 0 else '−'}v {row.verdict}" for row in sorted(edges, key=lambda row: row.sign)
        )
        name(axis, f"{target}:  {verdicts}" if verdicts else target, f"{COSINE} ({own[0].coordinate})", SHARE)
    legend(axes, ax is None)
    return figure


def _curves(ax: Axes, own: list[Branch], confidence: float, detected: bool) -> None:
    def shares(outcome: str) -> pd.DataFrame:
        parts = [(b.g, b.sign * b.cosine, getattr(b, outcome)) for b in own]
        rows = [
            pd.DataFrame({"g": g, "x": x, "n": np.isfinite(o).sum(1), "count": np.nansum(o, 1)}) for g, x, o in parts
        ]
        return with_interval(pd.concat(rows).drop_duplicates("g").sort_values("g"), confidence)

    coherent, hit, control = map(shares, ("coherent", "hit", "controlled"))
    curve(ax, coherent.x, coherent, color=BLUE, marker="s", label="coherent")
    if detected:
        ax.plot(hit.x, hit.rate, color=ORANGE, linestyle="--", linewidth=1, label="hit")
        curve(ax, control.x, control, color=ORANGE, marker="o", label="hit and coherent")


def _edges(ax: Axes, row: Any) -> None:
    if row.verdict == Verdict.OPEN:
        ax.axvspan(
            row.sign * row.trigger,
            row.sign * (row.trigger + row.width),
            color=GREEN,
            alpha=0.16,
            linewidth=0,
            label="window",
        )
    for edge, colour, dashes in (("trigger", GREEN, "-"), ("ceiling", RED, "-.")):
        if not np.isnan(at := getattr(row, edge)):
            ax.axvline(row.sign * at, color=colour, linestyle=dashes, linewidth=1.2, label=edge)
            interval = row.sign * np.array([getattr(row, f"{edge}_low"), getattr(row, f"{edge}_high")])
            ax.plot(interval, [1.0, 1.0], color=colour, linewidth=3, clip_on=False, transform=ax.get_xaxis_transform())
