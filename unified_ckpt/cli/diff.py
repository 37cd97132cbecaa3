"""Two checkpoints of any formats and layouts, tensor by tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from unified_ckpt.exporters.outputs import stored_slabs
from unified_ckpt.format.safetensors import as_bytes
from unified_ckpt.fragment import MOMENT, OPAQUE, WEIGHT, Key
from unified_ckpt.source import Progress, Source

_AT_ONCE = 1 << 20


@dataclass
class Difference:
    compared: int = 0
    # For each tensor that differs, the largest absolute difference and the number of elements beyond the tolerance.
    tensors: dict[str, tuple[float, int]] = field(default_factory=dict)
    # Shapes, steps and settings that differ: the first's and the second's.
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    largest: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.tensors or self.values or self.only_in_first or self.only_in_second)


def keys_of(source: Source, weights_only: bool) -> dict[Key, Key]:
    """The stored key of each name, so that it does not matter which of two tied names holds the tensor."""
    kinds = (WEIGHT,) if weights_only else (WEIGHT, MOMENT, OPAQUE)
    keys = {key: key for key in source.catalog.tensors if key.slot.startswith(kinds)}
    return keys | {Key(alias): Key(name) for alias, name in source.catalog.aliases.items() if Key(name) in keys}


def diff(a: Source, b: Source, tolerance: float, weights_only: bool, progress: Progress | None = None) -> Difference:
    found, first, second = Difference(), keys_of(a, weights_only), keys_of(b, weights_only)
    pairs = {(first[key], second[key]): key for key in reversed(first) if key in second}
    found.only_in_first = [str(key) for key in first if key not in second and first[key] == key]
    found.only_in_second = [str(key) for key in second if key not in first and second[key] == key]
    wanted = []
    for (left, right), key in reversed(pairs.items()):
        x, y = a.catalog.tensors[left], b.catalog.tensors[right]
        if x.shape != y.shape:
            found.values[f"shape/{key}"] = x.shape, y.shape
        else:
            wanted.append((key, left, right, x.dtype if x.dtype == y.dtype else torch.float64, math.prod(x.shape)))
    lefts = stored_slabs(a, [(left, dtype) for _, left, _, dtype, _ in wanted])
    rights = stored_slabs(b, [(right, dtype) for _, _, right, dtype, _ in wanted])
    for key, left, _, _, remaining in wanted:
        largest, count = 0.0, 0
        while remaining:
            one, other = next(lefts).view(-1), next(rights).view(-1)
            remaining -= len(one)
            for gaps in _gaps(one, other):
                largest, count = max(largest, float(gaps.max())), count + int((gaps > tolerance).sum())
            if progress:
                progress(len(one) * a.catalog.tensors[left].dtype.itemsize)
        found.compared, found.largest = found.compared + 1, max(found.largest, largest)
        if count:
            found.tensors[str(key)] = largest, count
    if not weights_only:
        ours, theirs = _small(a), _small(b)
        found.values |= {key: (value, theirs[key]) for key, value in ours.items() if theirs.get(key, value) != value}
    return found


def _gaps(a: torch.Tensor, b: torch.Tensor) -> Any:
    """Absolute differences. A NaN equals a NaN, and is infinitely far from a number."""
    if np.array_equal(as_bytes(a), as_bytes(b)):
        return
    wide = torch.complex128 if a.is_complex() else torch.float64
    for one, other in zip(a.split(_AT_ONCE), b.split(_AT_ONCE)):
        x, y = one.to(wide), other.to(wide)
        gaps = (x - y).abs().nan_to_num_(math.inf, math.inf).masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)
        # Large integers may differ by less than a double can show.
        yield gaps if one.is_floating_point() or one.is_complex() else torch.maximum(gaps, (one != other).double())


def _small(source: Source) -> dict[str, Any]:
    """What decides the next update besides the tensors. Only what both checkpoints record is compared."""
    values: dict[str, Any] = {} if source.catalog.step is None else {"step": source.catalog.step}
    if optimizer := source.optimizer:
        for group in optimizer.groups:
            settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "momentum") if key in group}
            for name in group["params"]:
                scalars = settings | optimizer.scalars.get(name, {})
                values |= {f"{key}/{name}": np.asarray(value).tolist() for key, value in scalars.items()}
    return values
