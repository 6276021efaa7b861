"""Whole jobs, from a model and a behaviour to a folder of results."""
