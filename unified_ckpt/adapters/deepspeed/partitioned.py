"""A module that was built under `zero.Init` and has no engine, as a teacher or an average of the weights may be."""

from __future__ import annotations

from typing import Any

import torch

from unified_ckpt.adapters.deepspeed import nvme, zero3
from unified_ckpt.adapters.pytorch import TorchJob
from unified_ckpt.adapters.sharding import Cut, Run
from unified_ckpt.errors import UnsupportedError


class PartitionedJob(TorchJob):
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any, scaler: Any) -> None:
        if optimizer is not None:
            raise UnsupportedError("ZeRO-3 has partitioned this model. Give its engine, not its module and optimizer.")
        super().__init__(model, None, scheduler, scaler)

    def layout(self) -> dict[str, str]:
        return {"backend": "DeepSpeed ZeRO-3"}

    @property
    def shards_parameters(self) -> bool:
        return True

    def cut(self, name: str, tensor: Any) -> Cut:
        return Cut.whole(name, tensor.ds_shape) if zero3.is_sharded(tensor) else super().cut(name, tensor)

    def resident(self, tensor: torch.Tensor) -> tuple[Run, torch.Tensor]:
        if not zero3.is_sharded(tensor):
            return super().resident(tensor)
        return zero3.shard_run(tensor, self.cuts[id(tensor)]), nvme.shard_of(tensor)

    def begin_load(self) -> None:
        # A gathered copy would stay as it was.
        param: Any
        for param in filter(zero3.is_sharded, self.module.parameters()):
            param.partition()
