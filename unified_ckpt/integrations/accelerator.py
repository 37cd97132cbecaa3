"""`Accelerator.save_state` and `load_state`."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler

from unified_ckpt.adapters import is_engine, job_for
from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CorruptCheckpointError, JobStateError, MismatchError, OptionError, UnsupportedError
from unified_ckpt.format.manifest import MANIFEST
from unified_ckpt.integrations import accelerated_schedule
from unified_ckpt.integrations.common import check_at_start, managed, refuse_trainer_options, request_for
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.loading.load import load
from unified_ckpt.manager import retention
from unified_ckpt.manager.search import Locator
from unified_ckpt.options import FLAG, Options, from_deepspeed_config, switched
from unified_ckpt.saving import background
from unified_ckpt.saving.save import Contents, Target, save
from unified_ckpt.source import Match, Request, Source
from unified_ckpt.storage import Store, open_store

REQUIRED_NAMES = [
    (
        "0",
        "accelerate.accelerator:Accelerator",
        "prepare() save_state(output_dir) load_state(input_dir) _models _optimizers _schedulers _dataloaders "
        "_custom_objects _save_model_state_pre_hook _load_model_state_pre_hook",
    ),
    ("0", "accelerate.scheduler:AcceleratedScheduler", "scheduler step_with_optimizer split_batches"),
    ("0", "accelerate.data_loader:BatchSamplerShard", "batch_sampler even_batches process_index num_processes"),
    ("0", "accelerate.data_loader:SeedableRandomSampler", "initial_seed"),
]


def install(patches: Patches) -> None:
    patches.wrap(Accelerator, "__init__", _construct)
    patches.wrap(Accelerator, "prepare", _prepare)
    patches.wrap(Accelerator, "save_state", _save_state)
    patches.wrap(Accelerator, "load_state", _load_state)


@dataclass
class _Trained:
    """A prepared model with its optimizer and scheduler. The first is saved in the folder, the others below it."""

    job: Job
    # How often the scheduler is stepped for each step of the optimizer: once a process, as a rule.
    ticks: int


def _options(accelerator: Any) -> Options | None:
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    configured = from_deepspeed_config(plugin.deepspeed_config if plugin else {})
    return switched(getattr(accelerator, "_unified_switch", None), FLAG, configured)


def _construct(original: Original, accelerator: Any, *args: Any, unified_checkpoint: Any = None, **kwargs: Any) -> None:
    switched(unified_checkpoint, FLAG)
    original(accelerator, *args, **kwargs)
    accelerator._unified_switch = unified_checkpoint


def _prepare(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    known = len(accelerator._optimizers)
    prepared = original(accelerator, *args, **kwargs)
    trains = len(accelerator._optimizers) > known and accelerator._models and not managed.get()
    if trains and (options := _options(accelerator)):
        comm = RankGroup(options.timeout)
        with comm.operation("Accelerator.prepare"):
            refuse_trainer_options(options)
            for part in _parts(accelerator, complete=False):
                check_at_start(comm, part.job, options, part.job.frozen_names(), {})
    return prepared


def _parts(accelerator: Any, complete: bool = True) -> list[_Trained]:
    parts = []
    used: set[int] = set()
    for model in accelerator._models:
        params = set(map(id, model.parameters()))
        optimizers = [
            optimizer
            for optimizer in accelerator._optimizers
            if (optimizer.optimizer is model.optimizer if is_engine(model) else _steps_any(optimizer, params))
        ]
        schedulers = [s for s in accelerator._schedulers if any(_drives(s, o) for o in optimizers)]
        if optimizers[1:] or schedulers[1:]:
            raise UnsupportedError("Unified checkpoints take one optimizer and one scheduler for each prepared model.")
        if used.intersection(map(id, optimizers)):
            raise UnsupportedError("One optimizer steps several prepared models. Prepare them as one torch.nn.Module.")
        used.update(map(id, optimizers + schedulers))
        optimizer, scheduler = (found[0] if found else None for found in (optimizers, schedulers))
        repeats = any(
            type(s) is AcceleratedScheduler and s.step_with_optimizer and not s.split_batches for s in schedulers
        )
        ticks = accelerator.num_processes if repeats else 1
        parts.append(_Trained(job_for(model, optimizer, scheduler, accelerator.scaler), ticks))
    strays = [x for x in accelerator._optimizers + accelerator._schedulers if id(x) not in used]
    if complete and (strays or not parts):
        raise UnsupportedError("Each prepared optimizer and scheduler must belong to a prepared model.")
    return parts


def _steps_any(optimizer: Any, params: set[int]) -> bool:
    return any(id(param) in params for group in optimizer.param_groups for param in group["params"])


def _drives(scheduler: Any, optimizer: Any) -> bool:
    driven = getattr(scheduler.scheduler, "optimizer", None)
    return getattr(driven, "param_groups", None) is optimizer.param_groups


def _stateful_loaders(accelerator: Any) -> list[Any]:
    return [loader for loader in accelerator._dataloaders if getattr(loader, "use_stateful_dataloader", False)]


def _save_state(original: Original, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (options := _options(accelerator)) is None:
        return original(accelerator, output_dir, *args, **kwargs)
    comm, project = RankGroup(options.timeout), accelerator.project_configuration
    with comm.operation("save_state"):
        if not accelerator.sync_gradients:
            raise JobStateError(
                "Gradients are half accumulated. Call save_state when accelerator.sync_gradients is true."
            )
        target = _target(accelerator, comm, output_dir, options)
        if project.automatic_checkpoint_naming:
            options = options.updated({"keep_last": project.total_limit or options.keep_last})
        parts = _parts(accelerator)
        if options.keep_last and parts[1:]:
            root = target.root.anchored()
            target.then = lambda comm, disk_leader: _remove_further_models(root, len(parts)) if disk_leader else None
        background.settle()
        for hook in accelerator._save_model_state_pre_hook.values():
            os.makedirs(target.folder.location, exist_ok=True)
            hook(accelerator._models, [{} for _ in parts], target.folder.location)
        token = comm.broadcast(secrets.token_hex(8))
        shared = {
            "accelerate": {"iteration": project.iteration + 1, "models": len(parts)},
            "registered": [thing.state_dict() for thing in accelerator._custom_objects],
            "loaders": [loader.state_dict() for loader in _stateful_loaders(accelerator)],
        }
        # The first model goes last, since its manifest commits the whole.
        for number, part in reversed(list(enumerate(parts))):
            schedule = accelerated_schedule.record(part.job.scheduler, part.ticks, _global_batch(accelerator))
            states = {"part": {"token": token, **schedule}}
            omit = part.job.frozen_names() if kwargs.get("exclude_frozen_parameters") else ()
            place = Target(target.folder.child(f"model_{number}")) if number else target
            save(comm, part.job, place, options, Contents(states if number else states | shared, omit=omit))
    project.iteration += 1
    return target.folder.location


def _remove_further_models(root: Store, count: int) -> None:
    """Retention has removed the first model of each expired checkpoint, and leaves folders that hold more."""
    further = {f"model_{number}" for number in range(1, count)}
    with retention.best_effort():
        for folder in map(root.child, root.entries()):
            if folder.entries().keys() == further and not folder.is_link():
                for name in further:
                    retention.remove_save(folder.child(name))
                folder.tidy()


def _target(accelerator: Any, comm: RankGroup, output_dir: Any, options: Options) -> Target:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        store = open_store(output_dir)
        return Target(*store.parent()) if options.keep_last else Target(store)
    locator = Locator(comm, os.path.join(accelerator.project_dir, "checkpoints"))
    target = Target(locator.root, f"checkpoint_{accelerator.save_iteration}")
    if MANIFEST in locator.entries(target.folder):
        raise OptionError(f"{target.folder.location} exists. Resume with load_state, or set a later iteration.")
    return target


def _load_state(original: Original, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    location = input_dir
    if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
        location = os.path.join(accelerator.project_dir, "checkpoints")
    comm = RankGroup((_options(accelerator) or Options()).timeout)
    with comm.operation("load_state"):
        if location is not None and (locator := Locator(comm, location)).holds_unified(None):
            strict = kwargs.get("strict", True) and kwargs.get("load_module_strict", True)
            optimizer, scheduler = (kwargs.get(f"load_{part}_states", True) for part in ("optimizer", "lr_scheduler"))
            request = request_for(optimizer, scheduler, kwargs.get("load_module_only", False), strict)
            return locator.use_first(None, lambda source: _load_all(accelerator, comm, source, request))
    return original(accelerator, input_dir, *args, **kwargs)


def _load_all(accelerator: Any, comm: RankGroup, source: Source, request: Request) -> None:
    parts, states = _parts(accelerator), source.states()
    saved = states.get("accelerate", {"models": 1})
    counts = (saved["models"], len(states.get("registered", [])))
    if counts != (len(parts), len(accelerator._custom_objects)):
        raise MismatchError(
            f"{source.path} holds {counts[0]} models and {counts[1]} registered objects. "
            f"This accelerator has {len(parts)} and {len(accelerator._custom_objects)}."
        )
    sources = [source, *(Locator(comm, f"{source.path}/model_{n}").newest() for n in range(1, len(parts)))]
    for other in sources[1:]:
        if other.states()["part"]["token"] != states["part"]["token"]:
            raise CorruptCheckpointError(f"{other.path} is from another save than {source.path}.")
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(list(accelerator._models), source.path)
    for part, stored in reversed(list(zip(parts, sources))):
        match = load(comm, part.job, stored, request).match
        if request.scheduler and part.job.scheduler is not None:
            then, batch = match.states.get("part", {}), _global_batch(accelerator)
            if warning := accelerated_schedule.carry_on(part.job.scheduler, part.ticks, batch, then):
                comm.warn(warning)
    _restore_the_rest(accelerator, comm, match)


def _restore_the_rest(accelerator: Any, comm: RankGroup, match: Match) -> None:
    saved = match.states.get("accelerate", {})
    accelerator.step = 0  # a save is between optimizer steps, and accumulation may have changed
    accelerator.project_configuration.iteration = max(accelerator.save_iteration, saved.get("iteration", 0))
    for thing, state in zip(accelerator._custom_objects, match.states.get("registered", [])):
        thing.load_state_dict(state)
    loaders = _stateful_loaders(accelerator)
    if loaders and not match.same_ranks:
        comm.warn("A stateful data loader's position holds only on the ranks that saved it, so it starts afresh.")
        return
    for loader, state in zip(loaders, match.states.get("loaders", [])):
        loader.load_state_dict(state)


def _global_batch(accelerator: Any) -> int | None:
    """Taking the first prepared loader to be the one that trains."""
    with suppress(IndexError, AttributeError, TypeError):
        return accelerator._dataloaders[0].total_batch_size * accelerator.gradient_accumulation_steps
    return None
