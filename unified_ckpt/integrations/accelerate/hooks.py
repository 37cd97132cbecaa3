"""`Accelerator.save_state` and `load_state`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler

from unified_ckpt.adapters import is_engine
from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.backends import refused_backend
from unified_ckpt.conventions import sections
from unified_ckpt.errors import MismatchError, OptionError
from unified_ckpt.format.manifest import MANIFEST
from unified_ckpt.importers.huggingface.accelerate import count_processes
from unified_ckpt.integrations.accelerate import main_process, schedule
from unified_ckpt.integrations.accelerate.model_files import ModelFiles, call_load_hooks
from unified_ckpt.integrations.accelerate.own_state import stateful_loaders
from unified_ckpt.integrations.accelerate.prepared_models import prepared
from unified_ckpt.integrations.common import (
    check_at_start,
    managed,
    manager_for_path,
    refuse_trainer_options,
    request_for,
    saving_operation,
    with_options,
)
from unified_ckpt.integrations.parts import contents_of, load_all
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.manager import stock_saves
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager, ResumeTerms
from unified_ckpt.manager.naming import ACCELERATE
from unified_ckpt.manager.registry import settle
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.options import FLAG, Options, from_deepspeed_config, switched
from unified_ckpt.saving.background import Saved
from unified_ckpt.saving.save import Contents
from unified_ckpt.source import Match, Request, Source, Spelling
from unified_ckpt.storage import Store, open_store

# The section in which each model records how its scheduler is stepped.
_SCHEDULE = "part"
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
    result = original(accelerator, *args, **kwargs)
    trains = len(accelerator._optimizers) > known and accelerator._models and not managed.get()
    if trains and (options := _options(accelerator)):
        comm = RankGroup(options.timeout)
        with comm.operation("Accelerator.prepare"):
            refuse_trainer_options(options)
            for model in prepared(accelerator)[0].values():
                check_at_start(comm, model.job, options, model.job.frozen_names(), {})
            if accelerator.project_configuration.automatic_checkpoint_naming and accelerator.project_dir:
                _numbered_run(accelerator, comm, options).check_folder()
    return result


def _numbered_run(accelerator: Any, comm: RankGroup, options: Options) -> CheckpointManager:
    keep = accelerator.project_configuration.total_limit or options.keep_last
    root = open_store(os.path.join(accelerator.project_dir, "checkpoints"))
    return CheckpointManager(comm, root, ACCELERATE, RetentionPolicy(keep, whole_folders=True, model_folders=True))


def _next_numbered(manager: CheckpointManager, project: Any) -> Target:
    """A run that has gone back to an earlier checkpoint goes on after those that it has left."""
    while _holds_a_save(manager, folder := manager.root.child(f"checkpoint_{project.iteration}")):
        if not manager.has_resumed():
            raise OptionError(f"{folder.location} exists. Resume with load_state, or set a later iteration.")
        project.iteration += 1
    return Target(f"checkpoint_{project.iteration}")


def _holds_a_save(manager: CheckpointManager, folder: Store) -> bool:
    names = manager.locator.entries(folder)
    return MANIFEST in names or stock_saves.may_hold_one(names)


def _save_state(original: Original, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (options := _options(accelerator)) is None:
        return original(accelerator, output_dir, *args, **kwargs)
    project, alone = accelerator.project_configuration, main_process.saves_alone(accelerator)
    comm = RankGroup(options.timeout, alone=alone)
    with saving_operation(comm, "save_state"):
        if project.automatic_checkpoint_naming:
            settle()
            manager = _numbered_run(accelerator, comm, options)
            target = _next_numbered(manager, project)
        else:
            manager, target = manager_for_path(comm, output_dir, RetentionPolicy(options.keep_last, model_folders=True))
        folder = target.folder_in(manager.root).location
        files = ModelFiles(accelerator, safe_serialization=args[0] if args else kwargs.get("safe_serialization", True))

        def prepare() -> None:
            settle()
            files.call_hooks(folder)

        def commit() -> Saved:
            # Stock saves in mid-accumulation too. An engine gives this warning by itself.
            if not accelerator.sync_gradients and not any(map(is_engine, accelerator._models)):
                comm.warn(
                    f"Gradients are half accumulated, so {folder} holds the job as of its last step, and a resume does "
                    "not get the gradients since then. Call save_state when accelerator.sync_gradients is true."
                )
            left_out = Job.frozen_names if kwargs.get("exclude_frozen_parameters") else files.frozen_base
            models = _contents(accelerator, comm, left_out, alone)
            if options.save_model_weights:
                files.warn_of_stock_files(comm, folder)
                files.add_to(models)
            return manager.save(target, models, options)

        if alone:
            main_process.save(accelerator, options, prepare, commit)
        else:
            prepare()
            commit()
    project.iteration += 1
    return folder


def _contents(
    accelerator: Any, comm: RankGroup, left_out: Callable[[Job], list[str]], alone: bool
) -> dict[str | None, Contents]:
    trained, schedulers = prepared(accelerator)
    shared: dict[str, Any] = {
        sections.ACCELERATE: {"iteration": accelerator.save_iteration + 1, "models": len(accelerator._models)},
        "registered": [thing.state_dict() for thing in accelerator._custom_objects],
        "loaders": [loader.state_dict() for loader in stateful_loaders(accelerator)],
    }
    if not accelerator.sync_gradients:
        shared[sections.ACCELERATE] |= {"step": accelerator.step, "of": accelerator.gradient_accumulation_steps}
    if alone:
        shared[sections.SAVED_ALONE] = {"processes": accelerator.num_processes}
    models: dict[str | None, Contents] = {}
    for name, model in trained.items():
        stepping = schedule.record(model.job.scheduler, model.ticks, _global_batch(accelerator))
        states = {_SCHEDULE: stepping, **(shared if name is None else {})}
        models[name] = Contents(model.job, states, omit=left_out(model.job))
    return models | contents_of(comm, schedulers)


def _load_state(original: Original, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if input_dir is None and not accelerator.project_configuration.automatic_checkpoint_naming:
        return original(accelerator, input_dir, *args, **kwargs)
    if _options(accelerator) is None and refused_backend():
        return original(accelerator, input_dir, *args, **kwargs)
    options = _options(accelerator) or Options()
    comm = RankGroup(options.timeout)
    with comm.operation("load_state"):
        if input_dir is None:
            manager = _numbered_run(accelerator, comm, options)
        else:
            manager = CheckpointManager(comm, open_store(input_dir))
        locator = manager.locator
        # Stock would load the model file of a first save that never finished, and fail only then.
        if locator.holds_unified(None) or (locator.finds_nothing(None) and locator.holds_any_unified()):
            strict = kwargs.get("strict", True) and kwargs.get("load_module_strict", True)
            optimizer, scheduler = (kwargs.get(f"load_{part}_states", True) for part in ("optimizer", "lr_scheduler"))
            request = with_options(
                request_for(optimizer, scheduler, kwargs.get("load_module_only", False), strict), options
            )
            request = replace(request, spelling=Spelling.as_keys_of(f"Accelerator({FLAG}={{...}})"))
            return manager.resume(None, lambda source: _load(accelerator, comm, source, request), ResumeTerms())
        if locator.finds_nothing(None):
            manager.note_nothing_found(None)
        folder = locator.meant(None)
        processes = count_processes(locator.entries(folder)) if folder else 0
    result = original(accelerator, input_dir, *args, **kwargs)
    if _options(accelerator) is not None:
        manager.note_stock_resume()
        _carry_on_from_stock(accelerator, comm, processes)
    return result


def _carry_on_from_stock(accelerator: Any, comm: RankGroup, processes: int) -> None:
    for wrapper in accelerator._schedulers:
        if type(wrapper) is AcceleratedScheduler and wrapper.step_with_optimizer and not wrapper.split_batches:
            warning = schedule.carry_on_from_stock(wrapper.scheduler, accelerator.num_processes, processes)
            if warning:
                comm.warn(warning)


def _load(accelerator: Any, comm: RankGroup, source: Source, request: Request) -> None:
    saved, registered = len(source.states().get("registered", [])), len(accelerator._custom_objects)
    if saved != registered:
        raise MismatchError(f"{source.path} holds {saved} registered objects. This accelerator has {registered}.")
    call_load_hooks(accelerator, source.path)
    trained, schedulers = prepared(accelerator, source)
    parts: dict[str, Any] = {name: model.job for name, model in trained.items() if name is not None}
    alone = source.section(sections.SAVED_ALONE)
    added = main_process.AddedState(comm, source, alone["processes"]) if alone else None
    parts |= schedulers if request.scheduler else {}
    loaded = load_all(comm, trained[None].job, parts, source, replace(request, rng=request.rng and not added))
    if request.scheduler and _SCHEDULE not in loaded[None].match.states:  # converted from stock files
        _carry_on_from_stock(accelerator, comm, source.catalog.world_size)
    for name, model in trained.items():
        then = loaded[name].match.states.get(_SCHEDULE) if name in loaded else None
        if then is not None and request.scheduler and model.job.scheduler is not None:
            batch = _global_batch(accelerator)
            if warning := schedule.carry_on(model.job.scheduler, model.ticks, batch, then):
                comm.warn(warning)
    match = loaded[None].match
    _restore_the_rest(accelerator, comm, match, added.same_ranks if added else match.same_ranks)
    if added:
        added.restore(accelerator, match, request)


def _restore_the_rest(accelerator: Any, comm: RankGroup, match: Match, same_ranks: bool) -> None:
    saved = match.states.get(sections.ACCELERATE, {})
    # After a save in mid-accumulation, the steps stay on the same batches, as in stock. Another accumulation restarts.
    accelerator.step = saved["step"] if saved.get("of") == accelerator.gradient_accumulation_steps else 0
    accelerator.project_configuration.iteration = max(accelerator.save_iteration, saved.get("iteration", 0))
    for thing, state in zip(accelerator._custom_objects, match.states.get("registered", [])):
        thing.load_state_dict(state)
    loaders = stateful_loaders(accelerator)
    if loaders and not same_ranks:
        comm.warn("A stateful data loader's position holds only on the ranks that saved it, so it starts afresh.")
        return
    for loader, state in zip(loaders, match.states.get("loaders", [])):
        loader.load_state_dict(state)


def _global_batch(accelerator: Any) -> int | None:
    """Taking the first prepared loader to be the one that trains."""
    with suppress(IndexError, AttributeError, TypeError):
        return accelerator._dataloaders[0].total_batch_size * accelerator.gradient_accumulation_steps
    return None
