"""Ways to rank features, and the causal test of each ranking."""

from tl_window.ranking import rankers

__all__ = ["rankers"]
