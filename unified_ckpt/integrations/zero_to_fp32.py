"""Makes the functions of DeepSpeed's `zero_to_fp32` read our checkpoints, for the scripts that call them.

All that convert or load go through `get_fp32_state_dict_from_zero_checkpoint`, and so need no hook of their own.
"""

from __future__ import annotations

import atexit
import os
import re
import shutil
import tempfile
from typing import Any

import torch
from deepspeed.utils import zero_to_fp32

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.errors import CheckpointNotFoundError
from unified_ckpt.fragment import Key
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.manager.search import Locator
from unified_ckpt.source import Source

REQUIRED_NAMES = [
    (
        "0",
        "deepspeed.utils.zero_to_fp32",
        "get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir,tag,exclude_frozen_parameters,lazy_mode) "
        "_get_fp32_state_dict_from_zero_checkpoint(ds_checkpoint_dir,exclude_frozen_parameters) to_torch_tensor() "
        "get_optim_files(checkpoint_dir) get_model_state_file(checkpoint_dir,zero_stage)",
    )
]


def install(patches: Patches) -> None:
    patches.wrap(zero_to_fp32, "get_fp32_state_dict_from_zero_checkpoint", _state_dict)
    # A script that imported the public function before `enable()` still reaches this one.
    patches.wrap(zero_to_fp32, "_get_fp32_state_dict_from_zero_checkpoint", _state_dict_of_folder)
    # Lightning opens these two files itself, for the ZeRO stage and for its client state.
    patches.wrap(zero_to_fp32, "get_optim_files", _optimizer_files)
    patches.wrap(zero_to_fp32, "get_model_state_file", _model_file)


class _LazyTensor:
    """What `lazy_mode=True` gives, as DeepSpeed's own does: `contiguous()` reads the tensor."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._key = Key(name)
        info = source.catalog.tensors[self._key]
        self.shape = torch.Size(info.shape)
        self.dtype = torch.float32 if info.dtype.is_floating_point else info.dtype

    def contiguous(self) -> torch.Tensor:
        return self._source.read(self._key).to(self.dtype)


def _state_dict(
    original: Original,
    checkpoint_dir: Any,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    source = _open_ours(checkpoint_dir, tag) or _open_without_tag_folder(checkpoint_dir, tag)
    if source is None:
        return original(checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode)
    tensors = _lazy_tensors(source, exclude_frozen_parameters)
    return tensors if lazy_mode else zero_to_fp32.to_torch_tensor(tensors)


def _state_dict_of_folder(original: Original, ds_checkpoint_dir: Any, exclude_frozen_parameters: bool) -> Any:
    if source := _open_ours(ds_checkpoint_dir):
        return _lazy_tensors(source, exclude_frozen_parameters)
    return original(ds_checkpoint_dir, exclude_frozen_parameters)


def _optimizer_files(original: Original, checkpoint_dir: Any) -> list[str]:
    if (source := _open_ours(checkpoint_dir)) is None:
        return original(checkpoint_dir)
    # Callers only pass it on to `get_model_state_file`, which has no use for it here.
    stage = re.search(r"ZeRO-(\d)", source.catalog.layout.get("backend", ""))
    return [_temporary_file({"optimizer_state_dict": {"zero_stage": int(stage[1]) if stage else 0}})]


def _model_file(original: Original, checkpoint_dir: Any, zero_stage: int) -> str:
    if (source := _open_ours(checkpoint_dir)) is None:
        return original(checkpoint_dir, zero_stage)
    client_state = source.states().get(sections.CLIENT_STATE, {})
    if not isinstance(client_state, dict):
        client_state = {"client_state": client_state}
    return _temporary_file({"global_steps": source.catalog.step} | client_state)


def _open_ours(folder: Any, tag: str | None = None) -> Source | None:
    """None if the checkpoint meant is not in our format. Scripts call on one rank, so no other is waited for."""
    locator = Locator(RankGroup(alone=True), folder)
    return locator.newest(tag) if locator.holds_unified(tag) else None


def _open_without_tag_folder(folder: Any, tag: str | None) -> Source | None:
    """Under stock Trainer and Accelerate the engine's files are in a folder with such a tag. Ours are one level up."""
    step = re.fullmatch(r"global_step(\d+)", tag or "")
    if not (step or tag == "pytorch_model") or (source := _open_ours(folder)) is None:
        return None
    if not source.states().keys() & {sections.TRAINER, sections.ACCELERATE}:
        return None
    if step and int(step[1]) != source.catalog.step:
        raise CheckpointNotFoundError(f"{source.path} is at step {source.catalog.step}, so it has no tag {tag!r}.")
    return source


def _lazy_tensors(source: Source, exclude_frozen: bool) -> dict[str, Any]:
    """Tied names share one object, by which DeepSpeed knows to read them once."""
    weights = source.catalog.weights()
    names = [name for name, info in weights.items() if not (exclude_frozen and info.role == "frozen")]
    tensors = {name: _LazyTensor(source, name) for name in names}
    return tensors | {alias: tensors[name] for alias, name in source.catalog.aliases.items() if name in tensors}


def _temporary_file(contents: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp(prefix="unified_ckpt-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, "states.pt")
    torch.save(contents, path)
    return path
