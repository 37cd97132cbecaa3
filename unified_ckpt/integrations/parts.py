"""Further models that are saved and loaded with the main one, in one commit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from unified_ckpt.adapters import is_engine, job_for
from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.stateful import StatefulJob, is_stateful
from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import MismatchError, OptionError, some
from unified_ckpt.loading.load import Loaded, prepare
from unified_ckpt.saving.save import Contents
from unified_ckpt.source import Request, Source, advise

# By name: an engine, a module, a (module, optimizer) pair with or without a scheduler, or anything with a state dict.
Parts = Mapping[str, Any]


def checked(parts: Parts | None) -> dict[str, Any]:
    """The parts in the order of their names, which all ranks share."""
    if parts is not None and not isinstance(parts, Mapping):
        raise OptionError(f'Expected parts as a dict such as {{"ema": model}}, got a {type(parts).__name__}.')
    for name, part in (parts or {}).items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise OptionError(f"A part's name must be printable text, got {name!r}.")
        if not (isinstance(part, Job) or _is_model(part) or is_stateful(part)):
            raise OptionError(
                f"The part {name!r} is a {type(part).__name__}. Expected an engine, a module, a (module, optimizer) "
                "pair, or an object with state_dict() and load_state_dict()."
            )
    return dict(sorted((parts or {}).items()))


def contents_of(
    comm: RankGroup, parts: Parts | None, *, optimizer: bool = True, exclude_frozen_with: Job | None = None
) -> dict[str | None, Contents]:
    """`exclude_frozen_with` is the main model, if frozen weights are to be left out."""
    models: dict[str | None, Contents] = {}
    for name, part in _agreed(comm, parts).items():
        job = _job_of(part) or StatefulJob.to_save(comm, part)
        # A model that is all frozen, such as an average of the weights, is a part because its weights change.
        trains = exclude_frozen_with is not None and _trains_by_itself(job, exclude_frozen_with)
        models[name] = Contents(job, optimizer=optimizer, omit=job.frozen_names() if trains else ())
    return models


def load_all(
    comm: RankGroup, main: Job | None, parts: Parts | None, source: Source, request: Request
) -> dict[str | None, Loaded]:
    """Check that all fit, and only then load them. If one meets damage, none can step until a load succeeds."""
    with comm.operation("load"):
        parts = _agreed(comm, parts)
        comm.barrier()
        wanted = _present(comm, parts, source, request)
        if main is not None and (unasked := [name for name in source.parts if name not in wanted]):
            comm.warn(f"{source.label} also holds {_listed(unasked)}, which this load does not ask for and leaves.")
        loads: dict[str | None, Any] = {}
        for name, part in wanted.items():
            stored = source.parts[name]
            job = _job_of(part) or StatefulJob.to_load(comm, part, stored, request)
            loads[name] = prepare(comm, job, stored, replace(request, rng=False))
        # Last, since a part's own code may draw random numbers.
        if main is not None:
            loads[None] = prepare(comm, main, source, request)
        if len(loads) > 1:
            for load in loads.values():
                load.mark_half_loaded()
        for load in loads.values():
            load.fill()
        loaded = {name: load.finish() for name, load in loads.items()}
    for load in loads.values():
        load.mark_whole()
    return loaded


def _agreed(comm: RankGroup, parts: Parts | None) -> dict[str, Any]:
    """Ranks that give other parts are refused at the next exchange."""
    parts = checked(parts)
    comm.defer(list(parts), _check_same)
    return parts


def _check_same(lists: list[list[str]]) -> None:
    for rank in (rank for rank, names in enumerate(lists) if names != lists[0]):
        raise OptionError(f"All ranks must give the same parts: rank 0 has {lists[0]}, rank {rank} has {lists[rank]}.")


def _present(comm: RankGroup, parts: dict[str, Any], source: Source, request: Request) -> dict[str, Any]:
    missing = [name for name in parts if name not in source.parts]
    if missing:
        saved = _listed(list(source.parts)) if source.parts else "no parts"
        message = f"{source.label} does not hold {_listed(missing)}. It was saved with {saved}."
        if request.strict:
            raise MismatchError(message + advise(request.spelling.not_strict, "To leave what was not saved, {}."))
        comm.warn(f"{message} What was not saved is left as it is.")
    return {name: part for name, part in parts.items() if name not in missing}


def _trains_by_itself(job: Job, main: Job) -> bool:
    """A helper that averages weights often holds the main model beside its own frozen copy."""
    of_main = {id(param) for param in main.module.parameters()}
    return any(param.requires_grad and id(param) not in of_main for param in job.module.parameters())


def _is_model(part: Any) -> bool:
    if isinstance(part, tuple | list) and len(part) in (2, 3):
        model, optimizer, scheduler = (*part, None)[:3]
        is_optimizer = optimizer is None or hasattr(optimizer, "param_groups")
        return isinstance(model, torch.nn.Module) and is_optimizer and (scheduler is None or is_stateful(scheduler))
    return isinstance(part, torch.nn.Module)


def _job_of(part: Any) -> Job | None:
    """None for an object that is no model."""
    if isinstance(part, Job):
        return part
    if not _is_model(part):
        return None
    model, *rest = part if isinstance(part, tuple | list) else [part]
    return job_for(model, None, *rest[1:]) if is_engine(model) else job_for(model, *rest)


def _listed(names: list[str]) -> str:
    return f"the part{'s' if names[1:] else ''} {some(map(repr, names), 20)}"
