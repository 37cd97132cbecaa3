"""A PipelineModule. Its names already hold the global layer number, so only its tied layers need care."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from deepspeed.pipe import TiedLayerSpec

Named = list[tuple[str, torch.Tensor]]


def label(engine: Any) -> str:
    if not engine.pipeline_parallelism or engine.num_stages == 1:
        return ""
    return f"PP{engine.num_stages} (cut at {','.join(map(str, engine.module.parts[1:-1]))})"


def with_untied_copies(module: Any, named: Named) -> Named:
    """Name the parameters of tied layers that are not in `tied_weight_attr` after the layers that use them.

    DeepSpeed builds those once a stage and never synchronises them, so they are not replicas.
    """
    renamed: dict[str, list[str]] = {}
    for key, layer in module.tied_modules.items():
        uses = [n for n, spec in enumerate(module._layer_specs) if isinstance(spec, TiedLayerSpec) and spec.key == key]
        here = [n for n in uses if module.stage_owner(n) == module.stage_id]
        prefixes = [f"tied_modules.{key}" if n == uses[0] else str(n) for n in here]
        tied = {id(attrgetter(attribute)(layer)) for attribute in module.tied_weight_attrs[key]}
        for name, param in layer.named_parameters(remove_duplicate=False):
            if id(param) not in tied:
                renamed[f"tied_modules.{key}.{name}"] = [f"{prefix}.{name}" for prefix in prefixes]
    return [(new, tensor) for name, tensor in named for new in renamed.get(name, [name])]
