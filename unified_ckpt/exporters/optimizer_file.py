"""What goes into one optimizer file."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, Literal

import torch

from unified_ckpt.errors import MismatchError, OptionError, UnsupportedError, some
from unified_ckpt.exporters.outputs import Output, Slabs
from unified_ckpt.format import safetensors
from unified_ckpt.format.torch_file import Streamed, TorchFile, Write, contents
from unified_ckpt.fragment import MOMENT, OPAQUE, Catalog, Key, OptimizerInfo

OPTIMIZER_FILE = "optimizer.pt"
Keys = Literal["name", "index"]


def state_by_name(catalog: Catalog, optimizer: OptimizerInfo) -> dict[str, dict[str, Any]]:
    """Each parameter's state, in the groups' order, with a `Key` in place of each stored tensor."""
    moments, opaque = catalog.slots(MOMENT), catalog.slots(OPAQUE)
    state = {}
    for group in optimizer.groups:
        for name in group["params"]:
            values = optimizer.scalars.get(name, {}) | optimizer.opaque_values.get(name, {})
            values |= {slot: Key(name, MOMENT + slot) for slot in moments.get(name, [])}
            values |= {slot: Key(name, OPAQUE + slot) for slot in opaque.get(name, [])}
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

    def stand_in(slot: str, value: Any) -> Any:
        if isinstance(value, Key):
            return Streamed(catalog.tensors[value].shape, catalog.tensors[value].dtype, value)
        # torch's optimizers increment `step` in place, so each parameter gets a tensor of its own.
        if slot == "step":
            return torch.tensor(float(value), dtype=torch.float32 if value < 1 << 24 else torch.float64, device="cpu")
        return value.clone() if isinstance(value, torch.Tensor) else value

    label = {n: n if keys == "name" else index for index, n in enumerate(optimizer.group_of())}
    content: dict[str, Any] = {
        "state": {
            label[n]: {slot: stand_in(slot, value) for slot, value in values.items()}
            for n, values in state_by_name(catalog, optimizer).items()
        },
        "param_groups": [
            {**group, "params": [label[n] for n in group["params"]], "param_names": list(group["params"])}
            for group in optimizer.groups
        ],
    }
    if masters:
        content["masters"] = {
            label[n]: replace(stand_in("", Key(n)), dtype=_master_dtype(catalog, n))
            for n in label
            if Key(n) in catalog.tensors
        }
    if name.endswith(".safetensors"):
        return _as_safetensors(name, content)
    content["state"] |= optimizer.shared
    return Output.of_torch_file(name, TorchFile(content))


def _master_dtype(catalog: Catalog, name: str) -> torch.dtype:
    return torch.promote_types(catalog.tensors[Key(name)].dtype, torch.float32)


def _as_safetensors(name: str, content: dict[str, Any]) -> Output:
    tensors = {f"master/{label}": tensor for label, tensor in content.get("masters", {}).items()}
    for label, values in content["state"].items():
        for slot, value in values.items():
            if not isinstance(value, Streamed | torch.Tensor | int | float):
                raise UnsupportedError(f"Safetensors cannot hold {slot} of {label}. Write a .pt file.")
            number = isinstance(value, int | float)
            tensors[f"{slot}/{label}"] = torch.tensor(value, dtype=torch.float64, device="cpu") if number else value
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    groups = json.dumps(content["param_groups"], default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    listed = [(entry, tuple(tensor.shape), tensor.dtype) for entry, tensor in ordered]
    header = safetensors.header(listed, {"format": "pt", "param_groups": groups})

    def write_all(write: Write, slabs: Slabs) -> None:
        write(header)
        for _, tensor in ordered:
            for data in contents(tensor, slabs):
                write(data)

    wanted = [(tensor.origin, tensor.dtype) for _, tensor in ordered if isinstance(tensor, Streamed)]
    return Output(name, len(header) + sum(tensor.nbytes for _, tensor in ordered), wanted, write_all)
