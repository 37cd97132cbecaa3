"""Finding the training-precision copies that are not their cast masters. An edit in place never reaches a master."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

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
    scratch: dict[torch.dtype, torch.Tensor] = {}
    on_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for fragment in fragments:
        name, master, working = fragment.key.name, fragment.data, fragment.working
        if working is None:
            continue
        if master.is_cpu and working.is_cpu:
            if working.dtype not in scratch:
                scratch[working.dtype] = torch.empty(_COMPARED_ON_HOST, dtype=working.dtype, device="cpu")
            if _differs_on_host(master, working, scratch[working.dtype]):
                edited.add(name)
            continue
        for piece, live in _pieces(master, working, _COMPARED_ON_DEVICE):
            # In two steps, or torch would cast an offloaded master on the CPU.
            cast = piece.to(live.device).to(live.dtype)
            differs = (cast.view(torch.uint8) != live.view(torch.uint8)).any()
            on_device.setdefault(differs.device, []).append((name, differs))
    for found in on_device.values():
        # One transfer for each device, since each waits for it.
        flags = torch.stack([differs for _, differs in found]).tolist()
        edited.update(name for (name, _), differs in zip(found, flags) if differs)
    return edited


def _differs_on_host(master: torch.Tensor, working: torch.Tensor, scratch: torch.Tensor) -> bool:
    for piece, live in _pieces(master, working, _COMPARED_ON_HOST):
        cast = scratch if piece.numel() == _COMPARED_ON_HOST else scratch[: piece.numel()]
        if _memcmp(cast.copy_(piece).data_ptr(), live.data_ptr(), live.nbytes):
            return True
    return False


def _pieces(master: torch.Tensor, working: torch.Tensor, most: int) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """The same elements of both, as flat and contiguous tensors."""
    if master.is_contiguous() and working.is_contiguous():
        return zip(_flat(master).split(most), _flat(working).split(most))
    whole = Box.whole(master.shape)
    indexes = (box.slices(whole) for box in slabs(whole.size, most))
    return ((_flat(master[index].contiguous()), _flat(working[index].contiguous())) for index in indexes)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # A lone element may have any stride, which `view` to another dtype refuses.
    return tensor.as_strided((tensor.numel(),), (1,))
