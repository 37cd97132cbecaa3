"""What the engine, Trainer, Accelerate and plain PyTorch entry points share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from unified_ckpt import variable
from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import OptionError, log
from unified_ckpt.fragment import Catalog
from unified_ckpt.integrations.parts import Parts, load_all
from unified_ckpt.loading.load import Loaded
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager, ResumeTerms
from unified_ckpt.manager.places import Locations, resumer_of
from unified_ckpt.manager.registry import registry
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.manager.screening import Screening
from unified_ckpt.options import VARIABLE, Options
from unified_ckpt.planning.replicas import refuse_far
from unified_ckpt.planning.save_plan import plan_save
from unified_ckpt.saving import signals
from unified_ckpt.source import Request
from unified_ckpt.storage import Location, open_store

# Set while Trainer builds its engine, which it then checks and saves by itself.
managed: ContextVar[bool] = ContextVar("managed", default=False)


def request_for(optimizer: bool, scheduler: bool, module_only: bool, strict: bool) -> Request:
    rest = not module_only
    return Request(optimizer and rest, scheduler and rest, progress=rest, rng=optimizer and rest, strict=strict)


def with_options(request: Request, options: Options) -> Request:
    """What the options add to a call's own arguments."""
    optimizer = request.optimizer and options.load_optimizer_states
    return replace(
        request,
        optimizer=optimizer,
        rng=request.rng and optimizer,
        strict=request.strict and options.strict,
        optimizer_settings=options.optimizer_settings,
        rank_state=options.rank_state,
    )


@contextmanager
def saving_operation(comm: RankGroup, doing: str) -> Iterator[None]:
    """A signal handler that saves must not start before the ranks have ended this together."""
    with signals.held_back(), comm.operation(doing):
        yield


def manager_for_path(
    comm: RankGroup, path: Location, policy: RetentionPolicy, pin: bool = False
) -> tuple[CheckpointManager, Target]:
    """Only a caller who asks for retention has said that the folder above the save is ours to change."""
    root, tag = open_store(path).parent() if policy.keep else (open_store(path), None)
    return CheckpointManager(comm, root, policy=policy), Target(tag, pinned=pin)


def rank_group_for(options: Options, overrides: Mapping[str, Any]) -> RankGroup:
    """A rank group to raise errors through, even if the overrides turn out to be bad on this rank alone."""
    try:
        return RankGroup(options.updated({k: v for k, v in overrides.items() if k == "timeout"}).timeout)
    except OptionError:
        return RankGroup(options.timeout)


def refuse_trainer_options(options: Options) -> None:
    if options.remote_dir is not None:
        raise OptionError("'remote_dir' is an option of Trainer. Here, give the URL as the folder to save in.")
    if options.local_dir is not None:
        raise OptionError("'local_dir' is an option of Trainer. Here, save in that folder too, and load from a list.")
    if options.auto_resume and registry.first_time("auto_resume outside Trainer"):
        log.warning("'auto_resume' is an option of Trainer. This job resumes only if its own code loads a checkpoint.")


def check_at_start(
    comm: RankGroup, job: Job, options: Options, omit: Collection[str], states: Mapping[str, Any]
) -> Catalog:
    """Do all of a save but the writing, so that a job that cannot be saved fails before it has trained."""
    comm.bind(job.device, job.process_groups())
    with torch.no_grad():
        job.check_optimizer(options.gather_optimizer)
        job.note_first_values()
        capture = job.capture(omit=omit)
        capture.states.update(states)
        plan = plan_save(comm, capture)
    refuse_far(plan.gaps)
    if comm.rank == 0:
        _log_switched_on()
    return plan.catalog


@functools.cache
def _log_switched_on() -> None:
    """Nothing in a program says so when the variable alone switches us on. Libraries' logs show only warnings."""
    value = os.environ.get(VARIABLE)
    if value and variable.normalized(value) != "0":
        log.warning("unified_ckpt is on (%s=%s): this job writes unified checkpoints.", VARIABLE, value.strip())


def resume(
    comm: RankGroup,
    make_job: Callable[[], Job],
    parts: Parts | None,
    location: Locations,
    tag: str | None,
    request: Request,
    options: Options,
    has_optimizer: bool = True,
) -> Loaded:
    """Load the checkpoint meant or, if the latest was meant and is damaged, the one before."""
    is_list = isinstance(location, list | tuple)
    screening = Screening(options.on_divergence if is_list else "warn")
    return resumer_of(comm, location).resume(
        tag,
        lambda source: load_all(comm, make_job(), parts, source, request)[None],
        ResumeTerms(screening, continues=request.progress, has_optimizer=has_optimizer),
    )
