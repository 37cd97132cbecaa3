"""Smaller checkpoints: which weights lose their masters, and which optimizer state gets which encoding."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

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

# Others may take differences of their state, or keep weights in it. Imported files do not name their class.
_KNOWN = re.compile(
    r"((torch\.optim|deepspeed|apex)\.(\w+\.)*(DeepSpeedCPU|Fused|CPU)?"
    r"([NR]?AdamW?|Lamb|SGD|RMSprop|Adagrad|Lion|Muon(WithAuxAdam)?))?"
)
_KINDS = {
    FIRST_MOMENT: "signed",
    MOMENT + "momentum_buffer": "signed",
    **dict.fromkeys([SECOND_MOMENT, MOMENT + "max_exp_avg_sq", MOMENT + "square_avg", MOMENT + "sum"], "root"),
}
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
    # A pair drops the first moment where the second is zero, and DeepSpeed's CPU Lion keeps a second that it never
    # uses. Imported files name no class, but whatever divides by the second moment has an epsilon.
    divides = all("eps" in group for group in optimizer.groups)
    for name, slots in catalog.slots(MOMENT).items():
        keys = [Key(name, MOMENT + slot) for slot in slots]
        # A rounded second moment could fall under float16's range.
        known = all(k.slot in _KINDS and catalog.tensors[k].dtype in (torch.float32, torch.bfloat16) for k in keys)
        if known and _KNOWN.fullmatch(optimizer.kind):
            chosen |= _encodings(catalog, keys, precision, divides)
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


def _encodings(catalog: Catalog, keys: list[Key], precision: Precision, divides: bool) -> dict[Key, str]:
    if precision == "bf16":
        return {key: precision for key in keys if catalog.tensors[key].dtype != torch.bfloat16}
    pair = [key for key in keys if key.slot in (FIRST_MOMENT, SECOND_MOMENT)]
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
