"""Choosing the batch settings of a resumed run, and telling Trainer and DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unified_ckpt.integrations.trainer.position import Batch

_DEEPSPEED_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")


def current(trainer: Any) -> Batch:
    """The settings that Trainer trains with now."""
    args = trainer.args
    accumulation = args.gradient_accumulation_steps
    # Under DataParallel, one process has several devices.
    per_process = trainer._train_batch_size
    devices = max(args.n_gpu, 1)
    if per_process % devices:
        # auto_find_batch_size has lowered it to a number that they share unevenly, so they count as one.
        devices = 1
    if trainer.accelerator.split_batches:
        processes = 1
    else:
        processes = trainer.get_total_train_batch_size(args) // per_process // accumulation
    return Batch(per_process // devices, accumulation, devices * processes)


def choose(
    configured: Batch, saved: Batch, configured_before: tuple[int, int], policy: str, fits: int
) -> tuple[Batch, str | None]:
    """The settings to go on with, and the reason if the global batch changes.

    `configured_before` is the per-device batch and the accumulation in the saved run's arguments, `policy` is the
    option `global_batch`, and `fits` is the largest per-device batch that is known to fit in memory.
    """
    kept = configured._replace(per_device=min(configured.per_device, fits)).keeping(saved.total)
    if configured.total == saved.total:
        return kept or configured, None
    if policy == "new":
        return configured, 'global_batch is "new"'
    if (configured.per_device, configured.accumulation) != tuple(configured_before):
        return configured, "the batch settings were changed"
    if kept is None:
        return configured, f"{saved.total} cannot be split among {configured.replicas} replicas"
    return kept, None


@contextmanager
def applied(trainer: Any, batch: Batch) -> Iterator[None]:
    """Train with these settings, and then give the user's arguments back as they were."""
    args = trainer.args
    before = args.per_device_train_batch_size, args.gradient_accumulation_steps, trainer._train_batch_size
    if batch != current(trainer):
        args.per_device_train_batch_size = batch.per_device
        args.gradient_accumulation_steps = batch.accumulation
        trainer._train_batch_size = args.train_batch_size
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    if plugin:
        _tell_deepspeed(plugin, args)
        _forget_batch_mismatches(plugin)
    try:
        yield
    finally:
        args.per_device_train_batch_size, args.gradient_accumulation_steps, trainer._train_batch_size = before
        if plugin:
            _tell_deepspeed(plugin, args)


def _tell_deepspeed(plugin: Any, args: Any) -> None:
    per_device, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    total = per_device * accumulation * args.world_size
    plugin.deepspeed_config.update(zip(_DEEPSPEED_KEYS, (per_device, accumulation, total)))


def _forget_batch_mismatches(plugin: Any) -> None:
    """Trainer would refuse batch sizes that are written into the config, and were right for the layout that saved."""
    about_batches = tuple(f"- ds {key}=" for key in _DEEPSPEED_KEYS)
    mismatches = getattr(plugin.hf_ds_config, "mismatches", [])
    mismatches[:] = [line for line in mismatches if not line.startswith(about_batches)]
