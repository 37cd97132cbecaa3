"""With TEST_ON_GPUS=1, forked ranks train on GPUs over NCCL. Ranks share a GPU where there are too few."""

import os
import time

import pytest
import torch

from tests.conftest import ON_GPUS
from tests.support import standin

needs_gpus = pytest.mark.skipif(not ON_GPUS, reason="needs TEST_ON_GPUS=1 and a GPU, or the stand-in")
needs_standin = pytest.mark.skipif(not standin.ACTIVE, reason="asks the stand-in what a GPU does not tell")
_device = torch.device("cpu")


def device():
    """Where this rank trains."""
    return _device


def memory_at_rest(expected=None):
    """The bytes in use on the device. Gloo carries the stand-in's collectives, and lets go of their tensors late.

    Without `expected`, this waits until the count has stopped changing. With it, until the count has fallen that far,
    and then returns that: a count below it only shows that the earlier one was taken too soon.
    """
    counts = [torch.cuda.memory_allocated()]
    while len(counts) < 1000:
        if counts[-10:] == [counts[-1]] * 10 if expected is None else counts[-1] <= expected:
            break
        time.sleep(0.01)
        counts.append(torch.cuda.memory_allocated())
    return max(counts[-1], expected or 0)


def claim(rank, world):
    """Give a new rank its device, and return the backend's name."""
    global _device
    if not ON_GPUS:
        return "gloo"
    count = torch.cuda.device_count()
    _device = torch.device("cuda", rank % count)
    if world > count:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"host{rank}", LOCAL_RANK=str(_device.index))
    torch.cuda.set_device(_device)
    torch.backends.cudnn.deterministic = True
    return "nccl"
