"""Exact k-nearest-neighbor search, classification and regression on data larger than RAM."""
