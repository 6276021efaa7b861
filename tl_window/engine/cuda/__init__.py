"""Shortcuts for a CUDA GPU."""
