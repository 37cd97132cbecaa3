"""A job's tensors and optimizer state by name, whichever files they came from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.fragment import MOMENT, OPAQUE, Key, OptimizerInfo, Role
from unified_ckpt.geometry import Shape, slabs
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import fields

Places = dict[str, tuple[int, Shape]]  # each parameter's start in its flat group, and its shape
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# State of Adafactor and the 8-bit optimizers, which can look elementwise and is not.
_OPAQUE_SLOTS = frozenset(["RMS", "variance", "row_var", "state1"])


class Weight(NamedTuple):
    tensor: Lazy
    role: Role = "parameter"
    training_dtype: torch.dtype | None = None


@dataclass
class Named:
    """What one replica of a model held."""

    weights: dict[str, Weight] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    omitted: set[str] = field(default_factory=set)
    extra: dict[str, Any] = field(default_factory=dict)
    # Each group's settings, with its parameters' names under "params". None if there is no optimizer state.
    groups: list[dict[str, Any]] | None = None
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    # State that is not elementwise and was saved for shards, so that only its names are of use.
    cut_state: dict[str, list[str]] = field(default_factory=dict)

    def take_module(self, state_dict: dict[str, Any], role: Role = "parameter") -> None:
        """Entries that are the same memory become aliases of the first."""
        first: dict[Lazy, str] = {}
        for name, value in state_dict.items():
            if name.rpartition(".")[2] == "_extra_state":
                self.extra[name.rpartition(".")[0]] = value
            elif isinstance(value, Lazy) and value.numel and first.setdefault(value, name) != name:
                self.aliases[name] = first[value]
            else:
                self.weights[name] = Weight(value, role)

    def set_master(self, name: str, master: Lazy) -> None:
        working = self.weights.get(name)
        self.weights[name] = Weight(master, "parameter", working.tensor.dtype if working else None)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_opaque(state: dict[str, Any], shape: tuple[int, ...] | None) -> bool:
    """Whether one parameter's state is anything but scalars and tensors of its shape."""
    tensors = [value for value in state.values() if isinstance(value, Lazy) and value.numel != 1]
    others = [value for value in state.values() if not isinstance(value, Lazy | int | float | str | None)]
    return bool(_OPAQUE_SLOTS & state.keys() or others) or any(tensor.shape != shape for tensor in tensors)


def same_values(a: Lazy, b: Lazy) -> bool:
    """Whether `a`, cast to the dtype of `b`, equals it bit for bit."""
    pairs = ((a.region(box).read().to(b.dtype), b.region(box).read()) for box in slabs(a.shape, CHUNK_BYTES // 8))
    return a.shape == b.shape and all(torch.equal(*(x.reshape(-1).view(torch.uint8) for x in pair)) for pair in pairs)


def same_start(a: Lazy, b: Lazy, most: int = 4096) -> bool:
    """The same of their first elements."""
    count = min(a.numel, most)
    return a.shape == b.shape and same_values(a.flat().narrow(0, 0, count), b.flat().narrow(0, 0, count))


def precision(dtype: torch.dtype) -> dict[str, str]:
    """The entry of a layout that names the training precision."""
    name = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}.get(dtype)
    return {"precision": name} if name else {}


def publish(source: Imported, named: Named) -> None:
    """Make `named` the source's tensors and optimizer, in place of any that it had."""
    catalog = source.catalog
    source.tensors.clear()
    catalog.tensors.clear()
    source.sections.pop("optimizer", None)
    for name, weight in named.weights.items():
        source.add(Key(unwrapped(name)), *weight)
    catalog.omitted = set(map(unwrapped, named.omitted))
    catalog.aliases = {unwrapped(alias): unwrapped(name) for alias, name in named.aliases.items()}
    source.sections |= {f"extra/{unwrapped(name + '.')[:-1]}": value for name, value in named.extra.items()}
    if named.groups is not None:
        source.sections["optimizer"] = vars(_publish_optimizer(source, named, named.groups))
        source.group_examples = [next(map(unwrapped, group["params"]), None) for group in named.groups]


def _publish_optimizer(source: Imported, named: Named, groups: list[dict[str, Any]]) -> OptimizerInfo:
    info = OptimizerInfo(opaque_names={unwrapped(name): slots for name, slots in named.cut_state.items()})
    for group in (group for group in groups if group["params"]):
        names = list(map(unwrapped, group["params"]))
        info.groups.append({key: value for key, value in group.items() if key != "param_names"} | {"params": names})
        states = [{k: v for k, v in named.state.get(name, {}).items() if v is not None} for name in group["params"]]
        if "bias_correction" in group and all(type(state.get("step", 0)) is int for state in states):
            # DeepSpeed's FusedAdam advances the step of a group's last parameter only, and uses it for all.
            step = max(state.get("step", 0) for state in states)
            states = [state | {"step": step} if state.get("step") == 0 else state for state in states]
        for name, state in zip(names, states):
            if state:
                _publish_state(source, info, name, state)
    return info


def _publish_state(source: Imported, info: OptimizerInfo, name: str, state: dict[str, Any]) -> None:
    weight = source.tensors.get(Key(name))
    shape = weight.shape if weight else next((v.shape for v in state.values() if getattr(v, "numel", 1) != 1), None)
    tensors = {slot: value for slot, value in state.items() if isinstance(value, Lazy) and slot != "step"}
    if is_opaque(state, shape):
        prefix, small, tensors = OPAQUE, info.opaque_values, {s: v for s, v in tensors.items() if v.numel != 1}
        info.opaque_names[name], small[name] = sorted(state), {}
    else:
        prefix, small, tensors = MOMENT, info.scalars, {s: v for s, v in tensors.items() if v.shape == shape}
    for slot, value in state.items():
        if slot in tensors:
            source.add(Key(name, prefix + slot), value)
        else:
            small.setdefault(name, {})[slot] = value


def scheduler_section(source: Imported, state: Any) -> dict[str, Any]:
    """Without the functions and objects that some schedulers pickle: the live scheduler has its own."""
    dropped = [key for key, value in fields(state).items() if not source.is_plain(value)]
    if dropped:
        source.note(f"The scheduler's {', '.join(map(str, dropped))} would have to run code, and are left out.")
    return {"state": {key: value for key, value in fields(state).items() if key not in dropped}}
