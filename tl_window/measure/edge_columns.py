"""A branch's edges as a table gives them. An edge that missing replies could move has only its bounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tl_window.core.settings import Settings
from tl_window.core.stats import Floats
from tl_window.measure.edges import Edges, edge_intervals, likely_edges
from tl_window.measure.evidence import Evidence
from tl_window.measure.responses import DoseResponse
from tl_window.measure.verdicts import Verdict, settled_doses


@dataclass(frozen=True)
class EdgeColumns:
    """The `edges` of one branch, and the `bounds` that go with them."""

    response: DoseResponse
    evidence: Evidence
    verdict: Verdict
    settings: Settings

    def edges(self) -> dict[str, float]:
        return _as_columns(self._placed.in_cosine(self.response.cosine))

    def bounds(self) -> dict[str, float]:
        trigger, control_end, ceiling = self.edges().values()
        cleared_doses = self.evidence.hits
        if self.verdict == Verdict.UNDETERMINED:
            cleared_doses = settled_doses(self.response, self.evidence, self.settings.criteria)
        cleared_up_to = self._top_of(cleared_doses)
        control_is_unended = np.isnan(control_end) and not np.isnan(trigger)
        return {
            "trigger_above": np.fmax(ceiling, cleared_up_to) if np.isnan(trigger) else np.nan,
            "control_end_above": cleared_up_to if control_is_unended else np.nan,
            "ceiling_above": self._top_of(self.evidence.coherence) if np.isnan(ceiling) else np.nan,
            "width": max(cleared_up_to - trigger, 0) if control_is_unended else control_end - trigger,
            **self._intervals(),
            **_as_columns(self._placed.in_cosine(self.response.measured), suffix="_measured"),
        }

    @cached_property
    def _likely(self) -> Edges:
        return likely_edges(self.response.outcomes, self.settings.behavior.level, self.settings.criteria)

    @cached_property
    def _placed(self) -> Edges:
        """The edges that can be given, in dose numbers."""
        if self.verdict == Verdict.UNDETERMINED:
            return Edges(*np.full(3, np.nan))

        def if_within(doses: int, edge: Floats) -> Floats:
            return np.where(edge < doses - 1, edge, np.nan)

        trigger, control_end, ceiling = self._likely
        return Edges(trigger, if_within(self.evidence.hits, control_end), if_within(self.evidence.coherence, ceiling))

    def _intervals(self) -> dict[str, float]:
        response, criteria = self.response, self.settings.criteria
        drawn = edge_intervals(response.outcomes, response.cosine, self.settings.behavior.level, criteria)
        known_doses = self.evidence.hits, self.evidence.hits, self.evidence.coherence
        columns: dict[str, float] = {}
        for name, likely, placed, known in zip(Edges._fields, self._likely, self._placed, known_doses, strict=True):
            low, high = drawn[name]
            could_move = known <= response.last_that_counts(criteria) and not likely < known - 1
            if could_move:
                low, high = np.fmin(low, self._top_of(known)), np.nan if np.isnan(placed) else high
            columns |= {f"{name}_low": low, f"{name}_high": high}
        return columns

    def _top_of(self, doses: int) -> float:
        """The highest cosine among the first doses, short of any that has collapsed."""
        coherent_doses = min(doses, self.response.outcomes.first_collapsed(self.settings.criteria))
        return float(np.nanmax(self.response.cosine[:coherent_doses], initial=0))


def _as_columns(edges: Edges, suffix: str = "") -> dict[str, float]:
    return {name + suffix: float(edge) for name, edge in edges._asdict().items()}
