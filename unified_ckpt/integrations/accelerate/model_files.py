"""The script's save hooks, and the `model.safetensors` files that stock writes for the models that they leave."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from accelerate.utils import DistributedType

from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.conventions import folder_names
from unified_ckpt.exporters import model_folder
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.fragment import Catalog
from unified_ckpt.saving.save import Models


class ModelFiles:
    """A hook that writes a model by itself takes that model's entry out of the list of weights."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._sharded = accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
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

    def add_to(self, models: Models) -> None:
        for contents in models.values():
            if isinstance(contents.adapter, Job):
                contents.derive = partial(self._outputs, contents.adapter.module)

    def _outputs(self, module: Any, catalog: Catalog) -> list[Output]:
        """`module` is a prepared model, or holds the several that one optimizer steps."""
        outputs = []
        for position, number in enumerate(self._left):
            file = f"model_{position}.safetensors" if position else "model.safetensors"
            model, name = self._accelerator._models[number], folder_names.further_model(number)
            if module is unwrap(model):
                outputs.append(model_folder.state_dict_output(file, catalog))
            elif module._modules.get(name) is model:
                outputs.append(model_folder.state_dict_output(file, catalog, f"{name}."))
        return outputs
