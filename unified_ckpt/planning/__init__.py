"""Who writes what: the ranks' tensors merged into one plan for a save."""
