"""The settings of parameter groups on a load: which saved ones apply, and which the job has changed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from unified_ckpt.adapters.optimizers import kinds
from unified_ckpt.adapters.optimizers.records import Hints
from unified_ckpt.conventions import optimizers
from unified_ckpt.errors import some
from unified_ckpt.source import Request, advise


@dataclass
class GroupSettings:
    """What one live parameter group gets."""

    group: dict[str, Any]
    values: dict[str, Any]
    # Under `optimizer_settings="new"`: the job's base learning rate over the saved one.
    lr_factor: float = 1.0


@dataclass
class SettingsPlan:
    """Collects the settings of all groups, and what there is to say of them."""

    saved_kind: str
    hints: Hints
    request: Request
    scheduler: Any
    groups: list[GroupSettings] = field(default_factory=list)
    # Fatal whatever the request, and fatal only if it is strict.
    problems: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    # For each setting that the job has changed, the different pairs of a saved value and the job's.
    _changes: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, optimizer: Any, group: dict[str, Any], saved: Mapping[str, dict[str, Any]], step: int | None) -> None:
        """`saved` holds the saved groups that this one's parameters were in, each under the name of one of those."""
        options = {name: self._transferable(optimizer, group, settings, name) for name, settings in saved.items()}
        (first, values), *others = options.items()
        for name, other in others:
            if differing := [key for key in {**values, **other} if not is_same(values.get(key), other.get(key))]:
                self.misfits.append(
                    f"{first} and {name} were saved with different {some(differing)}, but here they share one "
                    f"parameter group.{advise(self.request.spelling.not_strict, 'To take those of the first, {}.')}"
                )
        if kinds.kind_of(optimizer) != self.saved_kind and kinds.is_third_party(optimizer):
            if step is not None:
                values["step"] = step
        elif "step" in group:
            values.setdefault("step", 0)
        settings = GroupSettings(group, values)
        self.groups.append(settings)
        self._compare(optimizer, settings, report=bool(first))

    def warnings(self) -> list[str]:
        if not self._changes or self.request.optimizer_settings == "new":
            return []
        changes = "; ".join(f"{key} {some(pairs, 3)}" for key, pairs in self._changes.items())
        advice = advise(self.request.spelling.new_settings, "To train with this job's, {}.")
        return [f"the optimizer keeps its saved settings: {changes}.{advice}"]

    def _transferable(self, optimizer: Any, group: dict[str, Any], saved: dict[str, Any], name: str) -> dict[str, Any]:
        kind = kinds.kind_of(optimizer)
        if saved.get("use_muon", group.get("use_muon")) != group.get("use_muon"):
            self.problems.append(f"{name} is stepped by Muon in one job and by Adam in the other.")
        if kind == self.saved_kind:
            return {key: value for key, value in saved.items() if key not in optimizers.LOCAL_SETTINGS}
        for key in ("amsgrad", "maximize"):
            if saved.get(key) and not kind.startswith("torch.optim."):
                self.problems.append(f"The saved optimizer used {key}, which {kind} does not apply.")
        known = {*group, *optimizers.SCHEDULE_SETTINGS} - optimizers.LOCAL_SETTINGS - {"step"}
        return {key: value for key, value in saved.items() if key in known}

    def _compare(self, optimizer: Any, settings: GroupSettings, report: bool) -> None:
        group, values = settings.group, settings.values
        take_new = self.request.optimizer_settings == "new"
        for key in sorted(_hyperparameters(optimizer) & values.keys() & group.keys()):
            saved, mine = self._as_asked_for(optimizer, key, values, group)
            if is_same(saved, mine) or not (_is_number(saved) and _is_number(mine)):
                continue
            if isinstance(_plain(saved), int) and isinstance(_plain(mine), int) and key != "weight_decay":
                continue  # such as a rank or a block size, which the saved state is shaped by
            # A schedule that is not loaded sets the rate by itself.
            if report and (key != "lr" or self.scheduler is None or self.request.scheduler):
                self._changes.setdefault(key, {})[f"{_plain(saved)} (this job has {_plain(mine)})"] = None
            if take_new and key == "lr" and self.scheduler is not None and saved:
                # The schedule goes on from where it was, at the new height.
                settings.lr_factor = float(mine) / float(saved)
                values["lr"] = values["lr"] * settings.lr_factor
                values |= {name: group[name] for name in optimizers.SCHEDULE_SETTINGS if name in group}
            elif take_new:
                values[key] = group[key]

    def _as_asked_for(self, optimizer: Any, key: str, saved: dict[str, Any], group: dict[str, Any]) -> tuple[Any, Any]:
        """The saved and the live value of a setting, as they were before any schedule moved them."""
        if key not in optimizers.SCHEDULED:
            return saved[key], group[key]
        # DeepSpeed's schedulers take all their values from the job's config, from the next step on.
        if type(self.scheduler).__module__.startswith("deepspeed.") and (key == "lr" or _cycles(self.scheduler)):
            return None, None
        if key != "lr" and "max_momentum" in group:
            return None, None
        if key == "lr":
            for name in ("max_lr", "initial_lr"):
                if name in saved and name in group:
                    return saved[name], group[name]
        default, saved_default = getattr(optimizer, "defaults", {}).get(key), self.hints.defaults.get(key)
        moved = key == "lr" and self.scheduler is not None
        # With no scheduler, the script may move it by hand. Then the job starts from the default that the run had.
        as_before = is_same(default, saved_default) and is_same(group[key], default)
        if saved_default is not None and (moved or as_before):
            return saved_default, default
        return (None, None) if moved else (saved[key], group[key])


def apply(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    """In place: schedulers and DeepSpeed's wrappers hold references to the groups, and CUDA graphs to their tensors."""
    for key, value in values.items():
        live = group.get(key)
        if key in optimizers.SCHEDULED and isinstance(live, torch.Tensor):
            live.copy_(torch.as_tensor(value, dtype=live.dtype))
        elif isinstance(value, torch.Tensor):
            device = live.device if isinstance(live, torch.Tensor) else value.device
            group[key] = value.item() if key == "lr" else value.to(device, copy=True)
        else:
            group[key] = value


def rescale_schedule(scheduler: Any, factors: Sequence[float]) -> None:
    """Move a restored scheduler to new base learning rates. `factors` has one for each of the optimizer's groups."""
    for name in ("base_lrs", "max_lrs", "_last_lr"):
        rates = vars(scheduler).get(name)
        if isinstance(rates, list) and len(rates) == len(factors):
            setattr(scheduler, name, [rate * factor for rate, factor in zip(rates, factors)])
    for value in vars(scheduler).values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, torch.optim.lr_scheduler.LRScheduler):
                rescale_schedule(inner, factors)


def is_same(first: Any, second: Any) -> bool:
    # A learning rate may have been through a float32 tensor on one side.
    if torch.is_tensor(first) != torch.is_tensor(second) and _is_number(first) and _is_number(second):
        return torch.equal(*(torch.as_tensor(value, dtype=torch.float32).cpu() for value in (first, second)))
    first, second = _plain(first), _plain(second)
    return first == second or repr(first) == repr(second)  # NaN is not equal to itself


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_number(value: Any) -> bool:
    value = _plain(value)
    return all(map(_is_number, value)) if isinstance(value, tuple) else type(value) in (int, float)


def _cycles(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "cycle_momentum", False))


def _hyperparameters(optimizer: Any) -> set[str]:
    """What a user can set. Groups also hold running state, such as Prodigy's estimate, which no constructor takes."""
    names = {"lr", "weight_decay"}
    for cls in type(optimizer).__mro__[:-1]:
        if inspect.isfunction(constructor := vars(cls).get("__init__")):
            names.update(inspect.signature(constructor).parameters)
    return names
