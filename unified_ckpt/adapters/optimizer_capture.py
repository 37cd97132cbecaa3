"""An optimizer's state as fragments and scalars, by parameter name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash

from unified_ckpt.adapters import optimizer_kinds as kinds
from unified_ckpt.adapters.cuts import Cut, Stepped
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.fragment import MOMENT, OPAQUE, Capture, Fragment, Key, OptimizerInfo, TensorInfo
from unified_ckpt.geometry import Box

Cuts = Mapping[int, Cut]  # by the id of the module's tensor


def names_of(unit: Stepped, cuts: Cuts) -> list[str]:
    return list(dict.fromkeys(name for param in unit.params for name in cuts[id(param)].names))


def cut_name(unit: Stepped) -> str:
    """Equal in two jobs only if this tensor holds the same elements in the same places."""
    if len(unit.runs) == 1 and unit.runs[0].cut == Cut.whole(unit.runs[0].cut.names[0], unit.master.shape):
        run = unit.runs[0]
        if (run.start, run.stop) == (0, run.cut.numel):
            return run.cut.names[0]
    places = [(run.cut, run.start, run.stop, run.offset) for run in unit.runs]
    return "cut-" + xxhash.xxh3_64_hexdigest(repr((tuple(unit.master.shape), places)).encode())


def capture_optimizer(units: Sequence[Stepped], cuts: Cuts, capture: Capture) -> None:
    info = capture.optimizer = OptimizerInfo(kinds.kind_of(units[0].optimizer) if units else "")
    groups: dict[int, dict[str, Any]] = {}
    group_steps: dict[int, int] = {}
    for unit in units:
        if kinds.counts_once_a_group(unit.optimizer) and "step" in unit.state:
            group_steps[id(unit.group)] = max(group_steps.get(id(unit.group), 0), unit.state["step"])
    for unit in units:
        names = names_of(unit, cuts)
        settings = {key: value for key, value in unit.group.items() if key not in ("params", "param_names")}
        groups.setdefault(id(unit.group), {**settings, "params": []})["params"] += names
        state = {slot: value for slot, value in unit.state.items() if value is not None}
        elementwise = {slot: value for slot, value in state.items() if _is_elementwise(unit, slot, value)}
        scalars = {slot: value for slot, value in state.items() if slot not in elementwise}
        if state and (kinds.is_opaque(info.kind) or not all(map(_is_scalar, scalars.values()))):
            _capture_opaque(unit, names, state, capture, info)
            continue
        if "step" in scalars:
            scalars["step"] = group_steps.get(id(unit.group), scalars["step"])
        if scalars:
            info.scalars |= dict.fromkeys(names, scalars)
        for slot, tensor in elementwise.items():
            for part in (part for param in unit.params for part in cuts[id(param)].parts):
                capture.catalog.tensors[Key(part.name, MOMENT + slot)] = TensorInfo(part.shape, tensor.dtype)
            capture.fragments += unit.fragments(tensor, MOMENT + slot, slot)
    # Several tensors may be parts of one name.
    for unit in units[:1]:
        entries: Mapping[Any, Any] = unit.optimizer.state
        info.shared = {key: value for key, value in entries.items() if isinstance(key, str)}
    info.groups = [group | {"params": list(dict.fromkeys(group["params"]))} for group in groups.values()]


def _is_elementwise(unit: Stepped, slot: str, value: Any) -> bool:
    shape = (unit.shelves[slot].numel,) if slot in unit.shelves else unit.master.shape
    return slot != "step" and isinstance(value, torch.Tensor) and value.shape == shape


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float | str)


def _capture_opaque(
    unit: Stepped, names: list[str], state: dict[str, Any], capture: Capture, info: OptimizerInfo
) -> None:
    info.opaque_names |= {name: sorted(state) for name in names}
    if not unit.runs:
        return
    cut = cut_name(unit)
    values = info.opaque_values[cut] = {}
    for slot, value in state.items():
        if not isinstance(value, torch.Tensor) or value.numel() == 1:
            values[slot] = value
        elif type(value) is torch.Tensor:
            key = Key(cut, OPAQUE + slot)
            capture.catalog.tensors[key] = TensorInfo(tuple(value.shape), value.dtype)
            capture.fragments.append(Fragment(key, Box.whole(value.shape), value.detach()))
        else:
            raise UnsupportedError(
                f"Cannot store {slot} of {some(names)}: {info.kind} keeps it as a {type(value).__name__} "
                "that is not shaped like the parameter."
            )
