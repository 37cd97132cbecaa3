"""A worker's device and process group, chosen as DeepSpeed would for a real job."""

from __future__ import annotations

import gc
import math
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from deepspeed import get_accelerator

from unified_ckpt.selftest.job import Job


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    # How many ranks may be using it.
    sharers: int = 1

    @property
    def dtype(self) -> torch.dtype:
        """The precision of training. With bf16 there are master weights to save too."""
        return torch.bfloat16 if get_accelerator().is_bf16_supported() else torch.float32

    def synchronize(self) -> None:
        get_accelerator().synchronize()

    def memory_in_use(self) -> int | None:
        """As the driver counts it: with NCCL's buffers and other processes, but without torch's cache."""
        if self.torch_device.type == "cpu":
            return None
        free, total = torch.get_device_module(self.torch_device).mem_get_info()
        return total - free

    def empty_cache(self) -> None:
        if self.torch_device.type != "cpu":
            gc.collect()
            self.synchronize()
            get_accelerator().empty_cache()

    def describe(self) -> dict[str, str]:
        setup = {"device": "CPU", "backend": dist.get_backend(), "precision": str(self.dtype).removeprefix("torch.")}
        if self.torch_device.type != "cpu":
            name = torch.get_device_module(self.torch_device).get_device_name()
            setup["device"] = name if self.sharers == 1 else f"{name} (shared by {self.sharers} ranks)"
        if setup["backend"] == "nccl":
            setup["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
            setup["runtime"] = str(torch.version.cuda or torch.version.hip)
        return setup


def join(job: Job) -> Device:
    """Take a device, and make the job's ranks torch.distributed's world."""
    accelerator, launch = get_accelerator(), job.launch
    index = launch.local_rank
    device = Device(torch.device("cpu"))
    if accelerator.device_name() != "cpu":
        count = accelerator.device_count()
        index %= count
        device = Device(torch.device(accelerator.device_name(index)), math.ceil(launch.local_size / count))
        accelerator.set_device(index)
    if device.sharers > 1:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"selftest-{launch.rank}"
    # DeepSpeed reads these, and takes LOCAL_RANK for the device's index.
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size), LOCAL_RANK=str(index))
    dist.init_process_group(
        accelerator.communication_backend_name(),
        store=launch.connect(job.prefix, job.timeout) if job.size > 1 else dist.HashStore(),
        rank=job.rank,
        world_size=job.size,
        timeout=timedelta(seconds=job.timeout),
    )
    return device
