"""Finding the training-precision copies that are not their cast masters. An edit in place never reaches a master."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence

import torch

from unified_ckpt.fragment import Fragment
from unified_ckpt.geometry import Box, slabs

# In elements. On a CPU the cast copy then stays in the cache, and on a device it takes little memory.
_COMPARED_ON_HOST = 1 << 18
_COMPARED_ON_DEVICE = 1 << 22
# It makes no temporary, and lets go of the interpreter's lock. Comparing bits also treats NaN as itself.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def edited_names(fragments: Sequence[Fragment]) -> set[str]:
    """Every bit is compared: an edit through `.data` leaves no other trace."""
    edited = set()
    on_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for fragment in fragments:
        name, master, working = fragment.key.name, fragment.data, fragment.working
        if working is None:
            continue
        if master.is_cpu and working.is_cpu:
            pairs = _pairs(master, working, _COMPARED_ON_HOST)
            if any(_memcmp(cast.data_ptr(), live.data_ptr(), live.nbytes) for cast, live in pairs):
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
    pieces: Iterable[tuple[torch.Tensor, torch.Tensor]]
    if master.is_contiguous() and working.is_contiguous():
        pieces = zip(master.view(-1).split(most), working.view(-1).split(most))
    else:
        whole = Box.whole(master.shape)
        pieces = ((master[box.slices(whole)], working[box.slices(whole)]) for box in slabs(whole.size, most))
    for piece, live in pieces:
        # In two steps, or torch would cast an offloaded master on the CPU.
        yield piece.to(live.device).to(live.dtype).contiguous(), live.contiguous()
