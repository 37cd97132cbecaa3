"""What importers are built from: lazy tensors, safe readers of pickles, and state by name."""
