"""The functions of the package's top level."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from unified_ckpt.adapters import job_for
from unified_ckpt.adapters.splits import Split as Split
from unified_ckpt.adapters.splits import declare_splits as declare_splits
from unified_ckpt.checkpoint import Checkpoint
from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import OptionError
from unified_ckpt.exporters.optimizer_file import Keys
from unified_ckpt.importers.translation import prepared
from unified_ckpt.integrations.common import rank_group_for, refuse_trainer_options, resume
from unified_ckpt.manager.search import open_source
from unified_ckpt.options import DEFAULT_TIMEOUT, Options
from unified_ckpt.saving import gather
from unified_ckpt.saving import save as saving
from unified_ckpt.saving.save import Contents, Saved, Target
from unified_ckpt.source import Request
from unified_ckpt.storage import Location, open_store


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
    **options: Any,
) -> Saved:
    """Save a plain, DDP or FSDP2 model and its optimizer to the folder `path`. All ranks call."""
    comm = rank_group_for(Options(), options)
    with comm.operation("save"):
        chosen = Options().updated(options, "save()")
        refuse_trainer_options(chosen)
        if step is not None and (not isinstance(step, int) or step < 0):
            raise OptionError(f"Bad value {step!r} for 'step': expected a whole number.")
        job = job_for(model, optimizer, scheduler, scaler)
        store = open_store(path)
        # Only a caller who asks for retention has said that the folder above is ours to look into.
        target = Target(*store.parent()) if chosen.keep_last else Target(store)
        states = {} if client_state is None else {"client_state": client_state}
        omit = job.frozen_names() if exclude_frozen_parameters else ()
        return saving.save(comm, job, target, chosen, Contents(states, omit=omit, step=step))


def load(
    path: Location,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    load_optimizer_states: bool = True,
    strict: bool = True,
    **options: Any,
) -> tuple[str, Any]:
    """Load the checkpoint at `path`, or the latest under it, in place. Returns its path and the client state."""
    comm = rank_group_for(Options(), options)
    with comm.operation("load"):
        Options().updated(options, "load()")
        resuming = load_optimizer_states and job_for(model, optimizer).param_groups() is not None
        request = Request(optimizer=load_optimizer_states, rng=resuming, strict=strict)
        loaded = resume(comm, lambda: job_for(model, optimizer, scheduler, scaler), path, None, request)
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

    `keys="index"` gives torch's integer keys, `masters=True` adds the fp32 weights, and a name that ends in
    `.safetensors` gives that format.
    """
    comm = RankGroup(Options().updated({"timeout": timeout}, "gather_optimizer()").timeout)
    with comm.operation("gather_optimizer"):
        return gather.gather_optimizer(comm, job_for(model, optimizer), file, keys=keys, masters=masters)


def open(
    path: Location, tag: str | None = None, *, names: str | None = None, facts: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Any checkpoint that can be read, lazily and with no process group.

    For Megatron-DeepSpeed and InternLM, `names` may be "transformers", and `facts` gives what the files lack.
    """
    return Checkpoint(prepared(open_source(path, tag, facts), names))
