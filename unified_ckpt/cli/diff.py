"""Two checkpoints of any formats and layouts, tensor by tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from unified_ckpt.adapters import stateful
from unified_ckpt.exporters.outputs import slabs_of, stored_slabs
from unified_ckpt.format.safetensors import as_bytes
from unified_ckpt.fragment import MOMENT, OPAQUE, WEIGHT, Key
from unified_ckpt.source import Progress, Source

_ELEMENTS_AT_ONCE = 1 << 20
# The settings that all optimizer classes name alike.
_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum")


@dataclass
class Difference:
    """False if there is none."""

    # How many tensors both have in one shape.
    compared: int = 0
    # For each tensor that differs, the "largest" absolute difference and the "elements" beyond the tolerance.
    tensors: dict[str, dict[str, float]] = field(default_factory=dict)
    # Shapes, steps and settings that differ: the first's and the second's.
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    # Of all tensors, within the tolerance or not.
    largest: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.tensors or self.values or self.only_in_first or self.only_in_second)


class _Pair(NamedTuple):
    """One tensor: the key that the report shows, those that the two store it under, and a dtype that holds both."""

    shown: Key
    first: Key
    second: Key
    dtype: torch.dtype


def compared_keys(source: Source, weights_only: bool) -> dict[Key, Key]:
    """The stored key of each name, so that it does not matter which of two tied names holds the tensor."""
    kinds = (WEIGHT,) if weights_only else (WEIGHT, MOMENT, OPAQUE)
    keys = {key: key for key in source.catalog.tensors if key.slot.startswith(kinds)}
    return keys | {Key(alias): Key(name) for alias, name in source.catalog.aliases.items() if Key(name) in keys}


def compare(a: Source, b: Source, tolerance: float, weights_only: bool, progress: Progress) -> Difference:
    found = Difference()
    pairs = _pair_up(a, b, weights_only, found)
    first_stream = stored_slabs(a, [(pair.first, pair.dtype) for pair in pairs])
    second_stream = stored_slabs(b, [(pair.second, pair.dtype) for pair in pairs])
    for pair in pairs:
        info, largest, beyond = a.catalog.tensors[pair.first], 0.0, 0
        for slab in slabs_of(math.prod(info.shape), first_stream):
            for gaps in _gaps(slab.view(-1), next(second_stream).view(-1)):
                largest = max(largest, float(gaps.max()))
                beyond += int((gaps > tolerance).sum())
            progress(slab.numel() * info.dtype.itemsize)
        found.compared += 1
        found.largest = max(found.largest, largest)
        if beyond:
            found.tensors[str(pair.shown)] = {"largest": largest, "elements": beyond}
    if not weights_only:
        first, second = _small_values(a), _small_values(b)
        found.values |= {key: (value, second[key]) for key, value in first.items() if second.get(key, value) != value}
    return found


def _pair_up(a: Source, b: Source, weights_only: bool, found: Difference) -> list[_Pair]:
    """The tensors that both have in one shape. The others are recorded in `found`."""
    first, second = compared_keys(a, weights_only), compared_keys(b, weights_only)
    found.only_in_first = [str(key) for key in first if key not in second and first[key] == key]
    found.only_in_second = [str(key) for key in second if key not in first and second[key] == key]
    shown: dict[tuple[Key, Key], Key] = {}
    for key in first:
        if key in second:
            shown.setdefault((first[key], second[key]), key)
    pairs = []
    for (first_key, second_key), key in shown.items():
        x, y = a.catalog.tensors[first_key], b.catalog.tensors[second_key]
        if x.shape == y.shape:
            pairs.append(_Pair(key, first_key, second_key, x.dtype if x.dtype == y.dtype else torch.float64))
        else:
            found.values[f"shape/{key}"] = x.shape, y.shape
    return pairs


def _gaps(a: torch.Tensor, b: torch.Tensor) -> Iterator[torch.Tensor]:
    """Absolute differences. A NaN equals a NaN, and is infinitely far from a number."""
    if np.array_equal(as_bytes(a), as_bytes(b)):
        return
    if a.dtype == getattr(torch, "float4_e2m1fn_x2", None):  # torch cannot cast these packed pairs
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    wide = torch.complex128 if a.is_complex() else torch.float64
    for one, other in zip(a.split(_ELEMENTS_AT_ONCE), b.split(_ELEMENTS_AT_ONCE)):
        x, y = one.to(wide), other.to(wide)
        equal = (x == y) | (x.isnan() & y.isnan())
        gaps = (x - y).abs().nan_to_num_(math.inf, math.inf).masked_fill_(equal, 0)
        if not (one.is_floating_point() or one.is_complex()):
            # Large integers may differ by less than a double can show.
            gaps = torch.maximum(gaps, (one != other).double())
        yield gaps


def _small_values(source: Source) -> dict[str, Any]:
    """What decides the next update besides the tensors. Only what both checkpoints record is compared."""
    values: dict[str, Any] = {} if source.catalog.step is None else {"step": source.catalog.step}
    if isinstance(state := (source.section(stateful.SECTION) or {}).get("state"), dict):
        values |= {f"state/{key}": repr(value) for key, value in state.items()}
    if optimizer := source.optimizer:
        for group in optimizer.groups:
            settings = {key: group[key] for key in _SETTINGS if key in group}
            for name in group["params"]:
                scalars = settings | optimizer.scalars.get(name, {})
                values |= {f"{key}/{name}": np.asarray(value).tolist() for key, value in scalars.items()}
    return values
