"""Plain data and pure functions, which every other package builds on."""

from tl_window.core import stats

__all__ = ["stats"]
