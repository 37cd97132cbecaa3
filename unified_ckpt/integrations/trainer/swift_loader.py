"""ms-swift's training loader, which shards the data itself.

It cuts the dataset to a multiple of the rank count and then shuffles, so other ranks would get another order.
ms-swift is optional, so its batch sampler is known by its class's name.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from unified_ckpt.integrations.trainer.data import LoaderInfo, RestOfEpoch
from unified_ckpt.integrations.trainer.position import DataPosition


def is_swifts(loader: Any) -> bool:
    kind = type(getattr(loader, "batch_sampler", None))
    return (kind.__module__, kind.__name__) == ("swift.dataloader.shard", "BatchSamplerShard")


class SwiftLoaderInfo(LoaderInfo):
    def __init__(self, loader: Any, batch_size: int, wrapped_later: bool = False) -> None:
        super().__init__(loader, batch_size, wrapped_later)
        self.portable = not wrapped_later
        self.order_layout = (loader.batch_sampler.batch_size, loader.batch_sampler.world_size)
        self.sampler = _EpochOrder(self)

    def epoch_samples(self, micro_total: int, micro_batches: int | None) -> int | None:
        if self.drop_last:
            return super().epoch_samples(micro_total, micro_batches)
        return self.loader.batch_sampler.total_samples * self.loader.batch_sampler.world_size

    def caveat(self, resized: bool) -> str | None:
        return None if self.portable else super().caveat(resized)

    def rest_of_epoch(self, position: DataPosition, order_rng: torch.Tensor) -> Any:
        shard = self.loader.batch_sampler
        rest = RestOfEpoch(self.sampler, position, order_rng, shard.rank, shard.world_size)
        loader = copy.copy(self.loader)
        # A DataLoader refuses to be given another batch sampler in the usual way.
        vars(loader).update(batch_sampler=rest, _iterator=None)
        return _Batches(loader)


class _EpochOrder:
    """The samples of all ranks, in the order that ms-swift gives them under `order_layout`."""

    def __init__(self, info: SwiftLoaderInfo) -> None:
        self.info = info

    def __len__(self) -> int:
        return len(self.info.loader.dataset)

    def __iter__(self) -> Iterator[int]:
        assert self.info.order_layout is not None
        per_device, replicas = self.info.order_layout
        unsharded = copy.copy(self.info.loader.batch_sampler)
        # The ranks of one tensor-parallel group get the same samples, so a group of all ranks gets all of them.
        unsharded.tp_size = dist.get_world_size() if dist.is_initialized() else 1
        unsharded.total_samples = len(self) - len(self) % replicas
        unsharded.batch_size = per_device * replicas
        unsharded.drop_last = False
        return chain.from_iterable(unsharded)


class _Batches:
    """Hides the loader's class. Asked to skip batches in one of its own, ms-swift builds a new one instead."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)
