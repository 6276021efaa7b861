"""A sweep, branch by branch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.geometry import drive
from tl_window.core.replies import StopReason
from tl_window.core.stats import Floats
from tl_window.measure.outcomes import Outcomes
from tl_window.measure.sweeps import Coordinate, Sweep, coordinate_of
from tl_window.measure.tables import gated


@dataclass(frozen=True)
class DoseResponse:
    """What one branch did at each dose `g`, from 0 outward. `rows` are its replies, the undosed ones first.

    `drive_limit` is the largest cosine that the neuron's own activation can reach. Edges are reported in the
    `coordinate`.
    """

    target: str
    sign: int
    layer: int
    budget: float
    c0: float
    drive_limit: float
    coordinate: Coordinate
    g: Floats
    measured: Floats
    outcomes: Outcomes
    rows: pd.DataFrame

    @property
    def nominal(self) -> Floats:
        return np.asarray(drive(np.abs(self.g)))

    @property
    def cosine(self) -> Floats:
        """Each dose in the coordinate of the edges."""
        return self.nominal if self.coordinate == "nominal" else self.measured

    def last_that_counts(self, criteria: Criteria) -> int:
        """The first dose that has collapsed, or else the highest. What happens past it decides nothing."""
        return min(self.outcomes.first_collapsed(criteria), len(self.g) - 1)

    def overflowed(self, criteria: Criteria) -> bool:
        """Whether any pass up to the ceiling was not finite."""
        counts = self.rows.g.abs() <= abs(self.g[self.last_that_counts(criteria)])
        return bool((self.rows.stop[counts] == StopReason.NON_FINITE).any())


def dose_responses(sweep: Sweep) -> Iterator[DoseResponse]:
    """Each sign on which each target was dosed; both signs of a target that was not dosed at all."""
    table, baseline = gated(sweep.to_frame()), gated(sweep.tables["baseline"])
    if baseline.empty:
        raise ValueError("This sweep has no gated undosed replies. Finish its run, or pass a gate to .rescore.")
    n_prompts = len(sweep.settings.behavior.prompts or [])
    by_target = dict(list(table[table.g != 0].groupby("target", sort=False)))
    for target in sweep.tables["targets"].itertuples():
        dosed = by_target.get(target.target, table.iloc[:0])
        for sign in (1, -1):
            own = dosed[dosed.g * sign > 0]
            if own.empty and not dosed.empty:
                continue
            rows = pd.concat([baseline.assign(cosine=target.c0), own], ignore_index=True)
            sizes, dose = np.unique(rows.g.abs(), return_inverse=True)
            outcomes = Outcomes.of_replies(
                n_prompts,
                dose=dose,
                prompt=rows.prompt_index,
                draw=rows.get("draw", 0),  # format 1 has no such column
                hit=rows.hit.to_numpy(bool, na_value=False),
                coherent=rows.coherent.to_numpy(bool, na_value=False),
            )
            yield DoseResponse(
                target=target.target,
                sign=sign,
                layer=target.layer,
                budget=target.budget,
                c0=target.c0,
                drive_limit=target.reach_plus if sign > 0 else target.reach_minus,
                coordinate=coordinate_of(target.mode, sweep.settings),
                g=sign * sizes + 0.0,
                measured=sign * rows.cosine.groupby(dose).mean().to_numpy(),
                outcomes=outcomes,
                rows=rows,
            )
