"""`save_unified` and `load_unified` on every DeepSpeed engine, and the `unified_checkpoint` config key."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from deepspeed import DeepSpeedEngine

from unified_ckpt.adapters.deepspeed import WATCHERS, EngineJob
from unified_ckpt.adapters.job import check_whole
from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.backends import refused_backend
from unified_ckpt.conventions import sections
from unified_ckpt.errors import CheckpointNotFoundError, OptionError, UnsupportedError
from unified_ckpt.exporters.optimizer_file import refuse_cut_state
from unified_ckpt.importers.deepspeed import tag_folder
from unified_ckpt.integrations import stock_loader
from unified_ckpt.integrations.common import (
    check_at_start,
    managed,
    rank_group_for,
    refuse_trainer_options,
    request_for,
    resume,
    saving_operation,
    with_options,
)
from unified_ckpt.integrations.parts import Parts, contents_of, load_all
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager, ResumeTerms
from unified_ckpt.manager.places import Locations
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.options import CONFIG, FLAG, Options, from_deepspeed_config, parse_switch
from unified_ckpt.saving.background import Saved
from unified_ckpt.saving.save import Contents
from unified_ckpt.source import Source, Spelling
from unified_ckpt.storage import Location, open_store

# `load_checkpoint` takes DeepSpeed's arguments alone, and our options from the config.
_LOAD_CHECKPOINT_SPELLING = replace(
    Spelling.as_keys_of(f"the config's {CONFIG}, with {FLAG} on"),
    not_strict="pass load_module_strict=False",
    without_optimizer="pass load_optimizer_states=False",
)


def install(patches: Patches) -> None:
    patches.set(DeepSpeedEngine, "save_unified", save_unified)
    patches.set(DeepSpeedEngine, "load_unified", load_unified)
    patches.wrap(DeepSpeedEngine, "save_checkpoint", _save_checkpoint)
    patches.wrap(DeepSpeedEngine, "load_checkpoint", _load_checkpoint)
    for watcher in WATCHERS:
        patches.wrap(*watcher)
    for cls in (DeepSpeedEngine, *DeepSpeedEngine.__subclasses__()):
        if "__init__" in vars(cls):
            patches.wrap(cls, "__init__", _initializer(cls))


def configured(engine: Any) -> Options | None:
    return from_deepspeed_config(EngineJob.config_of(engine))


def save_unified(
    engine: Any,
    save_dir: Location = "checkpoints",
    tag: object = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    *,
    parts: Parts | None = None,
    pin: bool = False,
    **options: Any,
) -> Saved:
    """Save the engine, in a form that loads on any number of ranks. All ranks call, between two optimizer steps.

    Args:
        save_dir: The run's folder, or an s3://, gs:// or oss:// URL.
        tag: The checkpoint's name in that folder. The default is `global_step<N>`.
        client_state: Plain data of your own, which `load_unified` returns.
        save_latest: Whether a load with no tag takes this save. If not, retention also leaves it alone.
        exclude_frozen_parameters: Leave out the parameters that are not trained, such as the base of a LoRA model.
        parts: Further things for the same commit, by name. Each is an engine, a module, a (module, optimizer) pair,
            or an object with `state_dict()` and `load_state_dict()`.
        pin: Retention neither deletes nor counts this save.
        **options: Options such as `keep_last` and `async_save`. They go over those in the DeepSpeed config.

    Returns:
        The checkpoint's `path`, and a `wait()` for a background save.

    Example:
        >>> engine.save_unified("run", client_state={"epoch": 3}, parts={"ema": ema_model}, keep_last=2)
    """
    job = partial(EngineJob, engine)
    return _save(
        engine, job, save_dir, tag, client_state, save_latest, exclude_frozen_parameters, parts, pin, **options
    )


def _save(
    engine: Any,
    make_job: Callable[[], EngineJob],
    /,
    save_dir: Location,
    tag: object = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    parts: Parts | None = None,
    pin: bool = False,
    **options: Any,
) -> Saved:
    defaults = configured(engine) or Options()
    comm = rank_group_for(defaults, options)
    with saving_operation(comm, "save_unified"):
        chosen = defaults.updated(options, "save_unified()")
        # Under ZeRO-3, Trainer's `save_model` comes here, with the options that the run has trained with.
        refuse_trainer_options(Options().updated(options) if getattr(engine, "_built_by_trainer", False) else chosen)
        manager = CheckpointManager(comm, open_store(save_dir), policy=RetentionPolicy(chosen.keep_last))
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        target = Target(name, move_latest=save_latest, pinned=parse_switch(pin, "pin"), aside=not save_latest)
        job = make_job()
        states = {} if client_state is None else {sections.CLIENT_STATE: client_state}
        main = Contents(job, states, omit=job.frozen_names() if exclude_frozen_parameters else ())
        further = contents_of(comm, parts, exclude_frozen_with=job if exclude_frozen_parameters else None)
        return manager.save(target, {None: main, **further}, chosen)


def load_unified(
    engine: Any,
    load_dir: Locations = "checkpoints",
    tag: object = None,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    load_module_strict: bool = True,
    *,
    parts: Parts | None = None,
    strict: bool = True,
    **options: Any,
) -> tuple[str, Any]:
    """Load a checkpoint into the engine, whatever layout saved it. All ranks call.

    Args:
        load_dir: The run's folder or URL, or that of one checkpoint. Given a list of them, the newest save that is
            whole in any is loaded.
        tag: The checkpoint's name. With None the latest is taken or, if that is damaged, the one before.
        load_optimizer_states: If false, the optimizer and the random generators stay as they are.
        load_lr_scheduler_states: If false, the schedule stays as it is.
        load_module_only: Load the weights alone.
        load_module_strict: DeepSpeed's name for `strict`.
        parts: Further things to load, under the names that they were saved with.
        strict: If false, tensors and parts that do not fit are left as they are, with a warning.
        **options: Options such as `optimizer_settings`, `rank_state` and `timeout`.

    Returns:
        The checkpoint's path, and the client state.

    Raises:
        CheckpointNotFoundError: No save was ever committed there.

    Example:
        >>> path, client_state = engine.load_unified("run", parts={"ema": ema_model})
    """
    defaults = configured(engine) or Options()
    comm = rank_group_for(defaults, options)
    with comm.operation("load_unified"):
        chosen = defaults.updated(options, "load_unified()")
        request = request_for(
            load_optimizer_states, load_lr_scheduler_states, load_module_only, strict and load_module_strict
        )
        name = None if tag is None else str(tag)
        loaded = resume(comm, lambda: EngineJob(engine), parts, load_dir, name, with_options(request, chosen), chosen)
    return loaded.path, loaded.client_state


def _initializer(cls: type) -> Callable[..., None]:
    def initialize(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        # A subclass is whole only after its own constructor.
        outermost = next(base for base in type(engine).__mro__ if hasattr(vars(base).get("__init__"), "__wrapped__"))
        engine._built_by_trainer = managed.get()
        if outermost is cls and not managed.get() and (options := configured(engine)) is not None:
            comm = RankGroup(options.timeout)
            with comm.operation("deepspeed.initialize"):
                job = EngineJob(engine)
                if job.optimizer is not None:
                    _warn_of_trainer_options(comm, options)
                # Whether frozen weights will be saved is not known until the call.
                check_at_start(comm, job, options, job.frozen_names(), {})

    return initialize


def _warn_of_trainer_options(comm: RankGroup, options: Options) -> None:
    """It is no refusal yet, since the engine may become a part of a Trainer's checkpoint."""
    try:
        refuse_trainer_options(options)
    except OptionError as error:
        comm.warn(f"This engine's own saves will be refused. {error}")


def _save_checkpoint(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if configured(engine) is None:
        check_whole(engine.module)
        return original(engine, *args, **kwargs)

    def save(save_dir: Location, tag: object = None, *rest: Any, **keywords: Any) -> None:
        # Stock saves in mid-accumulation too, as after an epoch with an odd number of batches.
        job = partial(EngineJob, engine, as_of_last_step=True)
        _save(engine, job, save_dir, _inside(save_dir, tag), *rest, **keywords)

    save(*args, **kwargs)
    return True


def _load_checkpoint(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(engine, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    flags = "load_optimizer_states", "load_lr_scheduler_states", "load_module_only", "load_module_strict"
    tag = _inside(given["load_dir"], given["tag"])
    options = configured(engine)
    if options is None and refused_backend():
        return original(engine, *args, **kwargs)
    request = with_options(request_for(*(given[flag] for flag in flags)), options or Options())
    request = replace(request, spelling=_LOAD_CHECKPOINT_SPELLING)
    comm = RankGroup((options or Options()).timeout)

    def use(source: Source) -> tuple[str, Any]:
        if given["custom_load_fn"] is not None:
            raise UnsupportedError(f"custom_load_fn needs a stock state dict, and {source.path} holds none.")
        if served and request.optimizer and source.optimizer:
            refuse_cut_state(source.optimizer)
        if served and source.lacks_optimizer and not engine.zero_optimization():
            raise UnsupportedError(source.lacks_optimizer)
        loaded = load_all(comm, EngineJob(engine), None, source, request)[None]
        return loaded.path, loaded.client_state

    with comm.operation("load_checkpoint"):
        manager = CheckpointManager(comm, open_store(given["load_dir"]))
        locator = manager.locator
        ours, served = locator.holds_unified(tag), False
        # DeepSpeed does not look into that, and the script then starts afresh.
        in_another_run = not ours and tag is None and locator.finds_only_another_run()
        if not (ours or in_another_run) and given["custom_load_fn"] is None and (folder := locator.meant(tag)):
            served = comm.broadcast(comm.rank == 0 and stock_loader.serves(engine, locator.root, tag, folder, request))
            # With the flag on, we read all the stock checkpoints that every rank can see.
            wanted = options is not None and not engine.use_node_local_storage()
            ours = not served or (wanted and tag_folder.recognises(locator.entries(folder)))
        elif not ours and locator.finds_nothing(tag):
            manager.note_nothing_found(tag)
        try:
            if ours:
                return manager.resume(tag, use, ResumeTerms(continues=request.progress))
        except CheckpointNotFoundError as error:
            comm.warn(str(error))
            return None, None
        except UnsupportedError:
            if not served:
                raise
    return original(engine, *args, **kwargs)


def _inside(folder: Location, tag: object) -> str | None:
    """DeepSpeed joins the two, so scripts get away with a slash at the tag's end, or with the save's whole path."""
    if tag is None:
        return None
    if os.path.isabs(name := str(tag)):
        name = name.removeprefix(os.path.join(os.path.abspath(folder), ""))
    return name.removeprefix("./").rstrip("/")
