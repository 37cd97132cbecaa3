"""Host memory that bytes pass through between a file and an accelerator."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def first_accelerator(devices: Iterable[torch.device]) -> torch.device | None:
    return next(filter(is_accelerator, devices), None)


def host_buffer(nbytes: int, *, pinned: bool) -> torch.Tensor:
    # The device is named because a script may have made an accelerator the default.
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
