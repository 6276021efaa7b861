"""Figures and token views. A figure needs only a result, and changes no global style."""

from tl_window.plot.dispatch import figure
from tl_window.plot.dose_response import overlay, window
from tl_window.plot.maps import controllers
from tl_window.plot.ranking import geometry, margin, rankers
from tl_window.plot.reports import report
from tl_window.plot.studies import audit, ceiling, drive, rates
from tl_window.plot.time_axis import durations, surface
from tl_window.plot.token_views import tokens

__all__ = [
    "audit",
    "ceiling",
    "controllers",
    "drive",
    "durations",
    "figure",
    "geometry",
    "margin",
    "overlay",
    "rankers",
    "rates",
    "report",
    "surface",
    "tokens",
    "window",
]
