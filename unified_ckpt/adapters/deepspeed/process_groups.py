"""The process groups that an engine trains on. Device tensors travel on no others: see `comm.routes`."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from deepspeed.utils.bwc import bwc_tensor_model_parallel_group


def of_engine(engine: Any) -> list[dist.ProcessGroup]:
    # By default this is a clone of the world, with a communicator of its own. None means the world itself.
    groups = [engine.seq_data_parallel_group or dist.group.WORLD]
    if engine.pipeline_parallelism:
        groups.append(engine.grid.get_pipe_parallel_group())
    if engine.mp_world_size > 1:
        groups.append(bwc_tensor_model_parallel_group(engine.mpu))
    if engine.has_moe_layers:
        groups += engine.expert_data_parallel_group.values()
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]
