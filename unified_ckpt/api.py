"""The functions of the package's top level."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from unified_ckpt.adapters import job_for
from unified_ckpt.adapters.splits import Split as Split
from unified_ckpt.adapters.splits import declare_splits as declare_splits
from unified_ckpt.checkpoint import Checkpoint
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.errors import OptionError
from unified_ckpt.exporters.optimizer_file import Keys
from unified_ckpt.importers.translation import prepared
from unified_ckpt.integrations.common import (
    manager_for_path,
    rank_group_for,
    refuse_trainer_options,
    resume,
    saving_operation,
    with_options,
)
from unified_ckpt.integrations.parts import Parts, contents_of
from unified_ckpt.manager.places import Locations
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.manager.search import open_source
from unified_ckpt.options import DEFAULT_TIMEOUT, Options, parse_switch
from unified_ckpt.saving import gather
from unified_ckpt.saving.background import Saved as Saved
from unified_ckpt.saving.save import Contents
from unified_ckpt.source import Request
from unified_ckpt.storage import Location


def save(
    path: Location,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    client_state: Any = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    step: int | None = None,
    exclude_frozen_parameters: bool = False,
    parts: Parts | None = None,
    pin: bool = False,
    **options: Any,
) -> Saved:
    """Save a plain, DDP or FSDP2 model and its optimizer. All ranks call, between two optimizer steps.

    Args:
        path: The checkpoint's folder, or an s3://, gs:// or oss:// URL.
        model: The model, with or without its wrapper.
        optimizer: Leave it out to save weights alone.
        client_state: Plain data of your own, which `load` returns.
        scheduler: The learning-rate scheduler.
        scaler: The `GradScaler`.
        step: The number of steps trained. It orders checkpoints that no run relates.
        exclude_frozen_parameters: Leave out the parameters that are not trained, such as the base of a LoRA model.
        parts: Further things for the same commit, by name. Each is an engine, a module, a (module, optimizer) pair,
            or an object with `state_dict()` and `load_state_dict()`.
        pin: Retention neither deletes nor counts this save.
        **options: Options such as `async_save`. `keep_last` counts the checkpoints beside `path`.

    Returns:
        The checkpoint's `path`, and a `wait()` for a background save.

    Example:
        >>> unified_ckpt.save(f"run/step-{step}", model, optimizer, step=step, keep_last=2)
    """
    comm = rank_group_for(Options(), options)
    with saving_operation(comm, "save"):
        chosen = Options().updated(options, "save()")
        refuse_trainer_options(chosen)
        if step is not None and (not isinstance(step, int) or step < 0):
            raise OptionError(f"Bad value {step!r} for 'step': expected a whole number.")
        job = job_for(model, optimizer, scheduler, scaler)
        manager, target = manager_for_path(comm, path, RetentionPolicy(chosen.keep_last), parse_switch(pin, "pin"))
        states = {} if client_state is None else {sections.CLIENT_STATE: client_state}
        main = Contents(job, states, omit=job.frozen_names() if exclude_frozen_parameters else (), step=step)
        further = contents_of(comm, parts, exclude_frozen_with=job if exclude_frozen_parameters else None)
        return manager.save(target, {None: main, **further}, chosen)


def load(
    path: Locations,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    parts: Parts | None = None,
    load_optimizer_states: bool = True,
    strict: bool = True,
    **options: Any,
) -> tuple[str, Any]:
    """Load a checkpoint into a model and its optimizer in place, whatever layout saved it. All ranks call.

    Args:
        path: A checkpoint's folder or URL. Given the folder above, the newest whole checkpoint in it is taken.
            Given a list of folders, the newest that is whole in any of them is.
        model: The model, already wrapped as it will train.
        optimizer: Leave it out to load weights alone.
        scheduler: The learning-rate scheduler.
        scaler: The `GradScaler`.
        parts: Further things to load, under the names that they were saved with.
        load_optimizer_states: If false, the optimizer and the random generators stay as they are.
        strict: If false, tensors and parts that do not fit are left as they are, with a warning.
        **options: Options such as `optimizer_settings`, `rank_state` and `timeout`.

    Returns:
        The checkpoint's path, and the client state.

    Raises:
        CheckpointNotFoundError: There is nothing at the path, or it is a run's folder in which no save was committed.

    Example:
        >>> path, client_state = unified_ckpt.load("run", model, optimizer, scheduler=scheduler)
    """
    comm = rank_group_for(Options(), options)
    with comm.operation("load"):
        chosen = Options().updated(options, "load()")
        has_optimizer = job_for(model, optimizer).param_groups() is not None
        resuming = load_optimizer_states and has_optimizer
        request = with_options(Request(optimizer=load_optimizer_states, rng=resuming, strict=strict), chosen)
        make_job = partial(job_for, model, optimizer, scheduler, scaler)
        loaded = resume(comm, make_job, parts, path, None, request, chosen, has_optimizer)
    return loaded.path, loaded.client_state


def gather_optimizer(
    file: Location,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    keys: Keys = "name",
    masters: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> str:
    """Write the whole optimizer state of an engine, or of a model and its optimizer, to one file. All ranks call.

    Args:
        file: The file's path or URL. A name that ends in `.safetensors` gives that format, and any other torch's.
        model: An engine, or a model.
        optimizer: The model's optimizer. An engine brings its own.
        keys: "name" for the parameters' names, or "index" for the numbers that `optimizer.load_state_dict` takes.
        masters: Add the fp32 weights.
        timeout: Seconds to wait for another rank.

    Returns:
        The file's path.

    Example:
        >>> unified_ckpt.gather_optimizer("optimizer.pt", engine)
    """
    comm = RankGroup(Options().updated({"timeout": timeout}, "gather_optimizer()").timeout)
    with comm.operation("gather_optimizer"):
        return gather.gather_optimizer(comm, job_for(model, optimizer), file, keys=keys, masters=masters)


def open(
    path: Location, tag: str | None = None, *, names: str | None = None, facts: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open any checkpoint that can be read, ours or another program's, lazily and with no process group.

    Args:
        path: A checkpoint's folder or URL, or a run's for the newest checkpoint in it.
        tag: The checkpoint's name in the run's folder.
        names: For Megatron-DeepSpeed and InternLM, "transformers" gives the tensors that library's names.
        facts: For those two, what their files do not record, such as the number of attention heads.

    Example:
        >>> checkpoint = unified_ckpt.open("run")
        >>> checkpoint.weights["lm_head.weight"], checkpoint.parts["critic"].step
    """
    return Checkpoint(prepared(open_source(path, tag, facts), names))
