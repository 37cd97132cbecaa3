"""The hooks that `enable()` puts into DeepSpeed, Transformers and Accelerate."""
