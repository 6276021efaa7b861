"""How the fast route packs a batch, so that each distinct state is computed once."""
