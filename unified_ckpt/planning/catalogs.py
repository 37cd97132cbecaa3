"""What each rank says of its tensors and its optimizer, merged into one description of the job."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions.optimizers import merge_groups
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.format import small_state
from unified_ckpt.format.safetensors import DTYPE_NAMES
from unified_ckpt.fragment import OPAQUE, STATE, Catalog, Key, OptimizerInfo, TensorInfo


def is_personal(key: Key, tensors: dict[Key, TensorInfo]) -> bool:
    """Whole tensors that differ from rank to rank. They travel apart, or no two ranks' long lists would be equal."""
    return key.slot == STATE or (
        key.slot.startswith(OPAQUE) and Key(key.name) not in tensors and tensors[key].nbytes > 0
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def merge_catalogs(comm: RankGroup, mine: Catalog, *, to_store: bool = True) -> Catalog:
    """All ranks' tensors in one catalog. A job that loads may have frozen ones of any dtype, which were left out."""
    for key, info in mine.tensors.items():
        if to_store and info.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"Cannot store {key}: safetensors has no {info.dtype}.")
    rows: tuple[list[Any], list[Any]] = ([], [])
    for key, (shape, dtype, role, training) in mine.tensors.items():
        rows[is_personal(key, mine.tensors)].append(
            (*key, shape, _dtype_name(dtype), role, training and _dtype_name(training))
        )
    merged = Catalog(step=comm.broadcast(mine.step), world_size=comm.size, layout=mine.layout)
    for name, slot, shape, dtype, role, training in comm.union(rows[0]) + comm.union(rows[1]):
        info = TensorInfo(shape, getattr(torch, dtype), role, training and getattr(torch, training))
        known = merged.tensors.setdefault(Key(name, slot), info)
        if known[:2] != info[:2]:
            raise UnsupportedError(f"The ranks disagree on {name}: it is {known[:2]} on one and {info[:2]} on another.")
    for aliases, omitted in comm.distinct((mine.aliases, sorted(mine.omitted)))[0]:
        merged.aliases.update(aliases)
        merged.omitted.update(omitted)
    return merged


def merge_optimizers(comm: RankGroup, mine: OptimizerInfo | None) -> OptimizerInfo | None:
    def distinct(value: Any) -> list[Any]:
        encoded = comm.distinct(value and small_state.encode(value, "optimizer"))[0]
        return [small_state.decode(data, "The optimizer's state") for data in encoded if data]

    # The values of a rank's own cuts go apart from the lists of names, which are alike on many ranks.
    common = mine and vars(replace(mine, scalars=_pooled(mine.scalars), opaque_values={}))
    parts = [OptimizerInfo(**fields) for fields in distinct(common)]
    if not parts:
        return None
    merged = OptimizerInfo(parts[0].kind, shared=parts[0].shared)
    if any(part.opaque_names for part in parts):
        for own in reversed(distinct(mine and {"opaque_values": mine.opaque_values})):
            merged.opaque_values |= own["opaque_values"]
    for part in parts:
        merged.scalars = part.scalars | merged.scalars
        merged.opaque_names |= part.opaque_names
    numbered = [(number, group) for part in parts for number, group in enumerate(part.groups)]
    number_of = {name: number for number, group in reversed(numbered) for name in group["params"]}
    merged.groups = sorted(merge_groups(numbered), key=lambda group: number_of[group["params"][0]])
    return replace(merged, scalars=_pooled(merged.scalars))


def _pooled(scalars: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """One tensor for each value. A `step` of its own for every parameter would take most of a save's planning."""
    pool: dict[Any, torch.Tensor] = {}

    @cache
    def first(tensor: torch.Tensor) -> torch.Tensor:
        return pool.setdefault((tensor.dtype, tensor.shape, repr(tensor.item())), tensor)

    return {
        name: {slot: first(value) if torch.is_tensor(value) else value for slot, value in values.items()}
        for name, values in scalars.items()
    }
