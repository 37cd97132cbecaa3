"""`save_unified` and `load_unified` on every DeepSpeed engine, and the `unified_checkpoint` config key."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine

from unified_ckpt.adapters.deepspeed import WATCHERS, EngineJob
from unified_ckpt.adapters.job import check_whole
from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointNotFoundError, UnsupportedError
from unified_ckpt.exporters.optimizer_file import refuse_cut_state
from unified_ckpt.importers.deepspeed import stock as stock_files
from unified_ckpt.integrations import stock_loader
from unified_ckpt.integrations.common import (
    check_at_start,
    managed,
    rank_group_for,
    refuse_trainer_options,
    request_for,
    resume,
)
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.loading.load import load
from unified_ckpt.manager.search import Locator
from unified_ckpt.options import Options, from_deepspeed_config
from unified_ckpt.saving.save import Contents, Saved, Target, save
from unified_ckpt.source import Source
from unified_ckpt.storage import Location, open_store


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
    **options: Any,
) -> Saved:
    """Save to `save_dir/tag`, which is `global_step<N>` by default. All ranks call."""
    return _save(engine, False, save_dir, tag, client_state, save_latest, exclude_frozen_parameters, **options)


def _save(
    engine: Any,
    as_of_last_step: bool,
    save_dir: Location,
    tag: object = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    **options: Any,
) -> Saved:
    defaults = configured(engine) or Options()
    comm = rank_group_for(defaults, options)
    with comm.operation("save_unified"):
        chosen = defaults.updated(options, "save_unified()")
        refuse_trainer_options(chosen)
        job = EngineJob(engine, as_of_last_step=as_of_last_step)
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        target = Target(open_store(save_dir), name, move_latest=save_latest, pinned=not save_latest)
        states = {} if client_state is None else {"client_state": client_state}
        return save(
            comm, job, target, chosen, Contents(states, omit=job.frozen_names() if exclude_frozen_parameters else ())
        )


def load_unified(
    engine: Any,
    load_dir: Location = "checkpoints",
    tag: object = None,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    load_module_strict: bool = True,
    *,
    strict: bool = True,
    **options: Any,
) -> tuple[str, Any]:
    """Load the latest checkpoint in `load_dir`, or `tag`, on any layout. Returns its path and the client state."""
    defaults = configured(engine) or Options()
    comm = rank_group_for(defaults, options)
    with comm.operation("load_unified"):
        defaults.updated(options, "load_unified()")
        request = request_for(
            load_optimizer_states, load_lr_scheduler_states, load_module_only, strict and load_module_strict
        )
        loaded = resume(comm, lambda: EngineJob(engine), load_dir, None if tag is None else str(tag), request)
    return loaded.path, loaded.client_state


def _initializer(cls: type) -> Callable[..., None]:
    def initialize(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        # A subclass is whole only after its own constructor.
        outermost = next(base for base in type(engine).__mro__ if hasattr(vars(base).get("__init__"), "__wrapped__"))
        if outermost is cls and not managed.get() and (options := configured(engine)) is not None:
            comm = RankGroup(options.timeout)
            with comm.operation("deepspeed.initialize"):
                job = EngineJob(engine)
                # Whether frozen weights will be saved is not known until the call.
                check_at_start(comm, job, options, job.frozen_names(), {})

    return initialize


def _save_checkpoint(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if configured(engine) is None:
        check_whole(engine.module)
        return original(engine, *args, **kwargs)
    # Stock saves in mid-accumulation too, as after an epoch with an odd number of batches.
    _save(engine, True, *args, **kwargs)
    return True


def _load_checkpoint(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(engine, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    flags = "load_optimizer_states", "load_lr_scheduler_states", "load_module_only", "load_module_strict"
    request = request_for(*(given[flag] for flag in flags))
    tag = None if given["tag"] is None else str(given["tag"])
    options = configured(engine)
    comm = RankGroup((options or Options()).timeout)

    def use(source: Source) -> tuple[str, Any]:
        if given["custom_load_fn"] is not None:
            raise UnsupportedError(f"custom_load_fn needs a stock state dict, and {source.path} holds none.")
        if served and request.optimizer and source.optimizer:
            refuse_cut_state(source.optimizer)
        if served and source.lacks_optimizer and not engine.zero_optimization():
            raise UnsupportedError(source.lacks_optimizer)
        loaded = load(comm, EngineJob(engine), source, request)
        return loaded.path, loaded.client_state

    with comm.operation("load_checkpoint"):
        locator = Locator(comm, given["load_dir"])
        ours, served = locator.holds_unified(tag), False
        if not ours and given["custom_load_fn"] is None and (folder := locator.meant(tag)):
            served = comm.broadcast(comm.rank == 0 and stock_loader.serves(engine, locator.root, tag, folder, request))
            # With the flag on, we read all the stock checkpoints that every rank can see.
            wanted = options is not None and not engine.use_node_local_storage()
            ours = not served or (wanted and stock_files.recognises(locator.entries(folder)))
        try:
            if ours:
                return locator.use_first(tag, use)
        except CheckpointNotFoundError as error:
            comm.warn(str(error))
            return None, None
        except UnsupportedError:
            if not served:
                raise
    return original(engine, *args, **kwargs)
