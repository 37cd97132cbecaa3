"""From the names and layouts in a model folder back to those of the model in memory."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from unified_ckpt.conventions import model_config
from unified_ckpt.exporters.model_folder import has_adapters, hub_conversion, placeholders
from unified_ckpt.fragment import Catalog
from unified_ckpt.geometry import Box
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy

_PEFT_PREFIX = "base_model.model."


def is_adapter(source: Imported, names: Collection[str]) -> bool:
    """Whether the weights are a PEFT adapter's without its base."""
    own_file = any(file.name.startswith("adapter_model") for file in source.files)
    return own_file or (any(".lora_" in n for n in names) and not any("proj.base_layer." in n for n in names))


def with_adapter_name(source: Imported, weights: dict[str, Any]) -> dict[str, Any]:
    """PEFT drops the adapter's name when it saves. Without the model, put it back as LoRA has it."""
    whole = model_config.read_json(source.store, model_config.ADAPTER_CONFIG).get("modules_to_save") or []
    rules = [
        (r"\.(lora_(embedding_)?[AB])(?=(\.weight|\.bias)?$)", r".\1.default"),
        (r"\.lora_magnitude_vector$", r"\g<0>.default.weight"),
        *((rf"\.{re.escape(module)}(?=\.)", r"\g<0>.modules_to_save.default") for module in whole),
    ]

    def named(name: str) -> str:
        return next((re.sub(old, new, name, count=1) for old, new in rules if re.search(old, name)), name)

    return {named(name): value for name, value in weights.items()}


def in_memory(weights: dict[str, Any], model: Any, catalog: Catalog, hub_names: bool) -> dict[str, Any]:
    """Entries that are not recognised keep their names, so that a load lists them."""
    state = placeholders(catalog)
    if has_adapters(model):
        adapter = next(iter(model.peft_config))
        # The adapter's own copies come last, and so go over the modules that they stand in for.
        ordered = sorted(state, key=lambda name: f".{adapter}" in name)
        names = {model_config.saved_name(name, adapter).removeprefix(_PEFT_PREFIX): name for name in ordered}
        return {n if n in state else names.get(n.removeprefix(_PEFT_PREFIX), n): v for n, v in weights.items()}
    if not hub_names or not hasattr(model, "base_model_prefix") or weights.keys() <= state.keys():
        return weights
    convert = hub_conversion(model)
    with _KeepViews():
        converted = convert(dict(state))
    owners, rest = {id(tensor): name for name, tensor in state.items()}, dict(weights)
    blocks: dict[str, list[tuple[Box, Lazy]]] = {}
    for entry, view in converted.items():
        name = owners.get(id(view)) or owners.get(id(view._base))
        if (
            name
            and getattr(rest.get(entry), "shape", None) == view.shape
            and (block := _placed(rest[entry], view, state[name]))
        ):
            blocks.setdefault(name, []).append(block)
            del rest[entry]
    return {name: lazy.assembled(state[name].shape, parts) for name, parts in blocks.items()} | rest


class _KeepViews(TorchFunctionMode):
    """With no copies made, each converted tensor is a view whose strides say where in its source it lies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
        return args[0] if copies else func(*args, **(kwargs or {}))


def _placed(stored: Lazy, view: torch.Tensor, whole: torch.Tensor) -> tuple[Box, Lazy] | None:
    dims = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
    spans = [(dims.get(stride, -1), n) for n, stride in zip(view.shape, view.stride()) if n > 1]
    if view is whole or any(dim < 0 for dim, _ in spans):
        return (Box.whole(whole.shape), stored) if view is whole else None
    size = tuple(dict(spans).get(dim, 1) for dim in range(whole.dim()))
    start = tuple(map(int, np.unravel_index(int(view.storage_offset()), whole.shape)))
    order = sorted(range(len(spans)), key=lambda number: spans[number][0])
    return Box(start, size), stored.reshape([n for _, n in spans]).permute(*order).reshape(size)
