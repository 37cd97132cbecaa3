"""Smaller checkpoints: which weights lose their masters, and which optimizer state gets which encoding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

from unified_ckpt.conventions import optimizers
from unified_ckpt.errors import some
from unified_ckpt.format.codes import MOST
from unified_ckpt.fragment import (
    FIRST_MOMENT,
    MOMENT,
    SECOND_MOMENT,
    WORKING,
    Capture,
    Catalog,
    Key,
    OptimizerInfo,
    Precision,
    TensorInfo,
)
from unified_ckpt.geometry import Box, slabs

_KINDS = {
    **{MOMENT + slot: "signed" for slot in optimizers.SIGNED_SLOTS},
    **{MOMENT + slot: "root" for slot in optimizers.SQUARED_SLOTS},
}
_PAIR = (FIRST_MOMENT, SECOND_MOMENT)
_SCANNED_AT_ONCE = 1 << 22


def without_masters(catalog: Catalog) -> Catalog:
    """The catalog with its weights in training precision. It is lossy only if some had masters."""
    mixed = {name: info for name, info in catalog.weights().items() if info.training_dtype}
    tensors = {key: info for key, info in catalog.tensors.items() if key.slot != WORKING or key.name not in mixed}
    tensors |= {
        Key(name): TensorInfo(info.shape, info.training_dtype or info.dtype, info.role) for name, info in mixed.items()
    }
    return replace(catalog, tensors=tensors, lossy=replace(catalog.lossy, masters=True) if mixed else catalog.lossy)


def drop_masters(capture: Capture) -> None:
    capture.catalog = without_masters(capture.catalog)
    for fragment in capture.fragments:
        if fragment.working is not None and fragment.working.dtype != fragment.data.dtype:
            fragment.data, fragment.working = fragment.working, None


def choose(
    catalog: Catalog,
    optimizer: OptimizerInfo | None,
    precision: Precision,
    unfit: Callable[[Mapping[Key, str]], Iterable[str]],
    warn: Callable[[str], None],
) -> dict[Key, str]:
    """The encoding of each tensor that gets one, which the catalog is then marked with.

    `unfit` gives the names with values that the encodings cannot hold. All their state then stays exact.
    """
    if precision == "exact" or optimizer is None:
        return {}
    chosen: dict[Key, str] = {}
    unknown = list(optimizer.opaque_names)
    divides = _divides(optimizer)
    for name, slots in catalog.slots(MOMENT).items():
        keys = [Key(name, MOMENT + slot) for slot in slots]
        # A rounded second moment could fall under float16's range.
        known = all(k.slot in _KINDS and catalog.tensors[k].dtype in (torch.float32, torch.bfloat16) for k in keys)
        unsure = name not in divides and precision != "bf16" and {Key(name, slot) for slot in _PAIR} <= set(keys)
        if known and not unsure and name not in catalog.by_rank and optimizers.tolerates_rounding(optimizer.kind):
            chosen |= _encodings(catalog, keys, precision, divides.get(name, False))
        else:
            unknown.append(name)
    extreme = dict.fromkeys(unfit(chosen))
    reasons = {
        f"it has no encoding for this state of {optimizer.kind or 'the optimizer'}": unknown,
        f"it cannot hold NaN, infinities, magnitudes over {MOST:.0e} or negative second moments": list(extreme),
    }
    for reason, names in reasons.items():
        if names:
            warn(f"The optimizer state of {some(names)} is stored exactly, not as {precision}: {reason}.")
    chosen = {key: encoding for key, encoding in chosen.items() if key.name not in extreme}
    if chosen:
        catalog.lossy = catalog.lossy.rounded_to(precision)
    return chosen


def _divides(optimizer: OptimizerInfo) -> dict[str, bool]:
    """Whether a parameter's update is its first moment over its second, for those of which that is known.

    Neither guess is safe. Stored apart, Adam's moments can blow up the update. Stored as a pair, Lion's first is lost,
    since DeepSpeed keeps a second of zeros for it.
    """
    if optimizer.kind:
        return dict.fromkeys(optimizer.group_of(), optimizers.divides_moments(optimizer.kind))
    return {name: True for group in optimizer.groups if "eps" in group for name in group["params"]}


def _encodings(catalog: Catalog, keys: list[Key], precision: Precision, divides: bool) -> dict[Key, str]:
    if precision == "bf16":
        return {key: precision for key in keys if catalog.tensors[key].dtype != torch.bfloat16}
    pair = [key for key in keys if key.slot in _PAIR]
    paired = divides and len(pair) == 2 and catalog.tensors[pair[0]] == catalog.tensors[pair[1]]
    return {key: ("adam" if paired and key in pair else _KINDS[key.slot]) + precision[-1] for key in keys}


def out_of_range(parts: Iterable[tuple[Key, torch.Tensor]]) -> list[str]:
    """The names of the parts that no encoding can hold."""
    found: dict[torch.device, list[tuple[Key, tuple[torch.Tensor, ...]]]] = {}
    for key, data in parts:
        whole = Box.whole(data.shape)
        for box in slabs(whole.size, _SCANNED_AT_ONCE):
            found.setdefault(data.device, []).append((key, data[box.slices(whole)].aminmax()))
    names = set()
    for ends in found.values():
        # One transfer for each device, since each waits for it.
        numbers = torch.stack([end.float() for _, pair in ends for end in pair]).view(-1, 2).tolist()
        for (key, _), (low, high) in zip(ends, numbers):
            if not (0 if _KINDS[key.slot] == "root" else -MOST) <= low <= high <= MOST:
                names.add(key.name)
    return sorted(names)
