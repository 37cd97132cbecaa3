"""Restoring the state of one tensor that an optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters import dtensors
from unified_ckpt.adapters.optimizers import kinds
from unified_ckpt.adapters.optimizers.packing import Unpacker, is_plain_tensor, packages_of
from unified_ckpt.adapters.optimizers.records import Hints
from unified_ckpt.adapters.optimizers.settings import is_same
from unified_ckpt.adapters.sharding import FlatParameter, Run, local
from unified_ckpt.conventions import optimizers, packed
from unified_ckpt.fragment import MOMENT, OPAQUE, Catalog, Fragment, Key, OptimizerInfo
from unified_ckpt.geometry import Box


@dataclass
class SavedState:
    """A checkpoint's optimizer, as this rank is to get it."""

    catalog: Catalog
    info: OptimizerInfo
    hints: Hints
    # The elementwise state that each stored name has.
    moments: Mapping[str, list[str]]
    # The stored name of each live tensor that will be loaded.
    names: Mapping[str, str]
    # Whether the class that loads is the one that saved.
    same_kind: bool

    @cached_property
    def group_of(self) -> dict[str, int]:
        return self.info.group_of()

    def scalars_of(self, name: str) -> dict[str, Any]:
        scalars = self.info.scalars.get(name, {})
        group = self.info.groups[self.group_of[name]] if name in self.group_of else {}
        # Apex counts steps in the group.
        if "step" in group and name in self.moments and not self.same_kind:
            return {"step": group["step"], **scalars}
        return scalars


class TensorState:
    """The state that one stepped tensor gets. `names` are the stored names of the parameters in it.

    With `in_place`, it goes straight into the optimizer and reuses the memory of the state that is there.
    """

    def __init__(self, flat_param: FlatParameter, names: list[str], saved: SavedState, in_place: bool) -> None:
        self.flat_param, self._names, self._saved, self._in_place = flat_param, names, saved, in_place
        # Whether the state is opaque, and was saved for another cut.
        self.cut_differs = False
        # Scalars on which the parameters in the tensor disagree.
        self.disagreements: list[str] = []
        self._scalars: dict[str, Any] = {}
        # For each slot of elementwise state, the key of one stored tensor.
        self._moments: dict[str, Key] = {}
        self._opaque_cut: str | None = None
        self._state: dict[str, Any] = {}
        self._unpacker: Unpacker | None = None
        if flat_param.stepped_elsewhere:
            return
        if any(name in saved.info.opaque_names for name in names):
            self._plan_opaque()
        else:
            self._plan_elementwise()

    def make_room(self) -> Iterator[Fragment]:
        """Give the tensor the saved state's form. A dummy step would do that too, but it moves the weights."""
        flat_param = self.flat_param
        old = dict(flat_param.state) if self._in_place else {}
        for slot in flat_param.state_layouts.keys() & old.keys() - self._moments.keys():
            old[slot].zero_()  # DeepSpeed holds another reference to it
        self._state = {slot: self._scalar(slot, value) for slot, value in self._scalars.items()}
        for slot in self._moments:
            yield from self._make_moment(slot, old.get(slot))
        if self._opaque_cut is not None:
            yield from self._make_opaque(self._opaque_cut, old)
        if self._in_place:
            flat_param.set_state(self._state)

    def finish(self) -> dict[str, Any]:
        """The state, once its fragments are filled."""
        if self._unpacker is not None and self._opaque_cut is not None:
            for slot, value in self._saved.info.opaque_values[self._opaque_cut].items():
                if any(packed.nodes(value)):
                    self._state[slot] = self._unpacker.unpack(value)
            if self._in_place:
                self.flat_param.set_state(self._state)
        return self._state

    def _plan_opaque(self) -> None:
        cut = self.flat_param.cut_name()
        cut = self._saved.names.get(cut, cut)
        if dtensors.is_simply_sharded(self.flat_param.master) and self._names[0] in self._saved.hints.sharded_dims:
            cut = self._names[0]
        if cut in self._saved.info.opaque_values:
            self._opaque_cut = cut
        else:
            self.cut_differs = bool(self.flat_param.runs)

    def _plan_elementwise(self) -> None:
        saved = self._saved
        by_slot: dict[str, dict[str, Any]] = {}
        for name in self._names:
            for slot, value in saved.scalars_of(name).items():
                by_slot.setdefault(slot, {})[name] = value
        for name in self._names:
            for slot in saved.moments.get(name, []):
                key = Key(name, MOMENT + slot)
                # Earlier releases took the scalars of a 0-d parameter for moments.
                is_scalar = slot in by_slot and not saved.catalog.tensors[key].shape
                if not is_scalar and not optimizers.is_scratch(slot):
                    self._moments[slot] = key
        for slot, values in by_slot.items():
            # A scalar in place of a moment stands for zeros, as Prodigy's `p0` does.
            if slot not in self._moments:
                self._scalars[slot] = self._agreed(slot, values)
        # The counts of FusedAdam's other parameters matter once the last one of the group is frozen.
        has_own_step = saved.same_kind and len(self._names) == 1 and self._names[0] in saved.hints.own_steps
        if has_own_step and self._counts_as_saved():
            self._scalars["step"] = saved.hints.own_steps[self._names[0]]

    def _counts_as_saved(self) -> bool:
        """Whether this tensor is a whole parameter of a group that lists what the saved one did, in that order."""
        saved, flat_param = self._saved, self.flat_param
        members = saved.info.groups[saved.group_of[self._names[0]]]["params"]
        place = members.index(self._names[0])
        live = flat_param.group["params"]
        return len(live) == len(members) and live[place] is flat_param.master

    def _agreed(self, slot: str, values: dict[str, Any]) -> Any:
        (first, value), *others = values.items()
        other = next((name for name, each in others if each is not value and not is_same(each, value)), None)
        if other is None:
            return value
        numbers = {name: float(each) for name, each in values.items() if not isinstance(each, str | None)}
        top = max(numbers, key=lambda name: numbers[name], default=first)
        behind = other if is_same(values[top], value) else first
        shown = {name: values[name].item() if torch.is_tensor(values[name]) else values[name] for name in (top, behind)}
        self.disagreements.append(f"{top} has {slot} {shown[top]} and {behind} has {shown[behind]}")
        return values[top]

    def _scalar(self, slot: str, value: Any) -> Any:
        if slot == "step" and not self._saved.same_kind:
            return kinds.step_for(self.flat_param, value)
        return self._placed(slot, value)

    def _placed(self, slot: str, value: Any) -> Any:
        flat_param = self.flat_param
        value = kinds.placed(flat_param, slot, value)
        if slot in self._saved.hints.replicated_scalars and isinstance(flat_param.master, DTensor):
            return dtensors.replicated(value, flat_param.master) if torch.is_tensor(value) else value
        return value

    def _make_moment(self, slot: str, old: Any) -> Iterator[Fragment]:
        flat_param = self.flat_param
        if slot in flat_param.state_layouts and not flat_param.state_layouts[slot].numel:
            return
        tensor = self._state[slot] = old if flat_param.is_shaped_like(slot, old) else self._new_moment(slot)
        stored = []
        for fragment in flat_param.fragments(tensor, MOMENT + slot, slot):
            name = self._saved.names.get(fragment.key.name)
            if name is not None and slot in self._saved.moments.get(name, ()):
                stored.append(replace(fragment, key=Key(name, fragment.key.slot)))
        _zero_the_rest(local(tensor), stored)
        yield from stored

    def _new_moment(self, slot: str) -> torch.Tensor:
        flat_param, tensors = self.flat_param, self._saved.catalog.tensors
        if layout := flat_param.state_layouts.get(slot):
            return torch.empty(layout.numel, dtype=layout.dtype, device=flat_param.master.device)
        example = self._moments[slot]
        dtype, weight = tensors[example].dtype, tensors.get(Key(example.name))
        as_saved = self._saved.same_kind and (weight is None or weight.dtype == flat_param.master.dtype)
        if dtype.is_floating_point and not (as_saved and kinds.chooses_dtypes(flat_param.optimizer)):
            dtype = kinds.state_dtype(flat_param.optimizer, flat_param.master)
        if kinds.is_paged(flat_param.optimizer):
            return kinds.new_state(flat_param.optimizer, flat_param.master, flat_param.master.shape, dtype)
        return flat_param.new_moment(slot, dtype)

    def _make_opaque(self, cut: str, old: dict[str, Any]) -> Iterator[Fragment]:
        flat_param, saved = self.flat_param, self._saved
        values = saved.info.opaque_values[cut]
        self._unpacker = Unpacker(packages_of(flat_param.optimizer), [flat_param.master])
        yield from self._unpacker.fragments(values, saved.catalog.tensors)
        self._state |= {slot: self._placed(slot, value) for slot, value in values.items()}
        slots = next(saved.info.opaque_names[name] for name in self._names if name in saved.info.opaque_names)
        for key in (Key(cut, OPAQUE + slot) for slot in slots if slot not in values):
            slot, info = key.slot.removeprefix(OPAQUE), saved.catalog.tensors[key]
            if isinstance(flat_param.master, DTensor) and slot in saved.hints.sharded_dims.get(cut, ()):
                dim = saved.hints.sharded_dims[cut][slot]
                shard = self._state[slot] = dtensors.empty(info.shape, info.dtype, dim, flat_param.master)
                yield from Run.whole(dtensors.cut(cut, shard, True)).fragments(shard, key.slot)
                continue
            tensor = old.get(slot)
            if not (is_plain_tensor(tensor) and (tensor.shape, tensor.dtype) == (info.shape, info.dtype)):
                tensor = kinds.new_state(flat_param.optimizer, flat_param.master, info.shape, info.dtype)
            self._state[slot] = tensor
            yield Fragment(key, Box.whole(info.shape), local(tensor))


def _zero_the_rest(tensor: torch.Tensor, filled: list[Fragment]) -> None:
    """Zero padding and parameters that had no state, without touching memory that the load is about to fill."""
    if sum(fragment.box.volume for fragment in filled) == tensor.numel():
        return
    if not (tensor.is_contiguous() and all(fragment.data.is_contiguous() for fragment in filled)):
        tensor.zero_()
        return
    flat, done = tensor.view(-1), 0
    spans = [(fragment.data.storage_offset() - tensor.storage_offset(), fragment.box.volume) for fragment in filled]
    for start, count in sorted(spans):
        flat[done:start].zero_()
        done = int(start) + count
    flat[done:].zero_()
