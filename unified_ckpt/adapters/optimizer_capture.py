"""An optimizer's state as fragments and scalars, by parameter name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash

from unified_ckpt.adapters import optimizer_kinds as kinds
from unified_ckpt.adapters.sharding import Cut, FlatParameter
from unified_ckpt.conventions import optimizers
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.fragment import MOMENT, OPAQUE, Capture, Fragment, Key, OptimizerInfo, TensorInfo
from unified_ckpt.geometry import Box

Cuts = Mapping[int, Cut]  # by the id of the module's tensor


def names_of(flat_param: FlatParameter, cuts: Cuts) -> list[str]:
    return list(dict.fromkeys(name for param in flat_param.params for name in cuts[id(param)].names))


def cut_name(flat_param: FlatParameter) -> str:
    """Equal in two jobs only if this tensor holds the same elements in the same places."""
    if len(flat_param.runs) == 1 and flat_param.runs[0].cut == Cut.whole(
        flat_param.runs[0].cut.names[0], flat_param.master.shape
    ):
        run = flat_param.runs[0]
        if (run.start, run.stop) == (0, run.cut.numel):
            return run.cut.names[0]
    places = [(run.cut, run.start, run.stop, run.offset) for run in flat_param.runs]
    return "cut-" + xxhash.xxh3_64_hexdigest(repr((tuple(flat_param.master.shape), places)).encode())


def capture_optimizer(flat_params: Sequence[FlatParameter], cuts: Cuts, capture: Capture) -> None:
    info = capture.optimizer = OptimizerInfo(kinds.kind_of(flat_params[0].optimizer) if flat_params else "")
    groups: dict[int, dict[str, Any]] = {}
    group_steps: dict[int, int] = {}
    for flat_param in flat_params:
        if kinds.counts_once_a_group(flat_param.optimizer) and "step" in flat_param.state:
            group_steps[id(flat_param.group)] = max(group_steps.get(id(flat_param.group), 0), flat_param.state["step"])
    for flat_param in flat_params:
        names = names_of(flat_param, cuts)
        settings = {key: value for key, value in flat_param.group.items() if key not in ("params", "param_names")}
        groups.setdefault(id(flat_param.group), {**settings, "params": []})["params"] += names
        state = {slot: value for slot, value in flat_param.state.items() if value is not None}
        elementwise = {slot: value for slot, value in state.items() if _is_elementwise(flat_param, slot, value)}
        scalars = {slot: value for slot, value in state.items() if slot not in elementwise}
        if state and (optimizers.is_opaque(info.kind) or not all(map(_is_scalar, scalars.values()))):
            _capture_opaque(flat_param, names, state, capture, info)
            continue
        if "step" in scalars:
            scalars["step"] = group_steps.get(id(flat_param.group), scalars["step"])
        if scalars:
            info.scalars |= dict.fromkeys(names, scalars)
        for slot, tensor in elementwise.items():
            for part in (part for param in flat_param.params for part in cuts[id(param)].blocks):
                capture.catalog.tensors[Key(part.name, MOMENT + slot)] = TensorInfo(part.shape, tensor.dtype)
            capture.fragments += flat_param.fragments(tensor, MOMENT + slot, slot)
    # Several tensors may be parts of one name.
    for flat_param in flat_params[:1]:
        entries: Mapping[Any, Any] = flat_param.optimizer.state
        info.shared = {key: value for key, value in entries.items() if isinstance(key, str)}
    info.groups = [group | {"params": list(dict.fromkeys(group["params"]))} for group in groups.values()]


def _is_elementwise(flat_param: FlatParameter, slot: str, value: Any) -> bool:
    shape = (flat_param.state_layouts[slot].numel,) if slot in flat_param.state_layouts else flat_param.master.shape
    return slot != "step" and isinstance(value, torch.Tensor) and value.shape == shape


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float | str)


def _capture_opaque(
    flat_param: FlatParameter, names: list[str], state: dict[str, Any], capture: Capture, info: OptimizerInfo
) -> None:
    info.opaque_names |= {name: sorted(state) for name in names}
    if not flat_param.runs:
        return
    cut = cut_name(flat_param)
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
