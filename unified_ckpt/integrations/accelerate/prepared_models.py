"""What an `Accelerator` has prepared, sorted into a main model and parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler

from unified_ckpt.adapters import is_engine, job_for
from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.conventions import folder_names
from unified_ckpt.source import Source


@dataclass
class Trained:
    """A prepared model with its optimizer and scheduler."""

    job: Job
    # How often the scheduler is stepped for each step of the optimizer: once a process, as a rule.
    ticks: int


@dataclass
class _Unit:
    """The models that one optimizer steps, by their numbers. A model that none steps is a unit of its own."""

    models: dict[int, Any] = field(default_factory=dict)
    optimizer: Any = None
    # Stand-ins for the saved parameters that belong to no model, in a job that has no optimizer to hold them.
    unheld: list[torch.nn.Parameter] = field(default_factory=list)


def prepared(accelerator: Any, to_load: Source | None = None) -> tuple[dict[str | None, Trained], dict[str, Any]]:
    """The models by part name, the first under None, and the schedulers that go with none of them."""
    schedulers = dict(enumerate(accelerator._schedulers))
    trained: dict[str | None, Trained] = {}
    for name, unit in _units(accelerator, to_load).items():
        number = next((number for number, s in schedulers.items() if _drives(s, unit.optimizer)), None)
        scheduler: Any = None if number is None else schedulers.pop(number)
        repeats = type(scheduler) is AcceleratedScheduler and scheduler.step_with_optimizer
        ticks = accelerator.num_processes if repeats and not scheduler.split_batches else 1
        module = _module_of(accelerator, name, unit)
        job = job_for(module, unit.optimizer, scheduler, accelerator.scaler, as_of_last_step=True)
        trained[name if trained else None] = Trained(job, ticks)
    return trained, {f"scheduler_{number}": scheduler for number, scheduler in schedulers.items()}


def _units(accelerator: Any, to_load: Source | None) -> dict[str, _Unit]:
    free = dict(enumerate(accelerator._models))
    units: dict[int, _Unit] = {}
    without_model: dict[str, _Unit] = {}
    for position, optimizer in enumerate(accelerator._optimizers):
        stepped = [number for number, model in free.items() if _steps(optimizer, model)]
        unit = _Unit({number: free.pop(number) for number in stepped}, optimizer)
        if stepped:
            units[stepped[0]] = unit
        else:
            without_model[f"optimizer_{position}"] = unit
    # A script that only evaluates has no optimizer to tell which models were saved as one.
    for saved in to_load.models().values() if to_load and not accelerator._optimizers else ():
        if joint := _saved_as_one(saved, free):
            units[min(joint.models)] = joint
            free = {number: model for number, model in free.items() if number not in joint.models}
    units |= {number: _Unit({number: model}) for number, model in free.items()}
    named = {folder_names.further_model(number): units[number] for number in sorted(units)} | without_model
    return named or {"": _Unit()}


def _saved_as_one(saved: Source, models: dict[int, Any]) -> _Unit | None:
    """None unless the weights have the names that `_module_of` gives to several models, or to loose parameters."""
    weights = saved.catalog.weights()
    roots = {name.partition(".")[0] for name in weights}
    found = {number: model for number, model in models.items() if folder_names.further_model(number) in roots}
    own_names = {name for model in found.values() for name, _ in unwrap(model).named_children()}
    if not found or roots & own_names:
        return None
    shapes = takewhile(bool, (weights.get(_loose_name(index)) for index in count()))
    unheld = [torch.nn.Parameter(torch.empty(info.shape, dtype=info.dtype)) for info in shapes if info]
    return _Unit(found, unheld=unheld)


def _loose_name(index: int) -> str:
    return f"parameter_{index}"


def _module_of(accelerator: Any, name: str, unit: _Unit) -> torch.nn.Module:
    """The one model, or a module over all that the optimizer steps."""
    models = list(unit.models.values())
    owned = {id(param) for model in models for param in model.parameters()}
    loose = [] if any(map(is_engine, models)) else [p for p in _params_of(unit.optimizer) if id(p) not in owned]
    loose += unit.unheld
    if len(models) == 1 and not loose:
        return models[0]
    # Kept, since what we remember of a model between two calls is on its module.
    holder = vars(accelerator).setdefault("_unified_holders", {}).setdefault(name, torch.nn.Module())
    holder._modules = {folder_names.further_model(number): model for number, model in unit.models.items()}
    holder._parameters = {_loose_name(index): param for index, param in enumerate(loose)}
    return holder


def _params_of(optimizer: Any) -> list[Any]:
    return [] if optimizer is None else [param for group in optimizer.param_groups for param in group["params"]]


def _steps(optimizer: Any, model: Any) -> bool:
    if is_engine(model):
        return optimizer.optimizer is model.optimizer
    return not set(map(id, model.parameters())).isdisjoint(map(id, _params_of(optimizer)))


def _drives(scheduler: Any, optimizer: Any) -> bool:
    driven = getattr(scheduler.scheduler, "optimizer", None)
    return optimizer is not None and getattr(driven, "param_groups", None) is optimizer.param_groups
