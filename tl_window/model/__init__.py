"""A calibrated model, its features, and doses as hooks."""
