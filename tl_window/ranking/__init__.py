"""Ways to rank neurons, and the causal test of each ranking."""
