"""An optimizer's state as fragments and small state, by parameter name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters import dtensors
from unified_ckpt.adapters.optimizers import kinds, nested
from unified_ckpt.adapters.optimizers.live import LiveOptimizer
from unified_ckpt.adapters.optimizers.owner import Owner, StateView, settings_of
from unified_ckpt.adapters.optimizers.packing import Packer, is_atom, is_plain, is_plain_tensor, packages_of
from unified_ckpt.adapters.optimizers.records import Hints, OwnedState
from unified_ckpt.adapters.sharding import FlatParameter, Run
from unified_ckpt.conventions import optimizers, packed, sections
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.fragment import MOMENT, OPAQUE, PACKED, RANK, Capture, Fragment, Key, OptimizerInfo, TensorInfo
from unified_ckpt.geometry import Box

State = dict[str, Any]


def capture_optimizer(live: LiveOptimizer, capture: Capture) -> None:
    """Add the optimizer's state to the capture."""
    _OptimizerCapture(live, capture).run()


def refuse_gather(live: LiveOptimizer) -> None:
    """Raise if it is known already that the optimizer's state will have no whole form by parameter."""
    is_cut = any([flat_param.cut_name()] != live.names_of(flat_param) for flat_param in live.flat_params)
    if any(owner.view() is None or (is_cut and kinds.is_opaque(owner.optimizer)) for owner in live.owners):
        raise UnsupportedError(
            f"{live.kind} keeps state for each shard or in its own form, so gather_optimizer has no whole to write."
        )


class _OptimizerCapture:
    def __init__(self, live: LiveOptimizer, capture: Capture) -> None:
        self.live, self.capture = live, capture
        self.info = capture.optimizer = OptimizerInfo(live.kind)
        self.hints, self.owned = Hints(), OwnedState()
        self.packer = Packer(live.packages, live.masters, _key_of_rank)
        self.views = [owner.view() for owner in live.owners]
        self.states = {key: state for view in self.views if view for key, state in view.states.items()}
        self.settings = {key: settings for view in self.views if view for key, settings in view.settings.items()}
        # In the state of a one-element parameter, only its name tells a scalar from a moment.
        self.scalar_slots = set(optimizers.SCALAR_SLOTS)
        for flat_param in live.flat_params:
            if flat_param.master.ndim:
                state = self._state_of(flat_param)
                self.scalar_slots.update(slot for slot, value in state.items() if getattr(value, "ndim", None) == 0)

    def run(self) -> None:
        live, capture = self.live, self.capture
        self._add_groups()
        if self._fits_by_name():
            self._add_by_name()
        else:
            self._add_wholes()
        for name, param in live.unnamed.items():
            self.owned.unnamed[name] = self.packer.pack(param.detach(), name)
        self.owned.schedulers = [scheduler.state_dict() for scheduler in nested.layerwise_schedulers(live.optimizer)]
        self._add_fragments(self.packer.fragments)
        capture.states[sections.OPTIMIZER_HINTS] = vars(self.hints)
        if self.owned != OwnedState():
            capture.states[sections.OWNED_OPTIMIZER] = vars(self.owned)
        capture.optimizer_cuts = live.cut_names
        capture.optimizer_held = {name for each in live.flat_params for run in each.runs for name in run.cut.names}

    def _state_of(self, flat_param: FlatParameter) -> State:
        state = self.states.get(id(flat_param.master), {})
        if kinds.is_third_party(flat_param.optimizer):
            return state
        # torch's SGD keeps None where it has no momentum, and does as well without the entry.
        return {slot: value for slot, value in state.items() if value is not None}

    def _add_groups(self) -> None:
        groups = {id(flat_param.group): flat_param for flat_param in self.live.flat_params}
        for key, flat_param in groups.items():
            settings = _plain_entries(self.settings.get(key) or settings_of(flat_param.group))
            if "train_mode" in settings and not flat_param.listed:
                # A schedule-free optimizer's `eval()` finds no parameters there, so the weights stay those of training.
                settings["train_mode"] = True
            self.info.groups.append({**settings, "params": self.live.names_in(flat_param.group)})
        for position, group in enumerate(self.live.optimizer.param_groups):
            if id(group) not in groups:
                self.hints.empty_groups[position] = _plain_entries(settings_of(group))
        defaults = getattr(self.live.optimizer, "defaults", {})
        self.hints.defaults = _plain_entries({key: defaults[key] for key in optimizers.SCHEDULED if key in defaults})

    def _fits_by_name(self) -> bool:
        for view in self.views:
            if view is None or not all(map(is_plain, view.settings.values())):
                return False
            if not is_plain(view.shared) or (view.shared and len(self.views) > 1):
                return False
        for flat_param in self.live.flat_params:
            state = self._state_of(flat_param)
            if not all(isinstance(slot, str) for slot in state):
                return False
            # By cut, the manifest would list each of its tensors once for every rank.
            sharded = isinstance(flat_param.master, DTensor)
            if sharded and self._is_opaque(flat_param, state) and not _has_wholes(flat_param, state):
                return False
        return True

    def _add_by_name(self) -> None:
        group_steps = self._group_steps()
        for flat_param in self.live.flat_params:
            state = self._state_of(flat_param)
            if not self._is_opaque(flat_param, state):
                self._add_elementwise(flat_param, state, group_steps.get(id(flat_param.group)))
            elif isinstance(flat_param.master, DTensor):
                self._add_dtensors(flat_param, state)
            else:
                self._add_opaque(flat_param, state)
        views = [view for view in self.views if view is not None]
        self.info.shared = views[0].shared if views else {}
        self.owned.converted = any(
            owner.has_own_methods and owner.converts(view) for owner, view in zip(self.live.owners, views)
        )
        if any(view.extras for view in views):
            self._add_extras(self.live.owners, views)

    def _group_steps(self) -> dict[int, int]:
        """Other optimizers need the count that FusedAdam uses, which it keeps with one parameter of each group."""
        steps: dict[int, int] = {}
        for flat_param in self.live.flat_params:
            state, group = self._state_of(flat_param), id(flat_param.group)
            if "step" in state and kinds.counts_once_a_group(flat_param.optimizer):
                steps[group] = max(steps.get(group, 0), state["step"])
        return steps

    def _add_elementwise(self, flat_param: FlatParameter, state: State, group_step: int | None) -> None:
        names = self.live.names_of(flat_param)
        scalars: State = {}
        for slot, value in state.items():
            if self._is_elementwise(flat_param, slot, value):
                for block in (block for param in flat_param.params for block in self.live.cuts[id(param)].blocks):
                    self.capture.catalog.tensors[Key(block.name, MOMENT + slot)] = TensorInfo(block.shape, value.dtype)
                self.capture.fragments += flat_param.fragments(value, MOMENT + slot, slot)
            else:
                scalars[slot] = self._plain_scalar(slot, value)
        if group_step is not None and scalars.get("step", group_step) != group_step:
            self.hints.own_steps.update((name, scalars["step"]) for name in names)
            scalars["step"] = group_step
        if scalars:
            self.info.scalars |= dict.fromkeys(names, scalars)

    def _plain_scalar(self, slot: str, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        self.hints.replicated_scalars = sorted({*self.hints.replicated_scalars, slot})
        return value.to_local()

    def _add_dtensors(self, flat_param: FlatParameter, state: State) -> None:
        """Each says where it lies in a whole, so they are stored as the opaque state of the whole parameter."""
        (name,) = self.live.names_of(flat_param)
        self.info.opaque_names[name] = sorted(state)
        values, dims = self.info.opaque_values.setdefault(name, {}), self.hints.sharded_dims.setdefault(name, {})
        for slot, value in state.items():
            if _is_scalar(value):
                values[slot] = self._plain_scalar(slot, value)
                continue
            dims[slot] = dtensors.sharded_dim(value)
            self.capture.catalog.tensors[Key(name, OPAQUE + slot)] = TensorInfo(tuple(value.shape), value.dtype)
            self.capture.fragments += Run.whole(dtensors.cut(name, value, True)).fragments(value, OPAQUE + slot)

    def _add_opaque(self, flat_param: FlatParameter, state: State) -> None:
        names = self.live.names_of(flat_param)
        self.info.opaque_names |= {name: sorted(state) for name in names}
        if not flat_param.runs:
            return
        cut = flat_param.cut_name()
        packer = Packer(packages_of(flat_param.optimizer), [flat_param.master], partial(_key_of_cut, cut, names[0]))
        values = self.info.opaque_values[cut] = {}
        for slot, value in state.items():
            if is_plain_tensor(value) and value.numel() == 1:
                values[slot] = value
            elif is_plain_tensor(value) and (value.is_contiguous() or value.stride() == flat_param.master.stride()):
                self._add_fragments([Fragment(Key(cut, OPAQUE + slot), Box.whole(value.shape), value.detach())])
            else:
                values[slot] = packer.pack(value, f"{_path_of(names[0])}[{slot!r}]")
        self._add_fragments(packer.fragments)
        if any(packed.nodes(values)):
            self.capture.states[sections.OWNED_PACKED] = True

    def _add_extras(self, owners: Sequence[Owner], views: Sequence[StateView]) -> None:
        paths = _paths_of_owners(owners)
        self.owned.extras = [self.packer.pack(view.extras, path) for view, path in zip(views, paths)]
        shapes = {master.shape for master in self.live.masters}
        like_a_master = any(fragment.data.shape in shapes for fragment in self.packer.fragments)
        kinds_used = {node[packed.KIND] for node in packed.nodes(self.owned.extras)}
        if like_a_master or kinds_used & {"dtensor", "parameter"}:
            self.owned.cut = self.live.cut_digest()

    def _add_wholes(self) -> None:
        live = self.live
        for owner, path in zip(live.owners, _paths_of_owners(live.owners)):
            whole = owner.whole()
            state_dict = self.packer.pack(whole["state_dict"], path)
            inner = {name: self.packer.pack(value, f"{path}.{name}") for name, value in whole["inner"].items()}
            self.owned.wholes.append(whole | {"state_dict": state_dict, "inner": inner})
        self.owned.cut = live.cut_digest()
        for flat_param in live.flat_params:
            slots = sorted(map(str, self._state_of(flat_param))) or ["its state"]
            self.info.opaque_names |= dict.fromkeys(live.names_of(flat_param), slots)

    def _add_fragments(self, fragments: Iterable[Fragment]) -> None:
        for fragment in fragments:
            self.capture.catalog.tensors[fragment.key] = TensorInfo(fragment.box.size, fragment.data.dtype)
            self.capture.fragments.append(fragment)

    def _is_opaque(self, flat_param: FlatParameter, state: State) -> bool:
        if state and kinds.is_opaque(flat_param.optimizer):
            return True
        return not all(
            self._is_elementwise(flat_param, slot, value) or _is_scalar(value) for slot, value in state.items()
        )

    def _is_elementwise(self, flat_param: FlatParameter, slot: str, value: Any) -> bool:
        if slot == "step" or (not flat_param.master.ndim and slot in self.scalar_slots):
            return False
        return flat_param.is_shaped_like(slot, value)


def _has_wholes(flat_param: FlatParameter, state: State) -> bool:
    """Whether each tensor in the state of a DTensor is a share of a whole, whatever the number of ranks."""
    tensors = [value for value in state.values() if not _is_scalar(value)]
    return all(map(dtensors.is_simply_sharded, [flat_param.master, *tensors]))


def _is_scalar(value: Any) -> bool:
    if isinstance(value, DTensor):
        return value.numel() == 1 and dtensors.is_replicated(value)
    return value.numel() == 1 if is_plain_tensor(value) else is_atom(value) and getattr(value, "size", 1) == 1


def _plain_entries(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if is_plain(value)}


def _path_of(name: str) -> str:
    return f"optimizer.state[{name}]"


def _paths_of_owners(owners: Sequence[Owner]) -> list[str]:
    numbers = [f"[{number}]" for number in range(len(owners))] if len(owners) > 1 else [""]
    return [f"optimizer{number}.state_dict()" for number in numbers]


def _key_of_cut(cut: str, name: str, path: str, tensor: torch.Tensor) -> Key:
    return Key(cut, PACKED + path.removeprefix(_path_of(name)))


def _key_of_rank(path: str, tensor: torch.Tensor) -> Key:
    """Ranks share a key where their tensors have one shape, so the manifest does not grow with the ranks."""
    return Key(f"{path} {tuple(tensor.shape)} {tensor.dtype}", RANK)
