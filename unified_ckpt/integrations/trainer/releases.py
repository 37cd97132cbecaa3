"""What differs among the releases of Transformers: above all, how to steer the training loop.

From 5.3 on, the loop is made of methods whose arguments can be changed. Before, it is one function, which is steered
through the values that it asks for. Those releases will not change again, so its arithmetic can be relied on.
"""

from __future__ import annotations

import inspect
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
import transformers.trainer
from packaging.version import Version
from transformers import Trainer, TrainerState
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import has_length

from unified_ckpt.errors import UnsupportedError
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.integrations.trainer import preemption, saving
from unified_ckpt.integrations.trainer.position import DataPosition
from unified_ckpt.integrations.trainer.session import Session, running

_RELEASE = Version(transformers.__version__).release[:2]
_TRAINER = "transformers.trainer:Trainer"
_JIT = "transformers.trainer_jit_checkpoint:JITCheckpointCallback"
_POSITIONED = "_unified_positioned"

# From which release on, on what, and the names.
REQUIRED_NAMES = [
    (
        "0",
        _TRAINER,
        "train(resume_from_checkpoint) _inner_training_loop() set_initial_training_values(args,dataloader) "
        "create_accelerator_and_postprocess() get_total_train_batch_size(args) _get_output_dir(trial) save_model() "
        "_save_checkpoint(model,trial) _save(output_dir,state_dict) _save_optimizer_and_scheduler() _save_scaler() "
        "_save_rng_state() _load_from_checkpoint() _load_optimizer_and_scheduler() _load_scaler() _load_rng_state() "
        "_load_best_model() _push_from_checkpoint() _train_batch_size model_wrapped",
    ),
    ("0", "transformers.trainer", "deepspeed_load_checkpoint() skip_first_batches(dataloader) TRAINER_STATE_NAME"),
    ("0", "transformers:TrainerState", "load_from_json(json_path) best_global_step stateful_callbacks"),
    ("0", "transformers.trainer_callback:CallbackHandler", "on_train_end(args,state)"),
    ("0", "accelerate.data_loader:BatchSamplerShard", "batch_sampler even_batches process_index num_processes"),
    ("0", "accelerate.data_loader:SeedableRandomSampler", "initial_seed"),
    ("5", _JIT, "on_step_begin() on_pre_optimizer_step() on_step_end(args,state,control) on_epoch_end() jit_manager"),
    ("5", "transformers.trainer_jit_checkpoint:CheckpointManager", "is_checkpoint_requested"),
    ("5", "transformers.core_model_loading", "revert_weight_conversion(model,state_dict)"),
    ("5", _TRAINER, "get_sp_size()"),
    ("5.2", "transformers.trainer", "sort_checkpoints()"),
    (
        "5.3",
        _TRAINER,
        "_init_training_state(max_steps,num_update_steps_per_epoch,num_train_epochs) _prepare_for_training(max_steps) "
        "_run_epoch(model,epoch,train_dataloader,steps_in_epoch,num_update_steps_per_epoch,trial,ignore_keys_for_eval,"
        "start_time,resume_from_checkpoint,epochs_trained,steps_trained_in_current_epoch)",
    ),
]


def install(patches: Patches) -> None:
    (_install_in_parts if _RELEASE >= (5, 3) else _install_in_one_piece)(patches)
    patches.wrap(Trainer, "_inner_training_loop", _loop)
    patches.wrap(transformers.trainer, "skip_first_batches", _skip_batches)
    if _RELEASE >= (5, 2):
        patches.wrap(transformers.trainer, "sort_checkpoints", _to_delete_at_the_end)
    else:
        patches.wrap(Trainer, "_sorted_checkpoints", _to_delete_at_the_end)
    if _RELEASE >= (5, 0):
        preemption.install(patches, pkgutil.resolve_name(_JIT))


def _session(trainer: Any) -> Session | None:
    """That of the `train()` in progress, if it saves or resumes."""
    session = running.get()
    return session if session and session.trainer is trainer and (session.saves or session.source) else None


def _loop(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := _session(trainer)) is None:
        return original(trainer, *args, **kwargs)
    session.trial = kwargs.get("trial")
    if not trainer.is_deepspeed_enabled and (steps := trainer.accelerator.gradient_accumulation_steps) > 1:
        session.comm.warn(
            f"The gradients are divided by the {steps} accumulation steps twice, as Transformers 5.2 to 5.5.3 does. "
            "The optimizer's state will not suit another release, another accumulation or DeepSpeed. Upgrade "
            "Transformers, or set trainer.accelerator.gradient_accumulation_steps = 1, before a run's first step."
        )
    try:
        if session.source:
            _show_state_file(session, kwargs.get("resume_from_checkpoint"))
            if _RELEASE < (5, 3) and not _stretches(trainer):
                get_loader = trainer.get_train_dataloader
                session.until_begun.set(trainer, "get_train_dataloader", lambda: _Epochs(session, get_loader()))
        return original(trainer, *args, **kwargs)
    finally:
        session.until_begun.undo()


def _show_state_file(session: Session, folder: str | None) -> None:
    """The loop asks for Trainer's state only if it sees the file, which may be in a bucket or on another node."""
    name = transformers.trainer.TRAINER_STATE_NAME
    if folder is not None and os.path.isfile(os.path.join(folder, name)):
        return
    # Joined to any folder, an absolute path stays what it is. Trainer also writes under this name, so the path is
    # that of a copy which nothing else needs.
    scratch = tempfile.TemporaryDirectory()
    session.until_begun.on_undo(scratch.cleanup)
    copy = Path(scratch.name, name)
    copy.write_text(session.saved["state"], encoding="utf-8")
    session.until_begun.set(transformers.trainer, "TRAINER_STATE_NAME", str(copy))


def _stretches(trainer: Any) -> bool:
    """Sequence parallelism wraps the loader later, and takes several steps over each batch."""
    return _RELEASE >= (5, 0) and trainer.get_sp_size() > 1


def _plan(session: Session, loader: Any, rounds: int | None, last_step: int, epochs: int) -> tuple[DataPosition, int]:
    """The data position, and the number of epochs that the run takes."""
    stretched = _stretches(session.trainer)
    position = session.plan(loader, rounds if has_length(loader) else None, last_step, stretched)
    if stretched and position.rescaled and _RELEASE < (5, 3):
        raise UnsupportedError(
            "With sequence parallelism, a resume with another global batch or dataset needs Transformers 5.3."
        )
    changed = position.epoch_samples is not None and (position.resized or position.rescaled)
    return position, position.epochs_needed if changed else epochs


def _skip_batches(original: Original, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dataloader, _Epochs):
        dataloader.rest = _skip_batches(original, dataloader.rest, *args, **kwargs)
        return dataloader
    return dataloader if getattr(dataloader, _POSITIONED, False) else original(dataloader, *args, **kwargs)


def _to_delete_at_the_end(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The stock deletion knows only one local disk, so `keep_only_best` does it instead."""
    session = running.get()
    return [] if session and session.keeps_only_best else original(*args, **kwargs)


def _install_in_parts(patches: Patches) -> None:
    patches.wrap(Trainer, "set_initial_training_values", _values)
    patches.wrap(Trainer, "_init_training_state", _init_state)
    patches.wrap(Trainer, "_prepare_for_training", _prepare)
    patches.wrap(Trainer, "_run_epoch", _run_epoch)


def _values(original: Original, trainer: Any, args: Any, dataloader: Any) -> Any:
    values = original(trainer, args, dataloader)
    if (session := _session(trainer)) is None:
        return values
    epochs, *others, rounds, last_step = values
    position, epochs = _plan(session, dataloader, rounds, last_step, epochs)
    return epochs, *others, rounds, position.last_step


def _init_state(original: Original, trainer: Any, last_step: int, steps: int, epochs: int, *args: Any) -> Any:
    start = original(trainer, last_step, steps, epochs, *args)
    session = _session(trainer)
    if session is None or session.source is None or (position := session.position) is None:
        return start
    return (
        (epochs, 0)
        if position.step >= last_step
        else (position.epoch, position.steps_done * position.batch.accumulation)
    )


def _prepare(original: Original, trainer: Any, max_steps: int, *args: Any, **kwargs: Any) -> Any:
    if (session := _session(trainer)) is None:
        return original(trainer, max_steps, *args, **kwargs)
    prepared = original(trainer, session.position.schedule_steps if session.position else max_steps, *args, **kwargs)
    saving.begin(session)
    return prepared


def _run_epoch(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    session = _session(trainer)
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    if session is not None and session.position is not None:
        given = call.arguments
        resuming = session.source is not None and given["epoch"] == given["epochs_trained"]
        loader = session.begin_epoch(given["epoch"], given["train_dataloader"], resuming)
        if span := session.span(resuming):
            setattr(loader, _POSITIONED, True)
            given.update(train_dataloader=loader, steps_in_epoch=sum(span), steps_trained_in_current_epoch=span.done)
            given["num_update_steps_per_epoch"] = -(-sum(span) // session.position.batch.accumulation)
    return original(*call.args, **call.kwargs)


def _install_in_one_piece(patches: Patches) -> None:
    patches.wrap(Trainer, "set_initial_training_values", _values_in_one_piece)
    patches.wrap(TrainerState, "init_training_references", _before_callbacks)
    patches.wrap(CallbackHandler, "on_epoch_begin", _epoch_begin)


class _Epochs:
    """Stands in for a resumed run's loader, which the loop asks for its length and its batches once an epoch."""

    def __init__(self, session: Session, loader: Any) -> None:
        self.session, self.loader, self.rest = session, loader, loader
        self.epoch: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        span = self.session.span(resuming=self.epoch is None)  # asked just before the epoch begins
        return sum(span) if span else len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # 4.57 sets the epoch before it skips batches, and the loader that skips them starts at epoch 0.
        if self.epoch is not None and hasattr(self.rest, "set_epoch"):
            self.rest.set_epoch(self.epoch)
        return iter(self.rest)

    def begin(self) -> None:
        assert self.session.position is not None
        resuming = self.epoch is None and self.session.source is not None
        self.epoch = self.session.position.epoch if self.epoch is None else self.epoch + 1
        self.rest = self.session.begin_epoch(self.epoch, self.loader, resuming)
        if self.session.span(resuming):
            setattr(self.rest, _POSITIONED, True)


class _Position(int):
    """The steps of an epoch. The loop divides the saved step by it to find its place, which we know better."""

    epoch = steps = 0

    def __rfloordiv__(self, step: int) -> int:
        return self.epoch

    def __rmod__(self, step: int) -> int:
        return self.steps


def _values_in_one_piece(original: Original, trainer: Any, args: Any, dataloader: Any, total: int) -> Any:
    if (session := _session(trainer)) is None:
        return original(trainer, args, dataloader, total)
    session.epochs = dataloader if isinstance(dataloader, _Epochs) else _Epochs(session, dataloader)
    epochs, steps, *others, rounds, last_step = original(trainer, args, session.epochs.loader, total)
    position, epochs = _plan(session, session.epochs.loader, rounds, last_step, epochs)
    start = _Position(steps)
    start.epoch, start.steps = (
        (position.epoch, position.steps_done) if position.step < position.last_step else (epochs, 0)
    )
    span = session.span(resuming=True)
    # The scheduler is built for the last of these. `_before_callbacks` gives the state the true last step.
    return epochs, start, *others, sum(span) if span else rounds, position.schedule_steps


def _before_callbacks(original: Original, state: Any, trainer: Any, max_steps: int, *args: Any) -> None:
    if (session := _session(trainer)) is None or session.position is None:
        return original(state, trainer, max_steps, *args)
    original(state, trainer, session.position.last_step, *args)
    if trainer.callback_handler.train_dataloader is session.epochs:
        trainer.callback_handler.train_dataloader = session.epochs.loader
    return saving.begin(session)


def _epoch_begin(original: Original, handler: Any, *args: Any, **kwargs: Any) -> Any:
    control, session = original(handler, *args, **kwargs), running.get()
    if session and session.epochs is not None and session.trainer.callback_handler is handler:
        session.epochs.begin()
    return control
