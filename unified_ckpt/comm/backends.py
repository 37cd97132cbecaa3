"""Which devices and torch.distributed backends can be served."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from unified_ckpt.errors import UnsupportedError

# torch gives these a placeholder for a store.
_WITHOUT_STORE = ("mpi", "fake")


def backends_of(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """A process group's backend for each device type, such as {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def runs_on(device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """Whether the group moves tensors from one such accelerator to another. gloo takes them through the host."""
    return device.type != "cpu" and backends_of(group).get(device.type, "gloo") != "gloo"


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for every stream of the accelerators that hold these tensors."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)


def refused_backend() -> str | None:
    """The job's backend, if it cannot be served. With the switch off, such a job is left to the stock code."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    return next((backend for backend in backends_of().values() if backend in _WITHOUT_STORE), None)


def check_backend() -> None:
    if backend := refused_backend():
        raise UnsupportedError(
            f"Unified checkpoints do not support torch.distributed's {backend!r} backend, which has no store for "
            "the ranks' messages. Use 'nccl' or 'gloo'. Both work under mpirun too."
        )


def check_device(device: torch.device) -> None:
    # A meta tensor is refused by its own name, and only if it is to be saved.
    if device.type in ("cpu", "meta"):
        return
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type != device.type:
        served = "CPUs only" if accelerator is None else f"CPUs and {accelerator.type!r} devices"
        raise UnsupportedError(
            f"Unified checkpoints do not support {device.type!r} devices, which torch.accelerator does not drive. "
            f"In this process they work on {served}. Use the stock checkpoints for this job."
        )
