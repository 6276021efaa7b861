"""Shortcuts for a CPU. None changes a result beyond rounding."""
