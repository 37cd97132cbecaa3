"""A job's optimizer, as both a save and a load see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import xxhash

from unified_ckpt.adapters.optimizers import kinds
from unified_ckpt.adapters.optimizers.owner import Owner, owners_of
from unified_ckpt.adapters.optimizers.packing import packages_of
from unified_ckpt.adapters.sharding import Cut, FlatParameter


@dataclass
class LiveOptimizer:
    # The optimizer that the user made, without Accelerate's or DeepSpeed's wrapper.
    optimizer: Any
    # The tensors that it steps.
    flat_params: Sequence[FlatParameter]
    # Where each parameter and buffer lies in the whole model, by the tensor's id.
    cuts: Mapping[int, Cut]
    # The stepped parameters that are not in the model, under the names that they were given.
    unnamed: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return kinds.kind_of(self.flat_params[0].optimizer) if self.flat_params else ""

    @cached_property
    def owners(self) -> list[Owner]:
        return owners_of(self.flat_params)

    @property
    def masters(self) -> list[torch.Tensor]:
        return [flat_param.master for flat_param in self.flat_params]

    @property
    def packages(self) -> set[str]:
        """Those whose objects its state may hold."""
        return {package for owner in self.owners for each in owner.optimizers() for package in packages_of(each)}

    def names_of(self, flat_param: FlatParameter) -> list[str]:
        return list(dict.fromkeys(name for param in flat_param.params for name in self.cuts[id(param)].names))

    @cached_property
    def members(self) -> dict[int, list[str]]:
        """The names in each group that has any, in their original order, by the group's id."""
        members: dict[int, dict[str, None]] = {}
        for flat_param in self.flat_params:
            # Several tensors may be parts of one name.
            members.setdefault(id(flat_param.group), {}).update(dict.fromkeys(self.names_of(flat_param)))
        return {group: list(names) for group, names in members.items()}

    def names_in(self, group: dict[str, Any]) -> list[str]:
        return self.members.get(id(group), [])

    def can_regroup(self) -> bool:
        """Whether parameters can join and leave its groups, which they cannot where they have masters."""
        direct = all(each.optimizer is self.optimizer and not each.has_master for each in self.flat_params)
        return direct and not any(owner.wraps_others for owner in self.owners)

    def before_each_step(self, hook: Callable[..., None]) -> list[Any]:
        """Registers the hook, and returns the handles. Some wrappers skip the constructor that makes room for hooks."""
        found = {id(each): each for owner in self.owners for each in owner.optimizers()}
        hookable = [each for each in found.values() if "_optimizer_step_pre_hooks" in vars(each)]
        return [torch.optim.Optimizer.register_step_pre_hook(each, hook) for each in hookable]

    def changes_only_in_step(self) -> bool:
        for owner in self.owners:
            # Others may not: Muon can update in the backward pass, and schedule-free optimizers do in `eval()`.
            known = type(owner.optimizer).__module__.startswith(("torch.optim.", "deepspeed.ops."))
            # A step that is replayed from a CUDA graph runs no hook, so nothing could make it wait.
            graphed = any(group.get("capturable") for group in owner.optimizer.param_groups)
            if graphed or owner.has_own_methods or not known:
                return False
        return all(type(flat_param) is FlatParameter for flat_param in self.flat_params)

    def cut_names(self) -> list[str]:
        return [flat_param.cut_name() for flat_param in self.flat_params]

    def cut_digest(self) -> str:
        """Equal in two jobs only if a state dict of one fits the other: the same cuts in the same groups and order."""
        groups: dict[int, list[str]] = {}
        for flat_param in self.flat_params:
            groups.setdefault(id(flat_param.group), []).append(flat_param.cut_name())
        return xxhash.xxh3_64_hexdigest(repr(list(groups.values())).encode())
