"""A sweep, branch by branch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.geometry import drive
from tl_window.core.replies import StopReason
from tl_window.core.stats import Floats
from tl_window.measure.outcomes import Outcomes
from tl_window.measure.sweeps import CONTROL_REPLIES, Coordinate, Sweep, coordinate_of
from tl_window.measure.tables import gated

ROUNDING = 1e-9
TOPICALITY = "topicality"  # a column of the replies, if any has been scored for it


@dataclass(frozen=True)
class DoseResponse:
    """What one branch did at each dose `g`, from 0 outward. `rows` are its replies, the undosed ones first,
    and `controls` those of its random controls.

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
    controls: pd.DataFrame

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

    def window_doses(self, level: float, criteria: Criteria) -> list[int]:
        """The doses, up to the ceiling, at which enough prompts were seen hit and coherent."""
        control = self.outcomes.lowest_control()
        return [dose for dose in range(1, self.last_that_counts(criteria) + 1) if control[dose] >= level]

    @cached_property
    def control_rate(self) -> Floats:
        """`[dose]`: the share of the controls' replies that hit, coherent or not; NaN where they were not dosed."""
        if self.controls.empty:
            return np.full(len(self.g), np.nan)
        return self.controls.hit.fillna(False).astype(float).groupby(self.controls.g).mean().reindex(self.g).to_numpy()

    @cached_property
    def share_by_controls(self) -> Floats:
        """`[dose]`: how much of the branch's rise over the undosed model its controls give too."""
        outcomes = self.outcomes
        rise = outcomes.lowest_control() - outcomes.lowest_control()[0]
        return (self.control_rate - outcomes.rate(outcomes.hit)[0]) / np.where(rise > 0, rise, np.nan)

    def is_specific(self, level: float, criteria: Criteria) -> bool:
        """Whether, at some dose of the window, the controls were dosed and fell far short of the branch."""
        shares = self.share_by_controls[self.window_doses(level, criteria)]
        return bool((shares <= criteria.control_share + ROUNDING).any())

    def rows_that_count(self, criteria: Criteria) -> pd.DataFrame:
        """The replies up to the ceiling."""
        return self.rows[self.rows.g.abs() <= abs(self.g[self.last_that_counts(criteria)])]

    def overflowed(self, criteria: Criteria) -> bool:
        """Whether any pass up to the ceiling was not finite."""
        return bool((self.rows_that_count(criteria).stop == StopReason.NON_FINITE).any())


def dose_responses(sweep: Sweep) -> Iterator[DoseResponse]:
    """Each sign on which each target was dosed; both signs of a target that was not dosed at all."""
    table, baseline = gated(sweep.to_frame()), gated(sweep.tables["baseline"])
    if baseline.empty:
        raise ValueError("This sweep has no gated undosed replies. Finish its run, or pass a gate to .rescore.")
    n_prompts = len(sweep.settings.behavior.prompts or [])
    by_target = dict(list(table[table.g != 0].groupby("target", sort=False)))
    no_controls = table.iloc[:0]
    controls = sweep.tables.get(CONTROL_REPLIES, no_controls)
    controls_by_branch = dict(list(controls.groupby([controls.target, np.sign(controls.g)], sort=False)))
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
                coordinate=coordinate_of(target.target, target.mode, sweep.settings),
                g=sign * sizes + 0.0,  # so that dose 0 is not −0
                measured=sign * rows.cosine.groupby(dose).mean().to_numpy(),
                outcomes=outcomes,
                rows=rows,
                controls=controls_by_branch.get((target.target, sign), no_controls),
            )
