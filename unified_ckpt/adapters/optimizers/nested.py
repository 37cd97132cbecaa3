"""Optimizers that only stand in for others, and whose own `state_dict` does not give the state of those."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class SteppedParameter(NamedTuple):
    """A parameter, and where it is stepped."""

    param: torch.Tensor
    optimizer: Any
    group: dict[str, Any]
    # False if another rank steps it, and holds all its state.
    here: bool = True


def stepped_parameters(optimizer: Any) -> Iterator[SteppedParameter]:
    if _is_a(optimizer, "LayerWiseDummyOptimizer") and optimizer.optimizer_dict:
        for inner in optimizer.optimizer_dict.values():
            yield from stepped_parameters(inner)
        return
    # ZeroRedundancyOptimizer copies its groups' settings to the optimizer of this rank's share before each step.
    shared_out = is_shared_out(optimizer)
    inner = optimizer.optim if shared_out else optimizer
    local = {id(param) for group in inner.param_groups for param in group["params"]}
    for group in optimizer.param_groups:
        for param in group["params"]:
            yield SteppedParameter(param, inner, group, not shared_out or id(param) in local)


def is_shared_out(optimizer: Any) -> bool:
    """Whether each rank steps only some of the parameters."""
    return _is_a(optimizer, "ZeroRedundancyOptimizer")


def layerwise_schedulers(optimizer: Any) -> list[Any]:
    """Transformers gives each parameter's optimizer a scheduler, and keeps them only in a gradient hook."""
    if not (_is_a(optimizer, "LayerWiseDummyOptimizer") and optimizer.optimizer_dict):
        return []
    hooks = [hook for param in optimizer.optimizer_dict for hook in (param._post_accumulate_grad_hooks or {}).values()]
    for hook in filter(inspect.isfunction, hooks):
        if schedulers := inspect.getclosurevars(hook).nonlocals.get("scheduler_dict"):
            return list(schedulers.values())
    return []


def _is_a(optimizer: Any, class_name: str) -> bool:
    """By name, which spares importing the class."""
    return any(cls.__name__ == class_name for cls in type(optimizer).__mro__)
