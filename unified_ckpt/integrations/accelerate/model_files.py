"""The script's hooks, and the `model.safetensors` files that stock writes for the models that they leave."""

from __future__ import annotations

import os
from functools import partial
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
    """A hook that writes a model by itself takes that model's entry out of the list of weights."""

    def __init__(self, accelerator: Any, safe_serialization: bool) -> None:
        self._accelerator = accelerator
        self._sharded = _is_sharded(accelerator)
        self._file = "model{}.safetensors" if safe_serialization else "pytorch_model{}.bin"
        # The numbers of the models that get a file.
        self._left = [] if self._sharded else list(range(len(accelerator._models)))

    def call_hooks(self, folder: str) -> None:
        models, hooks = self._accelerator._models, self._accelerator._save_model_state_pre_hook.values()
        if not hooks:
            return
        os.makedirs(folder, exist_ok=True)
        whole = partial(self._accelerator.get_state_dict, unwrap=False)
        given: list[Any] = [{} if self._sharded else whole(model) for model in models]
        weights = list(given)
        for hook in hooks:
            hook(models, weights, folder)
        self._left = [number for number in self._left if any(given[number] is left for left in weights)]

    def warn_of_stock_files(self, comm: RankGroup, folder: str) -> None:
        if self._left and comm.rank == 0 and os.path.isfile(old := os.path.join(folder, "optimizer.bin")):
            warn_once(
                f"{old} is from an earlier stock save. A job without this package would load it together with the new "
                "weights, and not notice. Delete it once this save is committed."
            )

    def add_to(self, models: Models) -> None:
        for contents in models.values():
            if isinstance(contents.adapter, Job):
                contents.derive = partial(self._outputs, contents.adapter.module)

    def _outputs(self, module: Any, catalog: Catalog) -> list[Output]:
        """`module` is a prepared model, or holds the several that one optimizer steps."""
        outputs = []
        for position, number in enumerate(self._left):
            file = self._file.format(f"_{position}" if position else "")
            model, name = self._accelerator._models[number], folder_names.further_model(number)
            if module is unwrap(model):
                outputs.append(model_folder.state_dict_output(file, catalog))
            elif module._modules.get(name) is model:
                outputs.append(model_folder.state_dict_output(file, catalog, f"{name}."))
        return outputs
