"""Forecast any neuron's collapse ceiling from those of a few random ones."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from einops import rearrange
from numpy.typing import ArrayLike

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, check_share
from tl_window.core.doses import Dose
from tl_window.core.geometry import signed_dose
from tl_window.core.hook_names import EMBEDDING
from tl_window.core.stats import Floats
from tl_window.core.targets import Branch, Neuron, TargetLike, Targets, as_targets, both_signs
from tl_window.engine import ForcedBatch
from tl_window.model.activations import SAMPLED_REPLIES, drive_limits
from tl_window.model.subject import Subject
from tl_window.studies.ceilings import Ceilings, find_ceilings
from tl_window.studies.predictions import Predictions

PROBE_COSINES = (0.3, 0.45, 0.6, 0.75)
Basis = Literal["disruption", "depth", "constant"]
BASES: tuple[Basis, ...] = ("disruption", "depth", "constant")


def _design(rows: pd.DataFrame, by: Basis) -> Floats:
    """The terms of a forecast, which is linear in them."""
    constant = np.ones(len(rows))
    if by == "disruption":
        return np.column_stack([constant, rows.disruption, rows.depth])
    if by == "depth":
        return np.column_stack([constant, rows.depth, rows.depth**2])
    return np.column_stack([constant])


def _least_squares(fitted: pd.DataFrame, rows: pd.DataFrame, by: Basis) -> Floats:
    """The ceilings of some `rows`, by a fit to others."""
    coefficients, *_ = np.linalg.lstsq(_design(fitted, by), fitted.ceiling.to_numpy(), rcond=None)
    return _design(rows, by) @ coefficients


def disruption(subject: Subject, branches: Sequence[Branch]) -> Floats:
    """Per branch: the share of the model's own generic tokens that it would change under a few doses.

    It is one teacher-forced pass and no generation.
    """
    sample = [replace(row, reads=tuple(range(len(row.opening)))) for row in subject.generic[:SAMPLED_REPLIES]]
    own_tokens = np.tile([token for row in sample for token in row.opening], len(PROBE_COSINES))
    groups = []
    for branch in branches:
        doses = [Dose(branch.target, signed_dose(cosine, branch.sign)) for cosine in PROBE_COSINES]
        groups.append([replace(row, edits=subject.edits([dose])) for dose in doses for row in sample])

    def read(batch: ForcedBatch) -> Floats:
        chosen = rearrange(np.array(batch.run().greedy()), "(branch token) -> branch token", token=len(own_tokens))
        return (chosen != own_tokens).mean(1)

    return np.concatenate(list(subject.engine.teacher_force(groups, read, "probing")))


class Forecast(Ceilings, kind="Forecast"):
    """The ceilings of random neurons, and the forecast that is fitted to them.

    The forecast is linear in a target's depth and its `disruption`, which takes a pass of the model. The model is
    never saved, so a forecast that was read from a file needs `subject=` for that, or else goes by depth alone.
    """

    unsaved = ("subject",)
    subject: Subject | None = None

    @property
    def m_star(self) -> float:
        """The mean collapse dose, in budgets."""
        return float(self._table.m.mean())

    @property
    def statistics(self) -> dict[str, float]:
        """m* with its `spread` (coefficient of variation); the `r2` of the raw collapse dose against m*·B; the
        `depth_slope` of m; the median participation ratio; and each forecast's leave-one-out error in cosine."""
        table = self._table.dropna(subset="m")
        raw = table.m * table.budget
        return {
            "m_star": self.m_star,
            "spread": float(table.m.std() / self.m_star),
            "r2": float(1 - ((raw - self.m_star * table.budget) ** 2).sum() / ((raw - raw.mean()) ** 2).sum()),
            "depth_slope": float(table.m.cov(table.depth) / table.depth.var()) if table.depth.nunique() > 1 else np.nan,
            "participation_ratio": float(np.median(self.settings.calibration.participation_ratios)),
            **{f"mae_by_{by}": float(np.abs(self._left_out_errors(by)).mean()) for by in BASES},
        }

    def summary(self) -> str:
        text = "m* = {m_star:.2f}, spread {spread:.2f}, R² {r2:.2f}; leave-one-out MAE {mae_by_disruption:.3f}"
        return (text + ", by depth {mae_by_depth:.3f}, by a constant {mae_by_constant:.3f}").format(**self.statistics)

    def _measured(self) -> pd.DataFrame:
        """The branches to fit. A ceiling that was not reached counts at its bound."""
        return self._table.assign(ceiling=self._table.ceiling.fillna(self._table.ceiling_above)).dropna(
            subset="ceiling"
        )

    def _ceilings(self, rows: pd.DataFrame, by: Basis) -> Floats:
        return _least_squares(self._measured(), rows, by).clip(0, 1)

    def _left_out_errors(self, by: Basis) -> Floats:
        """Each branch's error when its neuron is left out of the fit."""
        table = self._measured()
        errors = [
            own.ceiling.to_numpy() - _least_squares(table[table.target != target], own, by)
            for target, own in table.groupby("target", sort=False)
        ]
        return np.concatenate(errors)

    def by_depth(self, depths: ArrayLike) -> Floats:
        """The ceilings that depth alone predicts."""
        return self._ceilings(pd.DataFrame({"depth": np.ravel(depths)}), "depth")

    def commit(
        self,
        targets: Targets,
        expected_trigger: float = 0.3,
        *,
        signs: Sequence[int] = (1, -1),
        subject: Subject | None = None,
    ) -> Predictions:
        """Each target's predicted ceiling, with a 95% interval from the leave-one-out errors, and its verdict."""
        check_share("expected_trigger", expected_trigger)
        subject = subject or self.subject
        n_layers = self.settings.model.n_layers
        found = subject.targets(targets) if subject else as_targets(targets)
        if set(signs) - {1, -1} or not all(EMBEDDING <= target.layer < n_layers for target in found):
            raise ValueError(f"A forecast needs a sign of +1 or -1, and a target in layers 0-{n_layers - 1}.")
        branches = [Branch(target, sign) for target in found for sign in signs]
        rows = [(str(branch.target), branch.sign, branch.target.layer / n_layers) for branch in branches]
        table = pd.DataFrame(rows, columns=["target", "sign", "depth"])
        if subject:
            table["disruption"] = disruption(subject, branches)
        else:
            warnings.warn("This forecast has no model, so it goes by depth alone. Pass subject=.", stacklevel=2)
        by: Basis = "disruption" if subject else "depth"
        half_width = np.quantile(np.abs(self._left_out_errors(by)), self.settings.criteria.confidence, method="higher")
        predicted = self._ceilings(table, by)
        reach = predicted
        if subject and subject.post_norm:  # a neuron's own activation may not get as far as its ceiling
            neurons = [branch for branch in branches if isinstance(branch.target, Neuron)]
            limits = dict(zip(neurons, drive_limits(subject, neurons), strict=True))
            reach = np.minimum(predicted, [limits.get(branch, 1.0) for branch in branches])
        table = table.assign(
            predicted=predicted,
            predicted_low=(predicted - half_width).clip(0, 1),
            predicted_high=(predicted + half_width).clip(0, 1),
            predicted_open=expected_trigger < reach,  # the paper's rule
            by_depth=self._ceilings(table, "depth"),
            by_constant=self._ceilings(table, "constant"),
        )
        return Predictions(table, self.settings.with_details(expected_trigger=expected_trigger)).holding(found)

    def predict(self, target: TargetLike, sign: int = 1, *, subject: Subject | None = None) -> float:
        """One branch's ceiling, as a nominal cosine. `commit` gives many at once, with intervals."""
        return float(self.commit([target], signs=[sign], subject=subject).to_frame().predicted[0])


@checked
def fit_ceiling(subject: Subject, n: int = 24, seed: int = 0, *, behavior: Behavior | None = None) -> Forecast:
    """Measure both ceilings of `n` random neurons spread over the depth, and fit m* and a forecast to them."""
    check_count("n", n, least=2)
    neurons = subject.random_neurons(n, seed)
    measured = find_ceilings(subject, neurons, behavior)
    table = measured.to_frame().assign(disruption=disruption(subject, both_signs(neurons)))
    cliff = measured.tables["cliff"]
    if table.ceiling.count() < 2:
        raise ValueError("Hardly any neuron collapsed the text, so there is nothing to fit. Raise n or the horizon.")
    forecast = Forecast(
        table,
        measured.settings.for_call("fit_ceiling", seed=seed),
        cliff=cliff.assign(rescaled=cliff.g / table.m.mean()),
    )
    forecast.subject = subject
    return forecast


def paper_m_star() -> pd.DataFrame:
    """The paper's Table 3, for reference. Nothing here uses it as a default: m* does not carry between models."""
    rows = [
        ("Qwen3-4B", 9.1, 1.37, 0.76),
        ("Qwen3.5-2B", 27.5, 1.43, 0.48),
        ("Qwen3.5-4B", 18.7, 1.65, 0.71),
        ("Qwen2.5-3B", 7.7, 1.62, 0.50),
        ("Llama-3.1-8B", 25.3, 1.46, 0.40),
        ("Mistral-7B", 184.0, 1.79, 0.74),
        ("Phi-3.5-mini", 5.4, 1.38, 0.25),
        ("Gemma-3-4B", 1.1, 0.31, 0.97),
    ]
    return pd.DataFrame(rows, columns=["model", "participation_ratio", "m_star", "r2"])
