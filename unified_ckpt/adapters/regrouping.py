"""Runs that thaw and freeze layers, or change their optimizer's groups, as they go.

The script that resumes builds the job as the run began, and may never again pass the step at which it changed. So a
save records the setups that its process has seen, and a load that meets one of the earlier ones repeats the change.
A job that the run never had is another job, and is checked as such.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from unified_ckpt.adapters.model_record import ModelRecord
from unified_ckpt.adapters.sharding import Cut, FlatParameter
from unified_ckpt.errors import some
from unified_ckpt.fragment import OptimizerInfo


@dataclass
class Setup:
    """What trains, by name."""

    # The parameters in each of the optimizer's groups.
    groups: list[list[str]]
    # The parameters that need gradients.
    trainable: list[str]
    # Parameters that are in no group, and whose state the optimizer keeps for when their turn comes again.
    resting: list[str] = field(default_factory=list)

    def has_groups_of(self, other: Setup) -> bool:
        return [group for group in self.groups if group] == [group for group in other.groups if group]

    def digest(self) -> str:
        groups = [group for group in self.groups if group]
        return xxhash.xxh3_64_hexdigest(repr((groups, self.trainable)).encode())


def note(record: ModelRecord, setup: Setup, has_stepped: bool) -> None:
    if not record.setups:
        record.seen_from_start = not has_stepped
    record.setups.add(setup.digest())
    record.ever_trainable.update(setup.trainable)


def as_section(record: ModelRecord, setup: Setup) -> dict[str, Any]:
    changed = len(record.setups) > 1 or setup.resting
    return {
        "seen": sorted(record.setups),
        "from_start": record.seen_from_start,
        "now": vars(setup) if changed else None,
        "trained_before": sorted(record.ever_trainable.difference(setup.trainable)),
    }


def inherit(record: ModelRecord, section: Mapping[str, Any] | None) -> None:
    """A resumed run has had the setups of the run that it continues."""
    if section is not None:
        record.ever_trainable.update(section["trained_before"])
        record.setups.update(section["seen"] if section["now"] else ())


def target(live: Setup, section: Mapping[str, Any] | None, saved: OptimizerInfo) -> Setup | None:
    """The setup that a load should give the job, if that is not the one that it has."""
    if section is None:
        return None
    if section["now"] is not None and live.digest() in section["seen"]:
        wanted = Setup(**section["now"])
        return None if wanted == live else wanted
    return None if section["from_start"] else _with_late_groups(live, saved)


def _with_late_groups(live: Setup, saved: OptimizerInfo) -> Setup | None:
    """Where the run's start was not seen: the last saved groups were added later, if they have had fewer steps."""
    groups = [group["params"] for group in saved.groups]
    early = [group for group in live.groups if group]
    if not early or groups[: len(early)] != early or len(groups) == len(early):
        return None

    def steps(chosen: list[list[str]]) -> list[float]:
        states = [saved.scalars.get(name) or saved.opaque_values.get(name, {}) for group in chosen for name in group]
        return [float(state["step"]) for state in states if "step" in state]

    late = groups[len(early) :]
    if steps(late) and max(steps(late)) >= max(steps(early), default=0):
        return None
    added = [name for group in late for name in group if name not in live.trainable]
    return Setup(live.groups + late, live.trainable + added)


class Regrouping:
    """A planned change of a job's setup. Nothing changes until `apply`."""

    def __init__(self, optimizer: Any, live: Setup, wanted: Setup, params: Mapping[str, torch.Tensor]) -> None:
        self._optimizer, self._live, self._wanted, self._params = optimizer, live, wanted, params
        # Each group to be, and its parameters to be. Empty if the groups stay as they are.
        self.groups: list[tuple[dict[str, Any], list[torch.Tensor]]] = []
        if wanted.groups != live.groups or wanted.resting:
            for position, names in enumerate(wanted.groups):
                exists = position < len(optimizer.param_groups)
                group = optimizer.param_groups[position] if exists else {**optimizer.defaults, "params": []}
                self.groups.append((group, [params[name] for name in names]))
        self.resting = [params[name] for name in wanted.resting]

    def flat_params(self, cut_of: Callable[[torch.Tensor], Cut]) -> list[FlatParameter]:
        """What the optimizer will step, or keep state for."""
        no_group: dict[str, Any] = {}
        return [
            FlatParameter.of(param, cut_of(param), self._optimizer, group)
            for group, params in [*self.groups, (no_group, self.resting)]
            for param in params
        ]

    def describe(self) -> str | None:
        live, wanted = self._live, self._wanted
        before, after = ({name for group in setup.groups for name in group} for setup in (live, wanted))
        changes = {
            "thaws": set(wanted.trainable) - set(live.trainable),
            "freezes": set(live.trainable) - set(wanted.trainable),
            "adds to the optimizer": after - before,
            "takes out of the optimizer": before - after,
        }
        done = "; ".join(f"{verb} {some(sorted(names))}" for verb, names in changes.items() if names)
        return (
            f"the run changed what it trains before this save, so the load does the same. It {done}." if done else None
        )

    def apply(self) -> None:
        trainable = set(self._wanted.trainable)
        for name in trainable.symmetric_difference(self._live.trainable):
            self._params[name].requires_grad_(name in trainable)
        if not self.groups:
            return
        optimizer = self._optimizer
        added = [params for _, params in self.groups[len(optimizer.param_groups) :]]
        for (group, params), names in zip(self.groups, self._wanted.groups):
            group["params"] = params
            if "param_names" in optimizer.param_groups[0]:
                group["param_names"] = list(names)
        optimizer.param_groups[:] = [group for group, _ in self.groups]
        kept = {id(param) for param in self.resting}.union(id(param) for _, params in self.groups for param in params)
        for param in [key for key in optimizer.state if torch.is_tensor(key) and id(key) not in kept]:
            del optimizer.state[param]
        if added:
            _accept_again(optimizer, added)


def _accept_again(optimizer: Any, groups: list[list[torch.Tensor]]) -> None:
    """A script that adds a group "once the step is 100 or more" will add it again, which torch would refuse."""
    pending = [{id(param) for param in params} for params in groups]
    add = optimizer.add_param_group

    def add_param_group(group: dict[str, Any]) -> None:
        params = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
        given = {id(param[1] if isinstance(param, tuple) else param) for param in params}
        if given in pending:
            pending.remove(given)
        else:
            add(group | {"params": params})

    optimizer.add_param_group = add_param_group


def fit_lambdas(scheduler: Any, count: int) -> None:
    """A `LambdaLR` has a function for each group, and none is in its state. An added group gets the last one's."""
    functions = getattr(scheduler, "lr_lambdas", None)
    if isinstance(functions, list) and functions:
        functions[:] = (functions + functions[-1:] * count)[:count]
