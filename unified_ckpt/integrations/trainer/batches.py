"""Choosing the batch settings of a resumed run, and telling Trainer and DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unified_ckpt.integrations.trainer.position import Batch

_DEEPSPEED_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")


def current(trainer: Any) -> Batch:
    args, size = trainer.args, trainer._train_batch_size
    devices, accumulation = max(args.n_gpu, 1), args.gradient_accumulation_steps
    ranks = 1 if trainer.accelerator.split_batches else trainer.get_total_train_batch_size(args) // size // accumulation
    return Batch(size // devices, accumulation, devices * ranks)


def choose(
    configured: Batch, saved: Batch, saved_typed: tuple[int, int], policy: str, fits: int
) -> tuple[Batch, str | None]:
    """The settings to go on with, and the reason if the global batch changes."""
    kept = configured._replace(per_device=min(configured.per_device, fits)).keeping(saved.total)
    if configured.total == saved.total:
        return kept or configured, None
    if policy == "new":
        return configured, 'global_batch is "new"'
    if configured[:2] != tuple(saved_typed):
        return configured, "the batch settings were changed"
    return (kept, None) if kept else (configured, f"{saved.total} cannot be split among {configured.replicas} replicas")


@contextmanager
def applied(trainer: Any, batch: Batch) -> Iterator[None]:
    """Train with these settings, and then give the user's arguments back as they were."""
    args = trainer.args
    before = args.per_device_train_batch_size, args.gradient_accumulation_steps, trainer._train_batch_size
    args.per_device_train_batch_size, args.gradient_accumulation_steps = batch[:2]
    trainer._train_batch_size = args.train_batch_size
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    if plugin:
        _tell_deepspeed(plugin, args)
        # Numbers written into the config were right for the layout that saved.
        found = getattr(plugin.hf_ds_config, "mismatches", [])
        found[:] = [line for line in found if not line.startswith(tuple(f"- ds {key}=" for key in _DEEPSPEED_KEYS))]
    try:
        yield
    finally:
        args.per_device_train_batch_size, args.gradient_accumulation_steps, trainer._train_batch_size = before
        if plugin:
            _tell_deepspeed(plugin, args)


def _tell_deepspeed(plugin: Any, args: Any) -> None:
    size, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    plugin.deepspeed_config.update(zip(_DEEPSPEED_KEYS, (size, accumulation, size * accumulation * args.world_size)))
