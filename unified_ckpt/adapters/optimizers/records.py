"""The sections that a live optimizer adds beside `OptimizerInfo`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Record = TypeVar("Record", "Hints", "OwnedState")


@dataclass
class Hints:
    """What makes a resume closer to the unbroken run, and a reader can do without."""

    # The optimizer's default for each setting that a schedule may move.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The settings of groups that have no parameters, by the group's position.
    empty_groups: dict[int, dict[str, Any]] = field(default_factory=dict)
    # FusedAdam's own count for each parameter where that is not its group's.
    own_steps: dict[str, int] = field(default_factory=dict)
    # The scalars that were DTensors, equal on all ranks.
    replicated_scalars: list[str] = field(default_factory=list)
    # By name and slot, of opaque state that was a DTensor: the dimension that was sharded, or None.
    sharded_dims: dict[str, dict[str, int | None]] = field(default_factory=dict)


@dataclass
class OwnedState:
    """State that only the optimizer which wrote it understands. Each rank has its own. Values are packed."""

    # For each owner, what its state dict has beside "state" and "param_groups".
    extras: list[Any] = field(default_factory=list)
    # For each owner, `Owner.whole()`. If there are any, they stand in for all other state of the optimizer.
    wholes: list[Any] = field(default_factory=list)
    # A digest of how this rank's tensors are cut, if the state above depends on that.
    cut: str | None = None
    # Whether `state_dict` gave tensors in other dtypes than the optimizer works with.
    converted: bool = False
    # The values of the stepped parameters that are not in the model, by the names that they were given.
    unnamed: dict[str, Any] = field(default_factory=dict)
    # The states of the schedulers of layerwise training.
    schedulers: list[Any] = field(default_factory=list)


def read(cls: type[Record], section: Mapping[str, Any] | None) -> Record:
    """Leaves out any fields that a later release has added."""
    known = {each.name for each in fields(cls)}
    return cls(**{name: value for name, value in (section or {}).items() if name in known})
