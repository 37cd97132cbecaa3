"""Live jobs as fragments."""

import sys
from typing import Any

import torch

from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.pytorch import TorchJob
from unified_ckpt.errors import OptionError


def is_engine(model: object) -> bool:
    # Whoever has an engine has imported DeepSpeed, and the others need not pay for it.
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and isinstance(model, deepspeed.DeepSpeedEngine)


def job_for(
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    *,
    as_of_last_step: bool = False,
) -> Job:
    """The adapter for a model in any wrapper. An engine brings its own optimizer and loss scale.

    With `as_of_last_step`, an engine may be saved in mid-accumulation. Other jobs give no sign of that.
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"Expected a model or a DeepSpeed engine, got a {type(model).__name__}.")
    if is_engine(model):
        from unified_ckpt.adapters.deepspeed import EngineJob

        return EngineJob(model, scheduler, as_of_last_step=as_of_last_step)
    if any(getattr(param, "ds_tensor", None) is not None for param in model.parameters()):
        from unified_ckpt.adapters.deepspeed.partitioned import PartitionedJob

        return PartitionedJob(model, optimizer, scheduler, scaler)
    return TorchJob(model, optimizer, scheduler, scaler)
