"""The process groups that an engine trains on. Device tensors travel on no others: see `comm.routes`."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from deepspeed.utils.bwc import bwc_tensor_model_parallel_group


def of_engine(engine: Any) -> list[dist.ProcessGroup]:
    groups = _data_parallel_groups(engine)
    if engine.pipeline_parallelism:
        groups.append(engine.grid.get_pipe_parallel_group())
    if engine.mp_world_size > 1:
        groups.append(bwc_tensor_model_parallel_group(engine.mpu))
    if engine.has_moe_layers:
        groups += engine.expert_data_parallel_group.values()
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]


def _data_parallel_groups(engine: Any) -> list[Any]:
    """By default the engine's own is a clone of the world, which is another communicator than the world's.

    Stages 0 to 2 train on it. Stage 3 trains on its parameters' groups, and after `zero.Init` never uses the clone.
    """
    sharded = (param for param in engine.module.parameters() if hasattr(param, "ds_process_group"))
    groups = dict.fromkeys(param.ds_process_group for param in sharded) or [engine.seq_data_parallel_group]
    # To DeepSpeed, None means the world.
    return [group or dist.group.WORLD for group in groups]
