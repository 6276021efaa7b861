"""Predict, then dose: commit ceilings and verdicts first, and score them afterwards."""

import numpy as np

from tl_window.core.arguments import checked
from tl_window.core.stats import mean_interval
from tl_window.measure.verdicts import ROUNDING, UNDECIDED, Verdict
from tl_window.measure.window_tables import Windows
from tl_window.storage.result import Result
from tl_window.studies.ceilings import Ceilings


class Predictions(Result, kind="Predictions"):
    """A row per target and sign: the `predicted` ceiling, as a cosine, with its interval, and whether the window
    is `predicted_open`. `by_depth` and `by_constant` are the simpler forecasts. Save it before you dose."""

    shown = ("target", "sign", "predicted", "predicted_low", "predicted_high", "predicted_open", "ceiling", "open")

    @checked
    def score(self, measured: Windows | Ceilings) -> "Predictions":
        """The same table beside what `tw.find_windows` or `tw.find_ceilings` measured. See `errors`.

        A forecast is for injection, so a ceiling in measured cosine is given as that of the injection that reaches it.
        """
        found = measured.to_frame()
        if isinstance(measured, Windows):
            found = found.assign(**{edge: measured.edge_in(edge, "nominal") for edge in ("ceiling", "ceiling_above")})
        # A ceiling that was not reached counts at its bound, but only if that is the top of the ladder.
        at_top = found.ceiling_above >= 1 - self.settings.criteria.max_gap - ROUNDING
        found["ceiling"] = found.ceiling.fillna(found.ceiling_above.where(at_top))
        if "verdict" in found:
            found = found[~found.verdict.isin(UNDECIDED)].assign(open=lambda rows: rows.verdict == Verdict.OPEN)
        columns = [column for column in ("target", "sign", "ceiling", "open") if column in found]
        table = self._table.drop(columns=["ceiling", "open"], errors="ignore").merge(
            found[columns], on=["target", "sign"]
        )
        if table.empty:
            raise ValueError("None of the predicted branches was measured. Dose the targets that you committed to.")
        return Predictions(table, self.settings)

    @property
    def errors(self) -> dict[str, float]:
        """The ceiling's mean absolute error, with its BCa interval, in the bulk layers, and for the simpler
        forecasts; the intervals' coverage; and the verdicts that were right, beside the majority baseline."""
        table = self._table
        if "ceiling" not in table:
            raise ValueError("These predictions have not been scored. Call .score(tw.find_windows(...)) first.")
        error = (table.predicted - table.ceiling).abs().dropna()
        low, high = mean_interval(error)
        found = {
            "n": len(error),
            "mae": error.mean(),
            "mae_low": low,
            "mae_high": high,
            "mae_bulk": error[table.depth <= self.settings.criteria.bulk_depth].mean(),
        }
        found |= {
            f"mae_{name}": (table[name] - table.ceiling).abs().mean()
            for name in ("by_depth", "by_constant")
            if name in table
        }
        if "predicted_low" in table:
            found["coverage"] = table.ceiling.between(table.predicted_low, table.predicted_high)[error.index].mean()
        if "open" in table:
            right = (table.predicted_open == table.open).sum()
            majority = table.open.value_counts().max()
            found |= {"verdicts": len(table), "verdicts_right": right, "verdicts_majority": majority}
        return {key: np.asarray(value).item() for key, value in found.items()}

    def summary(self) -> str:
        if "ceiling" not in self._table:
            return f"{len(self)} branches committed, and not yet scored"
        errors = self.errors
        text = "ceiling MAE {mae:.3f} ({mae_low:.3f} to {mae_high:.3f})"
        if "verdicts" in errors:
            text += "; {verdicts_right} of {verdicts} verdicts right, majority baseline {verdicts_majority}"
        return text.format(**errors)
