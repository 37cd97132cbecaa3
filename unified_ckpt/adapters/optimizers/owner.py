"""Asking an optimizer for its state, and handing it back, through its own methods wherever it has any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from unified_ckpt.adapters.sharding import FlatParameter

# Their `state_dict` and `load_state_dict` only copy `state` and `param_groups`, and keep the dtypes. We read and
# write those in place, which needs no second copy of the state.
_KNOWN_METHODS = ("torch.optim.optimizer", "deepspeed.", "bitsandbytes.optim.optimizer")
_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


@dataclass
class StateView:
    """A state dict in torch's form, with live objects in place of its indexes."""

    # The state of each stepped tensor, by the tensor's id.
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    # The settings of each parameter group, by the group's id.
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    # Entries of "state" that belong to no parameter.
    shared: dict[Any, Any] = field(default_factory=dict)
    # What the optimizer puts beside "state" and "param_groups".
    extras: dict[Any, Any] = field(default_factory=dict)


class Owner:
    """One optimizer, and the tensors that it steps."""

    def __init__(self, optimizer: Any, flat_params: Sequence[FlatParameter]) -> None:
        self.optimizer, self.flat_params = optimizer, flat_params
        self.masters = [flat_param.master for flat_param in flat_params]
        self.name = type(optimizer).__name__
        # Such as the optimizer that Lookahead or SAM wraps. Muon's helper shares Muon's state.
        self._inner = {
            attribute: value
            for attribute, value in vars(optimizer).items()
            if isinstance(value, torch.optim.Optimizer) and attribute != "aux_optimizer"
        }
        self.wraps_others = bool(self._inner)
        self.has_own_methods = self.wraps_others or has_own_methods(optimizer)

    def optimizers(self) -> list[Any]:
        return [self.optimizer, *self._inner.values()]

    def view(self) -> StateView | None:
        """None if the optimizer's state dict does not have torch's form, or leaves out that of an inner optimizer."""
        if not self.has_own_methods:
            return self._attributes()
        with self.params_listed():
            state_dict = self.optimizer.state_dict()
            return None if self._left_out(state_dict) else self._parse(state_dict)

    @cached_property
    def takes_view(self) -> bool:
        """Whether state by name goes in through `load_view`. Otherwise it is filled in place."""
        if not self.has_own_methods:
            return False
        with self.params_listed():
            return self._parse(self.optimizer.state_dict()) is not None

    def load_view(self, view: StateView, keep_dtypes: bool) -> None:
        """The groups must have their settings already."""
        with self.params_listed():
            groups, states, count = [], dict(view.shared), 0
            for group in self.optimizer.param_groups:
                numbers = list(range(count, count + len(group["params"])))
                count += len(numbers)
                groups.append({**group, "params": numbers})
                for number, param in zip(numbers, group["params"]):
                    if view.states.get(id(param)):
                        states[number] = dict(view.states[id(param)])
            self._load({**view.extras, "state": states, "param_groups": groups}, keep_dtypes)

    def whole(self) -> dict[str, Any]:
        """Everything, in whatever form the optimizer gives it."""
        with self.params_listed():
            state_dict = self.optimizer.state_dict()
            view = self._parse(state_dict)
            return {
                "state_dict": state_dict,
                "inner": {name: self._state_of_inner(self._inner[name]) for name in self._left_out(state_dict)},
                "keep_dtypes": view is not None and not self.converts(view),
            }

    def load_whole(self, whole: Mapping[str, Any]) -> None:
        with self.params_listed():
            self._load(whole["state_dict"], whole["keep_dtypes"])
            for name, saved in whole["inner"].items():
                self._load_inner(self._inner[name], saved)

    def converts(self, view: StateView) -> bool:
        """Whether `state_dict` gave any tensor in another dtype than the optimizer keeps it in."""
        for flat_param in self.flat_params:
            live = flat_param.state
            for slot, value in view.states.get(id(flat_param.master), {}).items():
                if torch.is_tensor(value) and slot in live and getattr(live[slot], "dtype", None) != value.dtype:
                    return True
        return False

    @contextmanager
    def params_listed(self) -> Iterator[None]:
        """ZeRO-3 keeps its flat tensors out of the groups between steps."""
        unlisted = [flat_param for flat_param in self.flat_params if not flat_param.listed]
        numbers = {id(group): number for number, group in enumerate(self.optimizer.param_groups)}
        emptied = {numbers[id(flat_param.group)] for flat_param in unlisted if id(flat_param.group) in numbers}
        for flat_param in unlisted:
            flat_param.group["params"] = [*flat_param.group["params"], flat_param.master]
        try:
            yield
        finally:
            # By position, since a load replaces the groups.
            for number in emptied:
                self.optimizer.param_groups[number]["params"] = []

    def _state_of_inner(self, inner: Any) -> dict[str, Any]:
        masters = set(map(id, self.masters))
        if has_own_methods(inner) or any(torch.is_tensor(key) and id(key) not in masters for key in inner.state):
            return {"state_dict": inner.state_dict()}
        # Not `state_dict()`: ZeRO hands the wrapper one group at a time, so the inner one may list only the last.
        shared = set(map(id, self.optimizer.param_groups))
        own_groups = [None if id(group) in shared else settings_of(group) for group in inner.param_groups]
        return {"state": dict(inner.state), "groups": own_groups}

    @staticmethod
    def _load_inner(inner: Any, saved: Mapping[str, Any]) -> None:
        groups = inner.param_groups
        if "state_dict" in saved:
            inner.load_state_dict(saved["state_dict"])
            loaded = inner.param_groups
        else:
            inner.state.update(saved["state"])
            loaded = saved["groups"]
        # In place, since the wrapper may share them.
        for group, settings in zip(groups, loaded):
            group.update(settings or {})
        inner.param_groups = groups

    def _attributes(self) -> StateView:
        view = StateView()
        for flat_param in self.flat_params:
            view.states[id(flat_param.master)] = flat_param.state
            view.settings[id(flat_param.group)] = settings_of(flat_param.group)
        view.shared = {key: value for key, value in self.optimizer.state.items() if not torch.is_tensor(key)}
        return view

    def _parse(self, state_dict: Any) -> StateView | None:
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), Mapping):
            return None
        groups, listed = self.optimizer.param_groups, state_dict.get("param_groups")
        if not isinstance(listed, list) or _sizes(listed) != _sizes(groups):
            return None
        view, states = StateView(), dict(state_dict["state"])
        for group, given in zip(groups, listed):
            view.settings[id(group)] = settings_of(given)
            for param, number in zip(group["params"], given["params"]):
                if type(number) is not int or not isinstance(states.get(number, {}), dict):
                    return None
                view.states[id(param)] = states.pop(number, {})
        view.shared = states
        view.extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
        return view

    def _left_out(self, state_dict: Any) -> list[str]:
        """The inner optimizers that have state which the state dict does not hold."""
        if not self._inner:
            return []
        given = {id(leaf) for leaf in tree_leaves(state_dict)}
        return [
            name
            for name, inner in self._inner.items()
            if any(torch.is_tensor(leaf) and id(leaf) not in given for leaf in tree_leaves(list(inner.state.values())))
        ]

    def _load(self, state_dict: Any, keep_dtypes: bool) -> None:
        given = self._parse(state_dict) if keep_dtypes else None
        states = {key: dict(state) for key, state in given.states.items()} if given else {}
        for inner in self._inner.values():
            inner.state.clear()
        self.optimizer.load_state_dict(state_dict)
        self._relink_group_state(state_dict)
        # torch casts all tensors to their parameter's dtype, and garbles strings. The unbroken run has neither.
        for master in self.masters:
            live = getattr(self.optimizer, "state", {}).get(master, {})
            for slot, value in states.get(id(master), {}).items():
                cast = torch.is_tensor(value) and getattr(live.get(slot), "dtype", None) == master.dtype != value.dtype
                if cast or (isinstance(value, str) and slot in live):
                    live[slot] = value

    def _relink_group_state(self, state_dict: Any) -> None:
        """GrokAdamW keeps its state in the groups, by parameter. torch's load copies those keys, which loses it."""
        masters = set(map(id, self.masters))
        listed = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        for group, given in zip(self.optimizer.param_groups, listed if isinstance(listed, list) else ()):
            for name, value in given.items() if isinstance(given, Mapping) else ():
                if isinstance(value, dict) and masters.intersection(map(id, value)):
                    group[name] = value


def owners_of(flat_params: Sequence[FlatParameter]) -> list[Owner]:
    """As a rule there is one. Layerwise training has one for each parameter."""
    stepped: dict[int, list[FlatParameter]] = {}
    for flat_param in flat_params:
        stepped.setdefault(id(flat_param.optimizer), []).append(flat_param)
    return [Owner(members[0].optimizer, members) for members in stepped.values()]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _sizes(groups: Sequence[Any]) -> list[int | None]:
    return [len(group["params"]) if isinstance(group, Mapping) and "params" in group else None for group in groups]


def has_own_methods(optimizer: Any) -> bool:
    """Whether saving or loading it runs any code but that of `_KNOWN_METHODS`."""
    for name in ("state_dict", "load_state_dict"):
        module = getattr(getattr(type(optimizer), name, None), "__module__", None) or ""
        if name in vars(optimizer) or not module.startswith(_KNOWN_METHODS):
            return True
    # torch's `load_state_dict` ends with this call.
    if not type(optimizer).__setstate__.__module__.startswith(("torch.optim.", *_KNOWN_METHODS)):
        return True
    return any(getattr(optimizer, hooks, None) for hooks in _HOOKS)
