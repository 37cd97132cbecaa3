"""From the names and layouts in a model folder back to those of the model in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from unified_ckpt.exporters.model_folder import has_adapters, hub_conversion, placeholders
from unified_ckpt.fragment import Catalog
from unified_ckpt.geometry import Box
from unified_ckpt.importers.huggingface.adapters import with_model_names
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.lazy import Lazy


def in_memory(weights: dict[str, Any], model: Any, catalog: Catalog, hub_names: bool) -> dict[str, Any]:
    """Entries that are not recognised keep their names, so that a load lists them."""
    if has_adapters(model):
        return with_model_names(weights, next(iter(model.peft_config)), catalog)
    state = placeholders(catalog)
    if not hub_names or not hasattr(model, "base_model_prefix") or weights.keys() <= state.keys():
        return weights
    convert = hub_conversion(model)
    with _KeepViews():
        converted = convert(dict(state))
    owners, rest = {id(tensor): name for name, tensor in state.items()}, dict(weights)
    blocks: dict[str, list[tuple[Box, Lazy]]] = {}
    for entry, view in converted.items():
        name = owners.get(id(view)) or owners.get(id(view._base))
        if name is None or getattr(rest.get(entry), "shape", None) != view.shape:
            continue
        if block := _placed(rest[entry], view, state[name]):
            blocks.setdefault(name, []).append(block)
            del rest[entry]
    return {name: lazy.assembled(state[name].shape, placed) for name, placed in blocks.items()} | rest


class _KeepViews(TorchFunctionMode):
    """With no copies made, each converted tensor is a view whose strides say where in its source it lies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
        return args[0] if copies else func(*args, **(kwargs or {}))


def _placed(stored: Lazy, view: torch.Tensor, whole: torch.Tensor) -> tuple[Box, Lazy] | None:
    """The box of `whole` that `view` covers, and `stored` in that box's layout. None if the view is no box."""
    if view is whole:
        return Box.whole(whole.shape), stored
    dim_of_stride = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
    steps = [(stride, length) for stride, length in zip(view.stride(), view.shape) if length > 1]
    if any(stride not in dim_of_stride for stride, _ in steps):
        return None
    # For each of the view's dimensions, the one of `whole` that it runs along, and how far.
    dims, lengths = [dim_of_stride[stride] for stride, _ in steps], [length for _, length in steps]
    size = tuple(dict(zip(dims, lengths)).get(dim, 1) for dim in range(whole.dim()))
    start = tuple(map(int, np.unravel_index(int(view.storage_offset()), whole.shape)))
    order = sorted(range(len(dims)), key=dims.__getitem__)
    return Box(start, size), stored.reshape(lengths).permute(*order).reshape(size)
