"""What goes into one optimizer file."""

from __future__ import annotations

import json
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from unified_ckpt.conventions import packed
from unified_ckpt.errors import MismatchError, OptionError, UnsupportedError, some
from unified_ckpt.exporters.outputs import Output, TensorGroup, safetensors_output
from unified_ckpt.format.torch_file import Streamed, TorchFile
from unified_ckpt.fragment import MOMENT, OPAQUE, PACKED, Catalog, Key, OptimizerInfo

OPTIMIZER_FILE = "optimizer.pt"
Keys = Literal["name", "index"]
_EXACT_IN_FLOAT32 = 1 << 24


def state_by_name(catalog: Catalog, optimizer: OptimizerInfo) -> dict[str, dict[str, Any]]:
    """Each parameter's state, in the groups' order, with a `Key` in place of each stored tensor."""
    moments, opaque = catalog.slots(MOMENT), catalog.slots(OPAQUE)
    state = {}
    for group in optimizer.groups:
        for name in group["params"]:
            values = optimizer.scalars.get(name, {}) | packed.as_data(optimizer.opaque_values.get(name, {}))
            values = {slot: value for slot, value in values.items() if value is not None}
            values |= {slot: Key(name, MOMENT + slot) for slot in moments.get(name, [])}
            stored = {slot: Key(name, OPAQUE + slot) for slot in opaque.get(name, [])}
            values |= {slot: key for slot, key in stored.items() if not key.slot.startswith(PACKED)}
            if values and "step" in group:
                values.setdefault("step", group["step"])
            if values:
                state[name] = values
    return state


def refuse_cut_state(optimizer: OptimizerInfo) -> None:
    cut = [name for name in optimizer.opaque_names if name not in optimizer.opaque_values]
    if cut:
        raise UnsupportedError(
            f"{optimizer.kind} keeps {some(optimizer.opaque_names[cut[0]])} for each shard, not for each element, "
            f"so there is no whole state for {some(cut)}."
        )


def optimizer_output(
    name: str, catalog: Catalog, optimizer: OptimizerInfo | None, *, keys: Keys = "name", masters: bool = False
) -> Output:
    """A torch state dict or, if `name` ends in .safetensors, the same as flat tensors."""
    if keys not in ("name", "index"):
        raise OptionError(f"Bad value {keys!r} for 'keys': expected 'name' or 'index'.")
    if optimizer is None:
        raise MismatchError("There is no optimizer state to write: only weights are held.")
    refuse_cut_state(optimizer)

    labels = {param: param if keys == "name" else index for index, param in enumerate(optimizer.group_of())}
    state = {
        labels[param]: {slot: _state_value(catalog, slot, value) for slot, value in values.items()}
        for param, values in state_by_name(catalog, optimizer).items()
    }
    groups = [
        _without_numpy(group) | {"params": [labels[p] for p in group["params"]], "param_names": list(group["params"])}
        for group in optimizer.groups
    ]
    weights = {label: _master(catalog, Key(p)) for p, label in labels.items() if masters and Key(p) in catalog.tensors}
    shared = _without_numpy(optimizer.shared)
    if name.endswith(".safetensors"):
        return _as_safetensors(name, state, shared, groups, weights)
    content = {"state": state | shared, "param_groups": groups}
    return Output.of_torch_file(name, TorchFile(content | {"masters": weights} if masters else content))


def _state_value(catalog: Catalog, slot: str, value: Any) -> Any:
    if isinstance(value, Key):
        return Streamed(catalog.tensors[value].shape, catalog.tensors[value].dtype, value)
    if type(value) is dict:
        return {name: _state_value(catalog, "", item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_state_value(catalog, "", item) for item in value)
    # torch's optimizers increment `step` in place, so each parameter gets a tensor of its own.
    if slot == "step":
        dtype = torch.float32 if value < _EXACT_IN_FLOAT32 else torch.float64
        return torch.tensor(float(value), dtype=dtype, device="cpu")
    return value.clone() if isinstance(value, torch.Tensor) else _without_numpy(value)


def _master(catalog: Catalog, key: Key) -> Streamed:
    info = catalog.tensors[key]
    widened = info.dtype.is_floating_point and info.dtype.itemsize < 4
    return Streamed(info.shape, torch.float32 if widened else info.dtype, key)


def _without_numpy(value: Any) -> Any:
    """`torch.load` refuses NumPy's types unless it may run code. Python's numbers and tensors hold the same values."""

    def convert(array: np.ndarray | np.generic) -> Any:
        return torch.tensor(array, device="cpu") if array.ndim else array.item()

    return tree_map_only((np.ndarray, np.generic), convert, value)


def _as_safetensors(
    name: str,
    state: dict[Any, dict[str, Any]],
    shared: dict[str, Any],
    groups: list[dict[str, Any]],
    masters: dict[Any, Streamed],
) -> Output:
    values: dict[str, Any] = {f"master/{label}": tensor for label, tensor in masters.items()}
    for label, slots in state.items():
        values |= {f"{slot}/{label}": value for slot, value in slots.items()}
    values |= _flattened("shared", shared)
    tensors = [TensorGroup({entry: _as_tensor(entry, value)}) for entry, value in values.items()]
    settings = json.dumps(groups, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return safetensors_output(name, tensors, {"param_groups": settings})


def _flattened(path: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {path: value}
    return {entry: leaf for key, item in value.items() for entry, leaf in _flattened(f"{path}/{key}", item).items()}


def _as_tensor(entry: str, value: Any) -> Streamed | torch.Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, Streamed | torch.Tensor):
        raise UnsupportedError(f"Safetensors cannot hold {entry}, which is a {type(value).__name__}. Write a .pt file.")
    return value
