"""A job's tensors and optimizer state by name, whichever files they came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from unified_ckpt.conventions import optimizers, sections
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.fragment import MOMENT, OPAQUE, Key, OptimizerInfo, Role
from unified_ckpt.geometry import Shape, slabs
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import fields

Places = dict[str, tuple[int, Shape]]  # each parameter's start in its flat group, and its shape


class Weight(NamedTuple):
    """A parameter or a buffer."""

    # The master, where there is one.
    tensor: Lazy
    role: Role = "parameter"
    # The dtype that the model computes in, if that may be another.
    training_dtype: torch.dtype | None = None


@dataclass
class Named:
    """What one replica of a model held."""

    # In the module's order, where the files keep that.
    weights: dict[str, Weight] = field(default_factory=dict)
    # From a tied weight's other names to the one in `weights`.
    aliases: dict[str, str] = field(default_factory=dict)
    # Frozen weights that the save left out on purpose.
    omitted: set[str] = field(default_factory=set)
    # What modules returned from `get_extra_state`, by the module's name.
    extra: dict[str, Any] = field(default_factory=dict)
    # Each group's settings, with its parameters' names under "params". None if there is no optimizer state.
    groups: list[dict[str, Any]] | None = None
    # Each parameter's optimizer state, as in a torch state dict.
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


def is_opaque(state: dict[str, Any], shape: tuple[int, ...] | None) -> bool:
    """Whether one parameter's state is anything but scalars and tensors of its shape."""
    tensors = [value for value in state.values() if isinstance(value, Lazy) and value.numel != 1]
    others = [value for value in state.values() if not isinstance(value, Lazy | int | float | str | None)]
    return bool(optimizers.OPAQUE_SLOTS & state.keys() or others) or any(tensor.shape != shape for tensor in tensors)


def same_values(a: Lazy, b: Lazy) -> bool:
    """Whether `a`, cast to the dtype of `b`, equals it bit for bit."""
    if a.shape != b.shape:
        return False
    for box in slabs(a.shape, CHUNK_BYTES // 8):
        ours, theirs = a.region(box).read().to(b.dtype), b.region(box).read()
        if not torch.equal(ours.reshape(-1).view(torch.uint8), theirs.reshape(-1).view(torch.uint8)):
            return False
    return True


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
    source.sections.pop(sections.OPTIMIZER, None)
    for name, weight in named.weights.items():
        source.add(Key(plain_name(name)), *weight)
    catalog.omitted = set(map(plain_name, named.omitted))
    catalog.aliases = {plain_name(alias): plain_name(name) for alias, name in named.aliases.items()}
    source.sections |= {sections.EXTRA + plain_name(name): value for name, value in named.extra.items()}
    if named.groups is not None:
        source.sections[sections.OPTIMIZER] = vars(_publish_optimizer(source, named, named.groups))
        source.group_examples = [next(map(plain_name, group["params"]), None) for group in named.groups]


def _publish_optimizer(source: Imported, named: Named, groups: list[dict[str, Any]]) -> OptimizerInfo:
    info = OptimizerInfo(opaque_names={plain_name(name): slots for name, slots in named.cut_state.items()})
    for group in (group for group in groups if group["params"]):
        names = list(map(plain_name, group["params"]))
        info.groups.append({key: value for key, value in group.items() if key != "param_names"} | {"params": names})
        states = [{k: v for k, v in named.state.get(name, {}).items() if v is not None} for name in group["params"]]
        if optimizers.may_count_once_a_group(group, states):
            states = optimizers.with_group_step(states)
        for name, state in zip(names, states):
            if state:
                _publish_state(source, info, name, state)
    return info


def _publish_state(source: Imported, info: OptimizerInfo, name: str, state: dict[str, Any]) -> None:
    """Add one parameter's state: its large tensors to the source, and the rest to `info`."""
    tensors = {slot: value for slot, value in state.items() if isinstance(value, Lazy) and slot != "step"}
    large = {slot: tensor for slot, tensor in tensors.items() if tensor.numel != 1}
    # The weight itself may have been left out.
    like = source.tensors.get(Key(name)) or next(iter(large.values()), None)
    shape = like.shape if like else None
    if is_opaque(state, shape):
        prefix, stored = OPAQUE, large
        info.opaque_names[name] = sorted(state)
        info.opaque_values[name] = {slot: value for slot, value in state.items() if slot not in stored}
    else:
        prefix, stored = MOMENT, {slot: tensor for slot, tensor in tensors.items() if tensor.shape == shape}
        if scalars := {slot: value for slot, value in state.items() if slot not in stored}:
            info.scalars[name] = scalars
    for slot, tensor in stored.items():
        source.add(Key(name, prefix + slot), tensor)


def scheduler_section(source: Imported, state: Any) -> dict[str, Any]:
    """Without the functions and objects that some schedulers pickle: the live scheduler has its own."""
    dropped = [key for key, value in fields(state).items() if not source.is_plain(value)]
    if dropped:
        source.note(f"The scheduler's {', '.join(map(str, dropped))} would have to run code, and are left out.")
    return {"state": {key: value for key, value in fields(state).items() if key not in dropped}}
