"""Checkpoints of Transformers, PEFT and Accelerate, with the torch formats that they use."""
