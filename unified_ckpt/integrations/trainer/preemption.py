"""Trainer's SIGTERM checkpoint, taken by all ranks together at the next step boundary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer.session import saving_session
from unified_ckpt.integrations.trainer.votes import any_rank


def install(patches: Patches, callback_class: type) -> None:
    # At these points DeepSpeed has already stepped, or a batch has been taken, and Trainer has not counted it.
    for event in ("on_step_begin", "on_pre_optimizer_step", "on_epoch_end"):
        patches.wrap(callback_class, event, _not_now)
    patches.wrap(callback_class, "on_step_end", _at_step_end)


def _not_now(original: Callable[..., Any], callback: Any, *args: Any, **kwargs: Any) -> Any:
    return None if saving_session(callback.trainer) else original(callback, *args, **kwargs)


def _at_step_end(
    original: Callable[..., Any], callback: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    if not (callback.jit_manager and (session := saving_session(callback.trainer))):
        return original(callback, args, state, control, **kwargs)
    if any_rank(session, callback.jit_manager.is_checkpoint_requested):
        callback.jit_manager.is_checkpoint_requested = False
        session.preempted = True
        control.should_save, control.should_training_stop = False, True
        callback.trainer._save_checkpoint(callback.trainer.model, trial=None)
    return None
