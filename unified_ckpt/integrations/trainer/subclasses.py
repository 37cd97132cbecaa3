"""What a Trainer's subclass, model and callbacks do with a checkpoint's folder, beyond what stock does."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import PreTrainedModel, Trainer, TrainerCallback

from unified_ckpt.adapters.job import is_quantized
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.exporters.model_folder import has_adapters

# Transformers' trackers read the folder in `on_save` only if this attribute has this value. None: they never do.
_UPLOADS_IF: dict[str, tuple[str, Any] | None] = {
    "WandbCallback": ("_log_model", "checkpoint"),
    "MLflowCallback": ("_log_artifacts", True),
    "NeptuneCallback": ("_should_upload_checkpoint", True),
    "ClearMLCallback": ("_log_model", True),
    "FlyteCallback": ("sync_checkpoints", True),
    "DVCLiveCallback": ("_log_model", "all"),
    "SwanLabCallback": None,
    "TrackioCallback": None,
}
_STATE_METHODS = (
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state", "_load_from_checkpoint"),
)


def writes_own_model_files(trainer: Any) -> bool:
    """Whether the model's files come from other code than the libraries' own, whose output we know and write faster."""
    if any(_is_overridden(trainer, name, Trainer) for name in ("save_model", "_save")):
        return True
    model = unwrap(trainer.model)
    if isinstance(model, PreTrainedModel) and _is_overridden(model, "save_pretrained", PreTrainedModel):
        return True
    if not has_adapters(model) and any(map(is_quantized, model.parameters())):
        return True
    return not _definer(model, "state_dict").__module__.startswith("torch.")


def reader_of_the_folder(trainer: Any) -> str | None:
    """The first thing that may open a checkpoint's folder once it is saved, and so cannot wait for the background."""
    if method := _own_save_checkpoint(trainer):
        return method
    if trainer.args.load_best_model_at_end and _is_overridden(trainer, "_load_best_model", Trainer):
        return f"{type(trainer).__name__}._load_best_model"
    for callback in filter(_reads_on_save, trainer.callback_handler.callbacks):
        return f"{type(callback).__name__}.on_save"
    return None


def keeper_of_own_state(trainer: Any) -> str | None:
    """The first method that may write state into a checkpoint's folder for a resume, or read it there."""
    for method in _STATE_METHODS:
        if _is_overridden(trainer, method, Trainer):
            return f"{_definer(trainer, method).__name__}.{method}"
    may_read = sees_resumed_folder(trainer) or _is_overridden(trainer, "train", Trainer)
    return _own_save_checkpoint(trainer) if may_read else None


def sees_resumed_folder(trainer: Any) -> bool:
    """Whether other code than Trainer's is given the path of the checkpoint that is resumed, and may read there."""
    methods = [name for name in _STATE_METHODS if name.startswith("_load")]
    methods += ["_inner_training_loop", "_init_training_state", "_prepare_for_training", "_run_epoch"]
    return any(hasattr(Trainer, name) and _is_overridden(trainer, name, Trainer) for name in methods)


def overrides_loop(trainer: Any) -> bool:
    return _is_overridden(trainer, "_inner_training_loop", Trainer)


def _own_save_checkpoint(trainer: Any) -> str | None:
    """TRL's trainers do not count, since they only write a model card first."""
    for cls in type(trainer).__mro__:
        if "_save_checkpoint" in vars(cls) and cls is not Trainer and not cls.__module__.startswith("trl."):
            return f"{cls.__name__}._save_checkpoint"
    return None


def _reads_on_save(callback: Any) -> bool:
    cls = _definer(callback, "on_save")
    if "on_save" in vars(callback) or cls is TrainerCallback:
        return "on_save" in vars(callback)
    if not cls.__module__.startswith("transformers.") or cls.__name__ not in _UPLOADS_IF:
        return True
    condition = _UPLOADS_IF[cls.__name__]
    return condition is not None and getattr(callback, condition[0], None) == condition[1]


def _definer(thing: Any, method: str) -> type:
    return next((cls for cls in type(thing).__mro__ if method in vars(cls)), type(thing))


def _is_overridden(thing: Any, method: str, base: type) -> bool:
    if method in vars(thing) or _definer(thing, method) is not base:
        return True
    # Some programs replace the method on the library's class.
    return not inspect.unwrap(vars(base)[method]).__module__.startswith("transformers.")
