"""A small model under DeepSpeed, which needs no download and no compiled op."""

from __future__ import annotations

import logging
import math
from typing import Any

import deepspeed
import torch

from unified_ckpt.selftest.device import Device
from unified_ckpt.selftest.job import Job

# A master weight and two moments, all in fp32.
BYTES_PER_PARAMETER = 12
_LEAST_LAYERS = 4
_MOST_WIDTH = 2048
_BATCH_ROWS = 4


def configure_deepspeed() -> None:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On CPUs DeepSpeed would compile this optional speed-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class _Model(torch.nn.Module):
    def __init__(self, parameters: int) -> None:
        super().__init__()
        # An odd width makes the shards uneven, and puts their bounds in the middle of rows.
        self.width = min(math.isqrt(parameters // _LEAST_LAYERS), _MOST_WIDTH) | 1
        count = round(parameters / self.width**2)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(self.width, self.width) for _ in range(count))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = inputs
        for layer in self.layers:
            hidden = hidden + torch.tanh(layer(hidden)) / len(self.layers)
        return hidden.float().square().mean()


def make_engine(job: Job, device: Device, stage: int, seed: int) -> Any:
    torch.manual_seed(seed)
    model = _Model(job.checkpoint_bytes // BYTES_PER_PARAMETER)
    # The default buckets take gigabytes.
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 2 * model.width**2)
    config = {
        "train_micro_batch_size_per_gpu": _BATCH_ROWS,
        "zero_optimization": {"stage": stage, **buckets},
        "bf16": {"enabled": device.dtype == torch.bfloat16},
        # A sum in bf16 over many ranks would depend on its order too much to compare two layouts.
        "communication_data_type": "fp32",
        "unified_checkpoint": {"timeout": job.timeout},
    }
    # At this rate each step changes the loss by far more than rounding does, at any width.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / model.width)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine: Any, device: Device) -> float:
    """Take one step, and return its loss. Every rank has the same batch, so the run is the same on any number."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(_BATCH_ROWS, engine.module.width, generator=generator)
    loss = engine(inputs.to(device.torch_device, device.dtype))
    engine.backward(loss)
    engine.step()
    device.synchronize()
    return loss.item()


def parameter_count(engine: Any) -> int:
    model = engine.module
    return len(model.layers) * (model.width + 1) * model.width
