"""Where a write points, relative to the axis on which the behaviour is read out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Dose
from tl_window.core.geometry import signed_dose
from tl_window.core.hook_names import EMBEDDING
from tl_window.core.stats import Floats
from tl_window.core.targets import Target, Targets
from tl_window.engine import Row
from tl_window.measure.search import find_windows
from tl_window.measure.sweeps import Coordinate
from tl_window.measure.verdicts import Verdict
from tl_window.measure.window_tables import Windows
from tl_window.model.peers import peers_of
from tl_window.model.subject import Subject
from tl_window.ranking.contrasts import ContrastRows, contrast_rows, readout_axes
from tl_window.storage.result import Result


class WriteGeometry(Result, kind="WriteGeometry"):
    """A row per target. `on_axis` is the cosine between its write and the readout axis at its own layer, and
    `off_axis` the length of the rest of the unit write; `on_final_axis` uses the last layer's axis. The band
    holds 95% of the layer's neurons, and `percentile` places |on_axis| among them.

    `tables["growth"]` has, per later layer, how far the dose `g` moves the residual along that layer's axis
    (`effect`, where 1 is the whole contrast; `shift`, in the residual's own units). `tables["pairs"]` has the
    cosines between the targets' writes, beside the band for random pairs from the same layers.
    """

    shown = (
        "target",
        "on_axis",
        "off_axis",
        "band_low",
        "band_high",
        "percentile",
        "on_final_axis",
        "g",
        "final_effect",
    )

    def summary(self) -> str:
        inside = self._table.on_axis.between(self._table.band_low, self._table.band_high)
        return f"{inside.sum()} of {len(self)} writes are as far off the readout axis as their layer's others"


def measured_windows(
    subject: Subject, behavior: Behavior, targets: Sequence[Target], given: Windows | None
) -> pd.DataFrame:
    """The targets' branches, open ones first: from `given`, or measured now if there is a detector. `nominal` and
    `measured` are the trigger in each coordinate."""
    if given is None and behavior.detect is not None:
        given = find_windows(subject, targets, behavior)
    columns = ["target", "sign", "verdict", "trigger", "width", "ceiling", "g"]
    if given is None or not len(given):
        return pd.DataFrame(columns=[*columns, "nominal", "measured"])
    ranked = given.ranked()
    return ranked.to_frame()[columns].assign(**{name: ranked.edge_in("trigger", name) for name in get_args(Coordinate)})


def expected_dose(behavior: Behavior, sign: int) -> float:
    """The dose g at the behaviour's expected trigger, or at the top of the ladder if that is lower."""
    return signed_dose(min(behavior.expected_trigger, 0.95), sign)


def _unit_writes(subject: Subject, target: Target) -> Float[Tensor, "neuron d_model"]:
    """The unit writes of the neurons beside a target; random directions stand in where there are none."""
    sizes = subject.engine.sizes
    if peers := peers_of(subject, target):
        writes = subject.engine.writes(*peers).cpu()
    else:
        writes = torch.randn(1024, sizes.d_model, generator=torch.Generator().manual_seed(subject.criteria.seed))
    return normalize(subject.visible(writes), dim=-1)


@checked
def write_geometry(
    subject: Subject, behavior: Behavior, targets: Targets, *, windows: Windows | None = None
) -> WriteGeometry:
    """Split each write into its part on the readout axis and the rest, and follow its effect up the layers.

    The axis is the difference of mean residuals between the contrast sets. Each target is dosed at its window's
    peak; pass `windows` if you have them. Include other behaviours' controllers to get their cosines.
    """
    found = subject.targets(targets)
    sides = contrast_rows(subject, behavior)
    gaps = readout_axes(subject, sides)
    axes = normalize(gaps, dim=-1)
    best = measured_windows(subject, behavior, found, windows).drop_duplicates("target").set_index("target")
    units = {target: normalize(subject.visible(subject.vector(target)), dim=0) for target in found}

    last = subject.n_layers - 1
    rows, growth = [], []
    for target, unit in units.items():
        on_axis = float(unit @ axes[target.layer])
        others = (_unit_writes(subject, target) @ axes[target.layer]).numpy()
        window = best.reindex([str(target)]).iloc[0]
        g = float(window.g) if window.verdict == Verdict.OPEN else expected_dose(behavior, 1 if on_axis >= 0 else -1)
        shifts = (_dose_effect(subject, sides.without_it, subject.dose(target, g)) * axes).sum(-1)
        effects = shifts / gaps.norm(dim=-1)
        growth += [(str(target), n, float(shifts[n]), float(effects[n])) for n in range(target.layer, subject.n_layers)]
        rows.append(
            {
                "target": str(target),
                "layer": target.layer,
                "on_axis": on_axis,
                "off_axis": max(1 - on_axis**2, 0) ** 0.5,
                **_band(others, subject.criteria),
                "percentile": 100 * float(np.mean(np.abs(others) < abs(on_axis) - 1e-6)),
                "on_final_axis": float(unit @ axes[last]),
                "write_norm": subject.norm_at(target.layer) / subject.budget(target),
                "g": g,
                "final_effect": float(effects[last]),
                "trigger": float(window.trigger),
                "control_end": float(window.trigger + window.width),
                "ceiling": float(window.ceiling),
            }
        )
    return WriteGeometry(
        pd.DataFrame(rows),
        subject.settings("write_geometry", behavior),
        growth=pd.DataFrame(growth, columns=["target", "layer", "shift", "effect"]),
        pairs=_pairs(subject, units),
        axes=pd.DataFrame(
            {"layer": range(subject.n_layers), "axis": pd.Series(gaps[:EMBEDDING].tolist(), dtype=object)}
        ),
    ).holding(found)


def _dose_effect(subject: Subject, rows: Sequence[Row], dose: Dose) -> Float[Tensor, "layer d_model"]:
    """The mean change in each layer's residual when the same text is run under a dose."""
    dosed = [replace(row, edits=subject.edits([dose])) for row in rows]
    return readout_axes(subject, ContrastRows(with_it=dosed, without_it=rows))


def _band(cosines: Floats, criteria: Criteria) -> dict[str, float]:
    tail = (1 - criteria.confidence) / 2
    low, high = np.quantile(cosines, [tail, 1 - tail]).tolist()
    return {"band_low": low, "band_high": high}


def _pairs(subject: Subject, units: dict[Target, Tensor]) -> pd.DataFrame:
    rng = np.random.default_rng(subject.criteria.seed)
    firsts, seconds = {}, {}  # two samples of each layer that share no neuron
    for layer, target in sorted({target.layer: target for target in units}.items()):
        writes = _unit_writes(subject, target)
        firsts[layer], seconds[layer] = writes[rng.permutation(len(writes))[:128]].chunk(2)

    @cache
    def band(first_layer: int, second_layer: int) -> dict[str, float]:
        return _band((firsts[first_layer] @ seconds[second_layer].T).numpy(), subject.criteria)

    rows = [
        {"a": str(a), "b": str(b), "cosine": float(units[a] @ units[b]), **band(a.layer, b.layer)}
        for a, b in combinations(units, 2)
    ]
    return pd.DataFrame(rows, columns=["a", "b", "cosine", "band_low", "band_high"])
