"""What each rank says of its tensors, merged into one description of the job."""

from __future__ import annotations

from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.format.safetensors import DTYPE_NAMES
from unified_ckpt.fragment import CUT, OPAQUE, RANK, STATE, Catalog, Key, TensorInfo


def is_personal(key: Key, tensors: dict[Key, TensorInfo]) -> bool:
    """Whole tensors that differ from rank to rank. They travel apart, or no two ranks' long lists would be equal."""
    if key.slot == STATE:
        return True
    of_a_rank = key.slot == RANK or (key.slot.startswith(OPAQUE) and key.name.startswith(CUT))
    return of_a_rank and tensors[key].nbytes > 0


def merge_catalogs(comm: RankGroup, mine: Catalog, *, to_store: bool = True) -> Catalog:
    """All ranks' tensors in one catalog. A job that loads may have frozen ones of any dtype, which were left out."""
    common: list[Any] = []
    personal: list[Any] = []
    for key, (shape, dtype, role, training) in mine.tensors.items():
        if to_store and dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"Cannot store {key}: safetensors has no {dtype}.")
        row = (*key, shape, _dtype_name(dtype), role, training and _dtype_name(training))
        (personal if is_personal(key, mine.tensors) else common).append(row)
    merged = Catalog(step=comm.broadcast(mine.step), world_size=comm.size, layout=mine.layout)
    for name, slot, shape, dtype, role, training in comm.union(common) + comm.union(personal):
        info = TensorInfo(shape, getattr(torch, dtype), role, training and getattr(torch, training))
        known = merged.tensors.setdefault(Key(name, slot), info)
        if (known.shape, known.dtype) != (info.shape, info.dtype):
            raise UnsupportedError(
                f"The ranks disagree on {name}: it is {known.shape} of {known.dtype} on one, "
                f"and {info.shape} of {info.dtype} on another."
            )
    for aliases, omitted, former_names in comm.distinct((mine.aliases, sorted(mine.omitted), mine.former_names))[0]:
        merged.aliases.update(aliases)
        merged.omitted.update(omitted)
        merged.former_names.update(former_names)
    return merged


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
