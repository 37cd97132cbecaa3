"""Stock Trainer's `save_model` within a checkpoint: with real weights for their owner, or with none for our own way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.conventions.model_config import ADAPTER_FILE, WEIGHTS_FILE
from unified_ckpt.exporters import model_folder
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.integrations.trainer.session import Session

_WEIGHT_FILES = (WEIGHTS_FILE, ADAPTER_FILE, "pytorch_model.bin", "adapter_model.bin")


def write_with_whole_weights(
    original: Original, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> None:
    """As stock does where it is told to gather a sharded model. Our checkpoints always hold a model that opens."""
    if trainer.is_fsdp_enabled and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type):
        weights = trainer.accelerator.get_state_dict(trainer.model)
        if trainer.args.should_save:
            trainer._save(output_dir, state_dict=weights)
        return
    patches = Patches()
    if trainer.is_deepspeed_enabled and trainer.deepspeed.zero_optimization_stage() == 3:
        patches.set(trainer.deepspeed, "zero_gather_16bit_weights_on_model_save", lambda: True)
        patches.set(trainer, "_save", partial(_save_gathered, trainer._save, trainer.deepspeed.module))
    try:
        original(trainer, output_dir, *args, **kwargs)
    finally:
        patches.undo()


def write_description(session: Session, staging: str) -> None:
    """Let stock Trainer write the config, the tokenizer and the arguments. The weights are streamed later."""
    if session.comm.rank != 0:
        return
    job = session.job()
    stand_ins = {}
    if model_folder.has_adapters(unwrap(job.module)):
        like = model_folder.placeholders(job.describe())
        stand_ins = {name: torch.zeros([1] * tensor.ndim, device="cpu") for name, tensor in like.items()}
    session.trainer._save(staging, state_dict=stand_ins)


def description_outputs(staging: str) -> list[Output]:
    files = [path for path in sorted(Path(staging).rglob("*")) if path.is_file() and path.name not in _WEIGHT_FILES]
    return [Output.of_bytes(path.relative_to(staging).as_posix(), path.read_bytes()) for path in files]


def _save_gathered(save: Original, module: torch.nn.Module, output_dir: str, state_dict: Any = None) -> None:
    with _lent(module, state_dict or {}):
        save(output_dir, state_dict=state_dict)


@contextmanager
def _lent(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """A subclass may read the model and not the state dict that it is given. ZeRO-3 leaves its parameters empty."""
    params = {name: param for name, param in module.named_parameters() if name in weights and not param.numel()}
    empty = {name: param.data for name, param in params.items()}
    try:
        for name, param in params.items():
            param.data = weights[name]
        yield
    finally:
        for name, param in params.items():
            param.data = empty[name]
