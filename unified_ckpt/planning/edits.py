"""Finding the training-precision copies that are not their cast masters. An edit in place never reaches a master."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from unified_ckpt.format.safetensors import as_bytes
from unified_ckpt.fragment import Fragment
from unified_ckpt.geometry import Box, slabs

# In elements. On a CPU the cast copy then stays in the cache, and on a device it takes little memory.
_COMPARED_ON_HOST = 1 << 18
_COMPARED_ON_DEVICE = 1 << 22


def edited_names(fragments: Sequence[Fragment]) -> set[str]:
    """Every bit is compared: an edit through `.data` leaves no other trace."""
    edited = set()
    on_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for fragment in fragments:
        name, master, working = fragment.key.name, fragment.data, fragment.working
        if working is None:
            continue
        if master.is_cpu and working.is_cpu:
            if not all(_same_on_host(*pair) for pair in _pairs(master, working, _COMPARED_ON_HOST)):
                edited.add(name)
            continue
        for cast, live in _pairs(master, working, _COMPARED_ON_DEVICE):
            differs = (cast.view(-1).view(torch.uint8) != live.view(-1).view(torch.uint8)).any()
            on_device.setdefault(differs.device, []).append((name, differs))
    for found in on_device.values():
        # One transfer for each device, since each waits for it.
        flags = torch.stack([differs for _, differs in found]).tolist()
        edited.update(name for (name, _), differs in zip(found, flags) if differs)
    return edited


def _pairs(master: torch.Tensor, working: torch.Tensor, most: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Contiguous pieces of the cast master, each with the same piece of the working copy."""
    whole = Box.whole(master.shape)
    for box in slabs(whole.size, most):
        live = working[box.slices(whole)].contiguous()
        # In two steps, or torch would cast an offloaded master on the CPU.
        yield master[box.slices(whole)].to(live.device).to(live.dtype).contiguous(), live


def _same_on_host(cast: torch.Tensor, live: torch.Tensor) -> bool:
    # Comparing bits treats NaN as itself, and NumPy does it several times faster than torch on a CPU.
    word = np.uint8 if live.nbytes % 8 else np.uint64
    return np.array_equal(np.frombuffer(as_bytes(cast), word), np.frombuffer(as_bytes(live), word))
