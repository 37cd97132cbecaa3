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
from unified_ckpt.integrations.trainer.data import POSITIONED
from unified_ckpt.integrations.trainer.position import ceil_div
from unified_ckpt.integrations.trainer.progress import Progress
from unified_ckpt.integrations.trainer.session import Session, running

_RELEASE = Version(transformers.__version__).release[:2]
_TRAINER = "transformers.trainer:Trainer"
_JIT = "transformers.trainer_jit_checkpoint:JITCheckpointCallback"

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
    ("0", "transformers.trainer_utils", "get_last_checkpoint(folder)"),
    ("0", "transformers.trainer_callback:CallbackHandler", "on_save(args,state)"),
    ("0", "transformers:TrainerState", "load_from_json(json_path) best_global_step stateful_callbacks"),
    ("0", "transformers.trainer_callback:CallbackHandler", "on_epoch_end(args,state,control) on_train_end(args,state)"),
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
    if _RELEASE >= (5, 3):
        _hook_loop_of_methods(patches)
    else:
        _hook_loop_in_one_piece(patches)
    patches.wrap(Trainer, "_inner_training_loop", _loop)
    patches.wrap(CallbackHandler, "on_epoch_end", _epoch_end)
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


def _session_of_callbacks(handler: Any) -> Session | None:
    session = running.get()
    return session if session and session.progress and session.trainer.callback_handler is handler else None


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
            if _RELEASE < (5, 3) and not _is_sequence_parallel(trainer):
                get_loader = trainer.get_train_dataloader
                session.until_begun.set(trainer, "get_train_dataloader", lambda: _SteeredLoader(session, get_loader()))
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


def _is_sequence_parallel(trainer: Any) -> bool:
    """Trainer then wraps the loader later, and takes several steps over each batch."""
    return _RELEASE >= (5, 0) and trainer.get_sp_size() > 1


def _plan(
    session: Session, loader: Any, micro_batches: int | None, last_step: int, epochs: int
) -> tuple[Progress, int]:
    """From stock Trainer's counts: where the run starts, and the number of epochs that it takes."""
    sequence_parallel = _is_sequence_parallel(session.trainer)
    progress = session.plan(loader, micro_batches if has_length(loader) else None, last_step, sequence_parallel)
    position = progress.position
    if sequence_parallel and position.rescaled and _RELEASE < (5, 3):
        raise UnsupportedError(
            "With sequence parallelism, a resume with another global batch or dataset needs Transformers 5.3."
        )
    counted_in_steps = position.budget.max_steps > 0 and position.epoch_samples is not None
    if counted_in_steps and (position.resized or position.rescaled):
        epochs = position.epochs_needed
    return progress, epochs


def _epoch_end(original: Original, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if session := _session_of_callbacks(handler):
        session.end_epoch(control)
    return original(handler, args, state, control, **kwargs)


def _skip_batches(original: Original, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dataloader, _SteeredLoader):
        dataloader.this_epoch = _skip_batches(original, dataloader.this_epoch, *args, **kwargs)
        return dataloader
    return dataloader if getattr(dataloader, POSITIONED, False) else original(dataloader, *args, **kwargs)


def _to_delete_at_the_end(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The stock deletion knows only one local disk, so `keep_only_best` does it instead."""
    session = running.get()
    return [] if session and session.keeps_only_best else original(*args, **kwargs)


def _hook_loop_of_methods(patches: Patches) -> None:
    patches.wrap(Trainer, "set_initial_training_values", _initial_values)
    patches.wrap(Trainer, "_init_training_state", _init_state)
    patches.wrap(Trainer, "_prepare_for_training", _prepare)
    patches.wrap(Trainer, "_run_epoch", _run_epoch)


def _initial_values(original: Original, trainer: Any, args: Any, dataloader: Any) -> Any:
    values = original(trainer, args, dataloader)
    if (session := _session(trainer)) is None:
        return values
    epochs, *others, micro_batches, last_step = values
    progress, epochs = _plan(session, dataloader, micro_batches, last_step, epochs)
    return epochs, *others, micro_batches, progress.position.last_step


def _init_state(original: Original, trainer: Any, last_step: int, steps: int, epochs: int, *args: Any) -> Any:
    """Returns the epoch to start in, and the micro batches to skip."""
    stock_start = original(trainer, last_step, steps, epochs, *args)
    session = _session(trainer)
    if session is None or session.source is None or session.progress is None:
        return stock_start
    start = _LoopStart(session.progress, epochs)

    def start_again() -> None:
        assert session.progress is not None
        original(trainer, session.progress.position.last_step, steps, epochs, *args)
        start.set(session.progress)

    session.steer_loop = start_again
    return start if session.fallback and session.fallback.is_open else start.epoch, start.micro_batches


class _LoopStart:
    """Stands in for the first epoch's number. The loop has it before the load, which may take an older checkpoint."""

    def __init__(self, progress: Progress, epochs: int) -> None:
        self._epochs = epochs
        self.set(progress)

    def set(self, progress: Progress) -> None:
        self.epoch, steps_done = progress.start(self._epochs)
        self.micro_batches = steps_done * progress.position.batch.accumulation

    def __index__(self) -> int:
        return self.epoch

    def __str__(self) -> str:
        return str(self.epoch)


def _prepare(original: Original, trainer: Any, max_steps: int, *args: Any, **kwargs: Any) -> Any:
    if (session := _session(trainer)) is None:
        return original(trainer, max_steps, *args, **kwargs)
    schedule_steps = session.progress.position.schedule_steps if session.progress else max_steps
    prepared = original(trainer, schedule_steps, *args, **kwargs)
    saving.begin(session)
    return prepared


def _run_epoch(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    session = _session(trainer)
    if session is None or session.progress is None:
        return original(trainer, *args, **kwargs)
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    given = call.arguments
    if isinstance(start := given["epochs_trained"], _LoopStart):
        given.update(epochs_trained=start.epoch, steps_trained_in_current_epoch=start.micro_batches)
    resuming = session.source is not None and given["epoch"] == given["epochs_trained"]
    loader = session.begin_epoch(given["epoch"], given["train_dataloader"], resuming)
    given["train_dataloader"] = loader
    if length := session.progress.epoch_length(resuming):
        setattr(loader, POSITIONED, True)
        given.update(
            steps_in_epoch=length.total,
            steps_trained_in_current_epoch=length.done,
            num_update_steps_per_epoch=ceil_div(length.total, session.progress.position.batch.accumulation),
        )
    return original(*call.args, **call.kwargs)


def _hook_loop_in_one_piece(patches: Patches) -> None:
    patches.wrap(Trainer, "set_initial_training_values", _initial_values_in_one_piece)
    patches.wrap(TrainerState, "init_training_references", _before_callbacks)
    patches.wrap(CallbackHandler, "on_epoch_begin", _epoch_begin)


class _SteeredLoader:
    """Stands in for a resumed run's loader, which the loop asks for its length and its batches once an epoch."""

    def __init__(self, session: Session, loader: Any) -> None:
        self.session = session
        self.loader = loader
        # What the current epoch trains on, and its number. None until the first one begins.
        self.this_epoch = loader
        self.epoch: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        assert self.session.progress is not None
        length = self.session.progress.epoch_length(resuming=self.epoch is None)  # asked just before the epoch begins
        return length.total if length else len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # 4.57 sets the epoch before it skips batches, and the loader that skips them starts at epoch 0.
        if self.epoch is not None and hasattr(self.this_epoch, "set_epoch"):
            self.this_epoch.set_epoch(self.epoch)
        return iter(self.this_epoch)

    def begin_epoch(self) -> None:
        progress = self.session.progress
        assert progress is not None
        resuming = self.epoch is None and self.session.source is not None
        self.epoch = progress.first_epoch if self.epoch is None else self.epoch + 1
        self.this_epoch = self.session.begin_epoch(self.epoch, self.loader, resuming)
        if progress.epoch_length(resuming):
            setattr(self.this_epoch, POSITIONED, True)


class _StepsPerEpoch(int):
    """The loop divides the saved step by this number to find where it stands, which we know better."""

    epoch = 0
    steps_done = 0

    def __rfloordiv__(self, step: int) -> int:
        return self.epoch

    def __rmod__(self, step: int) -> int:
        return self.steps_done


def _initial_values_in_one_piece(original: Original, trainer: Any, args: Any, dataloader: Any, total: int) -> Any:
    if (session := _session(trainer)) is None:
        return original(trainer, args, dataloader, total)
    steered = dataloader if isinstance(dataloader, _SteeredLoader) else _SteeredLoader(session, dataloader)
    session.steered_loader = steered
    epochs, steps, *others, micro_batches, last_step = original(trainer, args, steered.loader, total)
    progress, epochs = _plan(session, steered.loader, micro_batches, last_step, epochs)
    steps_per_epoch = _StepsPerEpoch(steps)

    def steer() -> None:
        assert session.progress is not None
        if steered is not dataloader:
            # Under sequence parallelism the loop reads its own loader, which we cannot empty for an epoch that is over.
            session.progress.epoch_end_due = False
        steps_per_epoch.epoch, steps_per_epoch.steps_done = session.progress.start(epochs)

    steer()
    session.steer_loop = steer
    if length := progress.epoch_length(resuming=True):
        micro_batches = length.total
    # The scheduler is built for the last of these. `_before_callbacks` gives the state the true last step.
    return epochs, steps_per_epoch, *others, micro_batches, progress.position.schedule_steps


def _before_callbacks(original: Original, state: Any, trainer: Any, max_steps: int, *args: Any) -> None:
    if (session := _session(trainer)) is None or session.progress is None:
        return original(state, trainer, max_steps, *args)
    original(state, trainer, session.progress.position.last_step, *args)
    if trainer.callback_handler.train_dataloader is session.steered_loader:
        trainer.callback_handler.train_dataloader = session.steered_loader.loader
    return saving.begin(session)


def _epoch_begin(original: Original, handler: Any, *args: Any, **kwargs: Any) -> Any:
    control = original(handler, *args, **kwargs)
    if session := _session_of_callbacks(handler):
        session.steered_loader.begin_epoch()
    return control
