"""The script's hooks, and the `model.safetensors` files that stock writes for the models that they leave."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import DistributedType

from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names
from unified_ckpt.errors import warn_once
from unified_ckpt.exporters import model_folder
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.fragment import Catalog
from unified_ckpt.saving.save import Models


def call_load_hooks(accelerator: Any, folder: str) -> None:
    """Stock gives them no sharded model, since a hook could not load one. All hooks share one list."""
    models = [] if _is_sharded(accelerator) else list(accelerator._models)
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(models, folder)


def _is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)


class ModelFiles:
    """Stock writes what the hooks leave in the list of weights. A hook that writes a model takes its entry out."""

    def __init__(self, accelerator: Any, safe_serialization: bool) -> None:
        self._accelerator = accelerator
        self._sharded = _is_sharded(accelerator)
        self._safe = safe_serialization
        self._file = "model{}.safetensors" if safe_serialization else "pytorch_model{}.bin"
        # For each file: the number of the model that it holds, or the state dict that a hook has made for it.
        self._left: list[int | dict[str, Any]] = [] if self._sharded else list(range(len(accelerator._models)))

    def call_hooks(self, folder: str) -> None:
        models, hooks = self._accelerator._models, self._accelerator._save_model_state_pre_hook.values()
        if not hooks:
            return
        os.makedirs(folder, exist_ok=True)
        whole = partial(self._accelerator.get_state_dict, unwrap=False)
        given: list[Any] = [{} if self._sharded else whole(model) for model in models]
        weights, before = list(given), [dict(state) for state in given]
        for hook in hooks:
            hook(models, weights, folder)
        untouched = {id(state): n for n, state in enumerate(given) if _holds_the_same(state, before[n])}
        self._left = [] if self._sharded else [untouched.get(id(state), state) for state in weights]

    def frozen_base(self, job: Job) -> list[str]:
        """What a save leaves out: the frozen weights under an adapter, where a hook keeps them out of stock's files."""
        models = [unwrap(model) for model in self._accelerator._models]
        whole = {id(models[entry]) for entry in self._left if isinstance(entry, int)}
        modules = list(job.module.modules())
        if self._sharded or any(id(module) in whole for module in modules):
            return []
        # A state dict that a hook has made may be any model's, with all its weights.
        if not all(isinstance(entry, int) for entry in self._left):
            return job.quantized_names()
        is_base = any(map(model_folder.has_adapters, modules)) or job.quantized_names()
        return job.frozen_names() if is_base else []

    def warn_of_stock_files(self, comm: RankGroup, folder: str) -> None:
        if self._left and comm.rank == 0 and os.path.isfile(old := os.path.join(folder, "optimizer.bin")):
            warn_once(
                f"{old} is from an earlier stock save. A job without this package would load it together with the new "
                "weights, and not notice. Delete it once this save is committed."
            )

    def add_to(self, models: Models) -> None:
        for part, contents in models.items():
            if isinstance(contents.adapter, Job):
                contents.derive = partial(self._outputs, contents.adapter.module, part is None)

    def _outputs(self, module: Any, is_main: bool, catalog: Catalog) -> list[Output]:
        """`module` is a prepared model, or holds the several that one optimizer steps."""
        outputs = []
        for position, entry in enumerate(self._left):
            file = self._file.format(f"_{position}" if position else "")
            if not isinstance(entry, int):
                outputs += [self._as_stock_writes(file, entry)] if is_main else []
                continue
            model, name = self._accelerator._models[entry], folder_names.further_model(entry)
            if module is unwrap(model):
                outputs.append(model_folder.state_dict_output(file, catalog))
            elif module._modules.get(name) is model:
                outputs.append(model_folder.state_dict_output(file, catalog, f"{name}."))
        return outputs

    def _as_stock_writes(self, file: str, state: dict[str, Any]) -> Output:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, file)
            self._accelerator.save(state, path, safe_serialization=self._safe)
            return Output.of_bytes(file, path.read_bytes())


def _holds_the_same(state: dict[str, Any], before: dict[str, Any]) -> bool:
    return state.keys() == before.keys() and all(state[name] is before[name] for name in state)
