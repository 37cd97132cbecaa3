"""The hooks that all releases share. Each wrapper calls the stock method unless a session has taken its job over."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import transformers.trainer
import transformers.trainer_utils
from transformers import Trainer, TrainerState
from transformers.trainer_callback import CallbackHandler

from unified_ckpt.adapters.job import check_whole
from unified_ckpt.adapters.pytorch import FSDP1_REFUSAL, unwrap
from unified_ckpt.comm.backends import refused_backend
from unified_ckpt.errors import CheckpointError, CheckpointNotFoundError, OptionError, UnsupportedError, log, some
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.integrations import parts
from unified_ckpt.integrations.common import managed
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.integrations.trainer import fast_saves, folders, own_rng_loader, requeue, saving, subclasses
from unified_ckpt.integrations.trainer.arguments import options_of
from unified_ckpt.integrations.trainer.fallback import Fallback
from unified_ckpt.integrations.trainer.session import Session, registered_parts, running, saving_session, session_of
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.naming import TRAINER
from unified_ckpt.manager.registry import settle
from unified_ckpt.manager.screening import Screening
from unified_ckpt.source import Source
from unified_ckpt.storage import open_store


def install(patches: Patches) -> None:
    wrappers: dict[str, Original] = {
        "create_accelerator_and_postprocess": _create_accelerator,
        "train": _train,
        "_save_checkpoint": _save_checkpoint,
        "save_model": _save_model,
        "_save_optimizer_and_scheduler": _unless_saving,
        "_save_scaler": _unless_saving,
        "_save_rng_state": _unless_saving,
        "_load_from_checkpoint": _load_from_checkpoint,
        "_load_optimizer_and_scheduler": _instead_on_resume(Session.load),
        "_load_scaler": _instead_on_resume(lambda session: None),
        "_load_rng_state": _instead_on_resume(Session.restore_rng),
        "_load_best_model": _load_best,
    }
    for name, wrapper in wrappers.items():
        patches.wrap(Trainer, name, wrapper)
    patches.set(Trainer, "register_for_checkpointing", register_for_checkpointing)
    patches.wrap(transformers.trainer, "deepspeed_load_checkpoint", _engine_load)
    patches.wrap(transformers.trainer_utils, "get_last_checkpoint", requeue.get_last_checkpoint)
    patches.wrap(CallbackHandler, "on_save", _on_save)
    patches.wrap(CallbackHandler, "on_train_end", _train_end)
    patches.set(TrainerState, "load_from_json", _state_loader(TrainerState.load_from_json.__func__))


def register_for_checkpointing(trainer: Any, /, **things: Any) -> None:
    """Put further things into each checkpoint, in the same commit, and restore them when the run resumes.

    Args:
        **things: By name. Each is an engine, a module, a (module, optimizer) pair, or an object with `state_dict()`
            and `load_state_dict()`. One that is registered during a resumed run, as in `on_train_begin`, is loaded
            at once. All ranks call.

    Example:
        >>> trainer.register_for_checkpointing(ema=ema_model)
        >>> trainer.train(resume_from_checkpoint=True)
    """
    checked = parts.checked(things)
    if options_of(trainer.args) is None:
        log.warning("%s will not be saved, since unified_checkpoint is off.", some(checked))
    new = {name: thing for name, thing in checked.items() if name not in registered_parts(trainer)}
    trainer._unified_parts = registered_parts(trainer) | checked
    session = running.get()
    if session is not None and session.trainer is trainer:
        session.load_late(new)


def _create_accelerator(original: Original, trainer: Any) -> None:
    args = trainer.args
    if options_of(args) is None:
        if args.unified_checkpoint_config:
            log.warning("unified_checkpoint_config has no effect, since unified_checkpoint is off.")
        original(trainer)
        return
    if re.match(r"\s*[A-Za-z][A-Za-z0-9]+:/", str(args.output_dir)):
        raise OptionError(
            "output_dir is a URL, which Trainer would make a local folder of. Give a local folder there, and the URL "
            'as unified_checkpoint_config={"remote_dir": URL}.'
        )
    # Stock Trainer refuses some uses of save_only_model, whose weights it could not load into a sharded model.
    only_model, args.save_only_model = args.save_only_model, False
    try:
        original(trainer)
    finally:
        args.save_only_model = only_model
    _refuse_backend(trainer)


def _refuse_backend(trainer: Any) -> None:
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise UnsupportedError(FSDP1_REFUSAL)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise UnsupportedError(
            "Unified checkpoints do not support distributed_config. Use Trainer's fsdp or deepspeed."
        )
    if transformers.trainer.is_sagemaker_mp_enabled() or trainer.args.device.type == "xla":
        raise UnsupportedError("Unified checkpoints do not support XLA or SageMaker's model parallelism.")


def _train(original: Original, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    options = options_of(trainer.args)
    if options is None and refused_backend():
        return original(trainer, resume_from_checkpoint, *args, **kwargs)
    session = Session(trainer, options)
    session.fast = fast_saves.for_session(session)
    if _is_own_run(session, resume_from_checkpoint):
        resume_from_checkpoint = True
    with ExitStack() as stack:
        # Scripts give True if they see any checkpoint-N, finished or not, and stock takes False for None.
        has_path = bool(resume_from_checkpoint) and resume_from_checkpoint is not True
        # Each trial of a hyperparameter search starts afresh.
        automatic = session.options.auto_resume and not has_path and trainer.hp_search_backend is None
        found = None
        if (
            automatic
            or _is_interrupted_save(session, resume_from_checkpoint)
            or _is_last(session, resume_from_checkpoint)
        ):
            found, resume_from_checkpoint = _find_if_any(session), None
        elif resume_from_checkpoint:
            found = _find(session, resume_from_checkpoint)
            if found and _is_diverged_last(session, found[0], resume_from_checkpoint):
                found = _find(session, True)
        if found:
            stack.enter_context(session.resuming(*found))
            stack.enter_context(own_rng_loader.served(session))
            resume_from_checkpoint = _trainer_folder(found[0])
        trainer._unified_session = session if session.saves or session.source else None
        if trainer._unified_session:
            _refuse_backend(trainer)
        stack.callback(running.reset, running.set(session))
        stack.callback(managed.reset, managed.set(True))
        if session.fast:
            stack.enter_context(session.fast.during_training())
        return original(trainer, resume_from_checkpoint, *args, **kwargs)


def _is_interrupted_save(session: Session, resume: Any) -> bool:
    if not session.saves or not isinstance(resume, str | os.PathLike) or not resume:
        return False
    with session.comm.operation("the search for a checkpoint"):
        # A save to `remote_dir` has a folder in `output_dir` too while it runs, and that is where scripts look.
        roots = [saving.run_folder(session)]
        roots += [open_store(session.trainer.args.output_dir)] if session.options.remote_dir else []
        interrupted = any(requeue.is_interrupted_save(folders.run_manager(session.comm, r), resume) for r in roots)
    if interrupted:
        session.comm.warn(f"The save of {resume} never finished. The run goes on from its last whole one, if any.")
    return interrupted


def _is_own_run(session: Session, resume: Any) -> bool:
    """The run's folder means its newest checkpoint, which may be in `local_dir`."""
    if not (session.fast and resume and isinstance(resume, str | os.PathLike)):
        return False
    with session.comm.operation("the search for a checkpoint"):
        return session.comm.broadcast(open_store(resume).identity() == session.fast.folder.durable.root.identity())


def _is_last(session: Session, resume: Any) -> bool:
    """Scripts look up their last checkpoint by themselves, and know nothing of a later one in `local_dir`."""
    if not (session.fast and session.options.auto_resume and resume and isinstance(resume, str | os.PathLike)):
        return False
    with session.comm.operation("the search for a checkpoint"):
        return requeue.is_last_save(session.fast.folder.durable, resume)


def _is_diverged_last(session: Session, source: Source, resume: Any) -> bool:
    """With `auto_resume`, a path that the script has looked up by itself is no choice of the user's."""
    if not (session.saves and session.options.auto_resume and source.finiteness and source.finiteness.diverged):
        return False
    with session.comm.operation("the search for a checkpoint"):
        run = folders.run_manager(session.comm, saving.run_folder(session))
        return resume is not True and requeue.is_last_save(run, resume)


def _find_if_any(session: Session) -> tuple[Source, dict[str, Any]] | None:
    """None only if no save of the run ever finished."""
    try:
        return _find(session, True)
    except CheckpointNotFoundError:
        return None


def _find(session: Session, resume: Any) -> tuple[Source, dict[str, Any]] | None:
    """The checkpoint to resume from, or None to leave the resume to stock Trainer."""
    comm = session.comm
    with comm.operation("the search for a checkpoint"):
        manager = _manager_for(session, resume)
        if not (session.saves or manager.locator.holds_unified(None)):
            # With the format off, a stock checkpoint is ours to load only where stock Trainer would go wrong.
            try:
                with comm.attempt():
                    verified = Screening(can_fall_back=lambda source, before: False)
                    source, saved = folders.find_resume(manager, session.options.load_optimizer_states, verified)
            except CheckpointError:
                return None
            same_backend = (source.format == "deepspeed") == bool(session.trainer.is_deepspeed_enabled)
            return None if same_backend and source.catalog.world_size == comm.size else (source, saved)
        session.fallback = Fallback(session, partial(_search, session, resume, manager))
        return session.fallback.first()


def _manager_for(session: Session, resume: Any) -> CheckpointManager:
    if resume is True:
        return folders.run_manager(session.comm, saving.run_folder(session))
    return folders.manager_at(session.comm, resume)


def _search(
    session: Session, resume: Any, manager: CheckpointManager, fallback: Fallback
) -> tuple[Source, dict[str, Any]]:
    options = session.options
    places = session.fast.places() if session.fast and resume is True else manager
    chooses = resume is True and (options.auto_resume or session.fast)
    screening = Screening(options.on_divergence if chooses else "warn", fallback.allows, fallback.damage)
    source, saved = folders.find_resume(places, options.load_optimizer_states, screening)
    if session.comm.rank == 0 and isinstance(source, UnifiedSource):
        for path in folders.edited_copies(source):
            session.comm.warn(f"{path} has changed. It is only a copy: the run resumes as it was saved.")
    return source, saved


def _trainer_folder(source: Source) -> str:
    """Stock DeepSpeed's files are one level below the folder that Trainer's subclasses look into."""
    above = os.path.dirname(source.path)
    return above if source.format != "unified" and TRAINER.fits(os.path.basename(above)) else source.path


def _state_loader(original: Original) -> Any:
    def load_from_json(cls: Any, json_path: str) -> Any:
        session = running.get()
        # Once training has begun, a callback may be asking for some other checkpoint's file.
        if session is None or session.source is None or session.begun:
            return original(cls, json_path)
        trainer, saved = session.trainer, json.loads(session.saved["state"])
        # Another release may have saved fields that this one lacks.
        fields = {field.name: saved[field.name] for field in dataclasses.fields(cls) if field.name in saved}
        state = dataclasses.replace(trainer.state, **fields) if session.foreign_program else cls(**fields)
        state.train_batch_size = trainer._train_batch_size
        return state

    return classmethod(load_from_json)


def _train_end(original: Original, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
    settle()
    session = running.get()
    # A preempted run is not over, and will need its last checkpoint.
    if session and session.trainer.state is state and session.keeps_only_best and not session.preempted:
        saving.keep_only_best(session)
    return original(handler, args, state, *rest, **kwargs)


def _save_checkpoint(original: Original, trainer: Any, model: Any, trial: Any) -> None:
    if session := saving_session(trainer):
        return saving.save_checkpoint(session, trial)
    check_whole(unwrap(trainer.model))
    return original(trainer, model, trial)


def _save_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    session = session_of(trainer)
    if session is None or session.save_model is None:
        return original(trainer, *args, **kwargs)
    return session.save_model(original, trainer, *args, **kwargs)


def _unless_saving(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    session = session_of(trainer)
    return None if session and session.save_model else original(trainer, *args, **kwargs)


def _on_save(original: Original, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
    control = original(handler, args, state, *rest, **kwargs)
    session = running.get()
    if session and session.trainer.state is state and session.after_callbacks:
        finish, session.after_callbacks = session.after_callbacks, None
        finish()
    return control


def _load_from_checkpoint(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A resume gets its weights with the rest of the state. Later, a subclass may load another checkpoint's."""
    session = running.get()
    if session and session.trainer is trainer and session.source is not None and not session.begun:
        # Such a subclass may use the weights at once, or have a loop of its own that never loads the rest.
        if session.match is None and subclasses.sees_resumed_folder(trainer):
            session.load_weights_early(warns=subclasses.overrides_loop(trainer))
        return None
    settle()
    return original(trainer, *args, **kwargs)


def _instead_on_resume(action: Callable[[Session], None]) -> Original:
    def wrapper(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        session = running.get()
        if session is not None and session.trainer is trainer and session.source is not None:
            return action(session)
        return original(trainer, *args, **kwargs)

    return wrapper


def _engine_load(original: Original, *args: Any, **kwargs: Any) -> Any:
    session = running.get()
    return None if session and session.source and session.match is None else original(*args, **kwargs)


def _load_best(original: Original, trainer: Any) -> None:
    settle()
    session = session_of(trainer)
    if session and session.fast:
        session.fast.collect()  # a stream that runs dry ends the run with no sign at its last step
    if session is None or not saving.load_best(session):
        original(trainer)
