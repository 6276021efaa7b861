"""The collapse ceiling: measure it on random neurons, and forecast it for any other."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from tl_window.behaviors.behavior import Behavior
from tl_window.behaviors.questions import QUESTIONS
from tl_window.core.checks import check_count
from tl_window.core.doses import Dose, as_targets
from tl_window.core.geometry import dose_at
from tl_window.core.stats import Floats
from tl_window.measure.experiments import Lab
from tl_window.measure.search import Side, both_signs, search
from tl_window.measure.sweeps import sweeping
from tl_window.measure.verdicts import REASONS, baseline_fault, branches, edges_of
from tl_window.model.subject import Subject
from tl_window.storage.result import Result
from tl_window.studies.predictions import Predictions

PROBE_COSINES = (0.3, 0.45, 0.6, 0.75)
PROBE_REPLIES = 4
# Each forecast is a constant plus multiples of these terms.
TERMS: dict[str, Callable[[pd.DataFrame], list[Any]]] = {
    "disruption": lambda rows: [rows.disruption, rows.depth],
    "depth": lambda rows: [rows.depth, rows.depth**2],
    "constant": lambda rows: [],
}


def _design(rows: pd.DataFrame, by: str) -> Floats:
    return np.column_stack([np.ones(len(rows)), *TERMS[by](rows)])


class Ceilings(Result):
    """A row per target and sign: the `ceiling` as a nominal cosine, and `m`, the same as a dose in budgets.

    `tables["cliff"]` has the share of coherent replies at each dose that was run.
    """

    shown = ("target", "sign", "depth", "budget", "ceiling", "m")

    def summary(self) -> str:
        return f"median ceiling {self._table.ceiling.median():.2f}"


def find_ceilings(subject: Subject, targets: object, behavior: Behavior | None = None) -> Ceilings:
    """Where the text collapses under injection, on a behaviour's prompts or on 12 plain questions."""
    found = subject.targets(targets)
    lab = Lab(subject, behavior.but(detect=None) if behavior else Behavior(QUESTIONS, name="generic"), give_up=True)
    meta = lab.settings("find_ceilings", mode="inject")
    with sweeping(lab, meta) as sweeper:
        if fault := baseline_fault(sweeper.undosed(), 1.0, subject.criteria, detected=False):
            raise ValueError(
                f"No ceiling can be measured. {REASONS[fault]} Pass them as behavior=tw.Behavior(prompts)."
            )
        search(sweeper, both_signs(found))
        swept = sweeper.result(found, meta)
    rows, cliffs = [], []
    for branch in branches(swept):
        name, coherent = {"target": branch.target.target, "sign": branch.sign}, np.nanmean(branch.coherent, 1)
        ceiling = float(edges_of(branch.cosine, np.zeros_like(coherent), coherent, 1.0, subject.criteria)[2])
        above = branch.cosine[-1] if np.isnan(ceiling) else np.nan
        if branch.overflowed(subject.criteria):
            ceiling = above = np.nan
        about = {"depth": branch.target.layer / subject.n_layers, "budget": branch.target.budget}
        rows.append(name | about | {"ceiling": ceiling, "ceiling_above": above, "m": float(dose_at(ceiling))})
        cliffs.append(pd.DataFrame({**name, "g": np.abs(branch.g), "coherent": coherent}))
    return Ceilings(pd.DataFrame(rows), meta, cliff=pd.concat(cliffs))


def disruption(subject: Subject, wanted: Sequence[Side]) -> Floats:
    """Per (target, sign): the share of the model's own generic tokens that it would change under a few doses.

    It is one teacher-forced pass and no generation.
    """
    sample = [replace(row, reads=tuple(range(len(row.opening)))) for row in subject.generic[:PROBE_REPLIES]]
    own = np.array([token for row in sample for token in row.opening] * len(PROBE_COSINES))
    doses = [
        [subject.writes([Dose(target, sign * float(dose_at(c)))]) for c in PROBE_COSINES] for target, sign in wanted
    ]
    groups = [[replace(row, writes=writes) for writes in each for row in sample] for each in doses]

    @torch.no_grad()
    def work(part: slice) -> Floats:
        chosen = subject.engine.forward([row for group in groups[part] for row in group]).greedy()
        return (np.reshape(chosen, (-1, len(own))) != own).mean(1)

    return np.concatenate(list(subject.engine.batches(groups, work, "probing")))


class Forecast(Ceilings):
    """The ceilings of random neurons, and the forecast that is fitted to them.

    The forecast is linear in a target's depth and its `disruption`, which takes a pass of the model. The model is
    never saved, so a forecast that was read from a file needs `subject=` for that, or else goes by depth alone.
    """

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
            "participation_ratio": float(np.median(self.meta["calibration"]["participation_ratios"])),
            **{f"mae_by_{by}": float(np.abs(self._fit(by)[1]).mean()) for by in TERMS},
        }

    def summary(self) -> str:
        text = "m* = {m_star:.2f}, spread {spread:.2f}, R² {r2:.2f}; leave-one-out MAE {mae_by_disruption:.3f}"
        return (text + ", by depth {mae_by_depth:.3f}, by a constant {mae_by_constant:.3f}").format(**self.statistics)

    def _fit(self, by: str) -> tuple[Floats, Floats]:
        """Least-squares coefficients, and each neuron's errors when it is left out of the fit."""
        table = self._table.assign(y=self._table.ceiling.fillna(self._table.ceiling_above)).dropna(subset="y")
        x, y = _design(table, by), table.y.to_numpy()
        left_out = [(table.target == target).to_numpy() for target in table.target.unique()]
        errors = [y[out] - x[out] @ np.linalg.lstsq(x[~out], y[~out], rcond=None)[0] for out in left_out]
        return np.linalg.lstsq(x, y, rcond=None)[0], np.concatenate(errors)

    def _ceilings(self, rows: pd.DataFrame, by: str) -> Floats:
        return (_design(rows, by) @ self._fit(by)[0]).clip(0, 1)

    def by_depth(self, depths: ArrayLike) -> Floats:
        """The ceilings that depth alone predicts."""
        return self._ceilings(pd.DataFrame({"depth": np.ravel(depths)}), "depth")

    def commit(
        self,
        targets: object,
        expected_trigger: float = 0.3,
        *,
        signs: Sequence[int] = (1, -1),
        subject: Subject | None = None,
    ) -> Predictions:
        """Each target's predicted ceiling, with a 95% interval from the leave-one-out errors, and its verdict."""
        subject, layers = subject or self.subject, self.meta["model"]["n_layers"]
        found = subject.targets(targets) if subject else as_targets(targets)
        if set(signs) - {1, -1} or not all(0 <= target.layer < layers for target in found):
            raise ValueError(f"A forecast needs a sign of +1 or -1, and a target in layers 0-{layers - 1}.")
        wanted = [(target, sign) for target in found for sign in signs]
        table = pd.DataFrame(
            [(str(t), sign, t.layer / layers) for t, sign in wanted], columns=["target", "sign", "depth"]
        )
        if subject:
            table["disruption"] = disruption(subject, wanted)
        else:
            warnings.warn("This forecast has no model, so it goes by depth alone. Pass subject=.", stacklevel=2)
        by = "disruption" if subject else "depth"
        half = np.quantile(np.abs(self._fit(by)[1]), self.meta["criteria"]["confidence"], method="higher")
        predicted = self._ceilings(table, by)
        table = table.assign(
            predicted=predicted,
            predicted_low=(predicted - half).clip(0, 1),
            predicted_high=(predicted + half).clip(0, 1),
            predicted_open=expected_trigger < predicted,  # the paper's rule
            **{f"by_{simpler}": self._ceilings(table, simpler) for simpler in ("depth", "constant")},
        )
        return Predictions(table, self.meta | {"expected_trigger": expected_trigger})

    def predict(self, target: object, sign: int = 1, *, subject: Subject | None = None) -> float:
        """One branch's ceiling, as a nominal cosine. `commit` gives many at once, with intervals."""
        return float(self.commit([target], signs=[sign], subject=subject).to_frame().predicted[0])


def fit_ceiling(subject: Subject, n: int = 24, seed: int = 0, *, behavior: Behavior | None = None) -> Forecast:
    """Measure both ceilings of `n` random neurons spread over the depth, and fit m* and a forecast to them."""
    check_count("n", n, least=2)
    neurons = subject.random_neurons(n, seed)
    measured = find_ceilings(subject, neurons, behavior)
    table, cliff = (
        measured.to_frame().assign(disruption=disruption(subject, both_signs(neurons))),
        measured.tables["cliff"],
    )
    if table.ceiling.count() < 2:
        raise ValueError("Hardly any neuron collapsed the text, so there is nothing to fit. Raise n or the horizon.")
    forecast = Forecast(
        table,
        measured.meta | {"call": "fit_ceiling", "seed": seed},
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
