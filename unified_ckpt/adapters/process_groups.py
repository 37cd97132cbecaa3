"""The process groups that a job trains on. Device tensors travel on no others: see `comm.routes`."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def of_model(model: torch.nn.Module, tensors: Iterable[torch.Tensor], hand_split: bool) -> list[dist.ProcessGroup]:
    """The groups of a model, as it was given with its wrappers: DDP's, and those of its tensors' meshes."""
    if not dist.is_initialized():
        return []
    groups = [module.process_group for module in model.modules() if isinstance(module, DistributedDataParallel)]
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    groups += [group for mesh in meshes for group in mesh.get_all_groups()]
    if groups or hand_split:
        return groups
    # The module was taken out of DDP, or its script averages gradients by hand. Both use the world by default.
    return [dist.group.WORLD] if dist.group.WORLD else []
