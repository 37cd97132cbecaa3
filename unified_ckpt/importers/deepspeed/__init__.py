"""Checkpoints of stock DeepSpeed and of the programs that descend from it."""
