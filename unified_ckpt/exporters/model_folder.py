"""The weight files of a Transformers or PEFT folder, under the names that the Hub uses."""

from __future__ import annotations

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from unified_ckpt.conventions.model_config import ADAPTER_FILE, DEFAULT_ADAPTER, PEFT_PREFIX, WEIGHTS_FILE
from unified_ckpt.conventions.sizes import SHARD_SIZE, parse_size
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.exporters.outputs import Output, TensorGroup, safetensors_output
from unified_ckpt.format.torch_file import Streamed, TorchFile
from unified_ckpt.fragment import WORKING, Catalog, Key

Tensors = dict[str, torch.Tensor]


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def model_outputs(
    model: Any,
    catalog: Catalog,
    *,
    dtype: torch.dtype | None = None,
    shard_bytes: int | None = None,
    with_embeddings: bool = False,
) -> list[Output]:
    """The files of `model`'s weights, or of its adapters. `model` only tells names, and may be on the meta device.

    Weights are written in training precision unless `dtype` is given, and split as `save_pretrained` would unless
    `shard_bytes` is. `with_embeddings` adds those to an adapter's file even where PEFT sees no need.
    """
    state = placeholders(catalog, dtype)
    if has_adapters(model):
        names = {id(tensor): name for name, tensor in state.items()}
        return [
            safetensors_output(file, [_renamed(entry, tensor, names, catalog) for entry, tensor in entries.items()], {})
            for file, entries in _adapter_files(model, state, with_embeddings).items()
        ]
    state = _without_ties(model, _in_state_dict_order(model, state), catalog)
    shards = _into_shards(model, state, catalog, shard_bytes or _stock_shard_bytes(model))
    if len(shards) == 1:
        return [safetensors_output(WEIGHTS_FILE, shards[0], {})]
    files = {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
    parameters = sum(math.prod(info.shape) for info in catalog.weights().values() if info.role != "buffer")
    index = {
        "metadata": {
            "total_parameters": parameters,
            "total_size": sum(group.nbytes for shard in shards for group in shard),
        },
        "weight_map": {entry: file for file, shard in files.items() for group in shard for entry in group.tensors},
    }
    outputs = [safetensors_output(file, shard, {}) for file, shard in files.items()]
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    return [*outputs, Output.of_bytes(f"{WEIGHTS_FILE}.index.json", text.encode())]


def state_dict_output(file: str, catalog: Catalog, prefix: str = "") -> Output:
    """The weights whose names have the prefix, under the names that the model's own state dict gives them."""
    state = placeholders(catalog)
    names = [name for name in catalog.weights() if name.startswith(prefix)]
    tensors = {name.removeprefix(prefix): stored(catalog, name, state[name]) for name in names}
    if file.endswith(".safetensors"):
        return safetensors_output(file, [TensorGroup({name: tensor}) for name, tensor in tensors.items()], {})
    # Torch's format holds a tied weight once, under all of its names.
    for alias, name in catalog.aliases.items():
        if alias.startswith(prefix) and name in names:
            tensors[alias.removeprefix(prefix)] = tensors[name.removeprefix(prefix)]
    return Output.of_torch_file(file, TorchFile(tensors))


def adapter_names(model: Any, catalog: Catalog) -> set[str]:
    """The stored tensors that a PEFT model's adapter files are made of."""
    state = placeholders(catalog)
    used = {id(tensor) for entries in _adapter_files(model, state).values() for tensor in entries.values()}
    return {catalog.aliases.get(name, name) for name, tensor in state.items() if id(tensor) in used}


def placeholders(catalog: Catalog, dtype: torch.dtype | None = None) -> Tensors:
    """A state dict on the meta device. Libraries' renamings are read off by where each of its tensors ends up."""
    weights = catalog.weights()
    weights |= {alias: weights[name] for alias, name in catalog.aliases.items() if name in weights}
    state = {}
    for name, info in weights.items():
        # Floats of one byte are quantised weights or their scales, which the model needs as they are.
        castable = info.dtype.is_floating_point and info.dtype.itemsize > 1 and info.role != "buffer"
        cast = dtype if castable else None
        state[name] = torch.empty(info.shape, dtype=cast or info.training_dtype or info.dtype, device="meta")
    return state


def stored(catalog: Catalog, name: str, like: torch.Tensor) -> Streamed:
    """A weight of the checkpoint, in the dtype of its placeholder."""
    name = catalog.aliases.get(name, name)
    # Where the model's own copy was edited, that is the model.
    key = Key(name, WORKING) if Key(name, WORKING) in catalog.tensors else Key(name)
    return Streamed(tuple(like.shape), like.dtype, key)


def adapter_file(adapter: str) -> str:
    return ADAPTER_FILE if adapter == DEFAULT_ADAPTER else f"{adapter}/{ADAPTER_FILE}"


def hub_conversion(model: Any) -> Callable[[Tensors], Tensors]:
    """From a state dict as it is in memory to the names and layouts on the Hub."""
    # Transformers 4 splits and joins no weights, and reads its in-memory names.
    if not hasattr(model, "base_model_prefix") or not find_spec("transformers.core_model_loading"):
        return dict
    from transformers.core_model_loading import revert_weight_conversion

    return partial(revert_weight_conversion, model)


def _stock_shard_bytes(model: Any) -> int:
    """The default of `save_pretrained`, which is 5 GB in Transformers 4 and 50 GB in 5."""
    if not hasattr(model, "base_model_prefix"):
        return parse_size(SHARD_SIZE)
    from transformers import PreTrainedModel

    return parse_size(inspect.signature(PreTrainedModel.save_pretrained).parameters["max_shard_size"].default)


def _in_state_dict_order(model: Any, state: Tensors) -> Tensors:
    """Without calling `state_dict`, which would gather a sharded model."""
    modules = model.named_modules(remove_duplicate=False) if model is not None else ()
    names = [
        plain_name(f"{path}.{name}" if path else name)
        for path, module in modules
        for name in (*module._parameters, *module._buffers)
    ]
    return {name: state[name] for name in names if name in state} | state


def _into_shards(model: Any, state: Tensors, catalog: Catalog, shard_bytes: int) -> list[list[TensorGroup]]:
    """As `save_pretrained` does: in the Hub's order, and with a tensor that exceeds a shard in one of its own."""
    entries = hub_conversion(model)(dict(state))
    group_of = {entry: group for group in _hub_tensors(model, state, entries, catalog) for entry in group.tensors}
    # Entries that are views of one tensor, such as a layer's experts, stay together.
    views: dict[torch.UntypedStorage, list[str]] = {}
    for entry, tensor in entries.items():
        views.setdefault(tensor.untyped_storage(), []).append(entry)
    full: list[list[str]] = []
    filling: list[str] = []
    used = 0
    for storage, names in views.items():
        if storage.nbytes() > shard_bytes:
            full.append(names)
            continue
        if used + storage.nbytes() > shard_bytes:
            full.append(filling)
            filling, used = [], 0
        filling += names
        used += storage.nbytes()
    return [_groups_with(shard, group_of) for shard in [*full, filling] if shard] or [[]]


def _groups_with(entries: list[str], group_of: dict[str, TensorGroup]) -> list[TensorGroup]:
    """A group whose entries lie in two shards is computed for each."""
    wanted, groups = set(entries), {id(group_of[entry]): group_of[entry] for entry in entries}
    return [
        replace(group, tensors={entry: tensor for entry, tensor in group.tensors.items() if entry in wanted})
        for group in groups.values()
    ]


def _adapter_files(model: Any, state: Tensors, with_embeddings: bool = False) -> dict[str, Tensors]:
    from peft import PeftModel, get_peft_model_state_dict

    def entries(adapter: str) -> Tensors:
        embeddings = with_embeddings or "auto"
        return get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=embeddings)

    if isinstance(model, PeftModel):
        return {adapter_file(adapter): entries(adapter) for adapter in model.peft_config}
    # Transformers' own integration saves the active adapter alone, under the names of a PeftModel.
    return {ADAPTER_FILE: {PEFT_PREFIX + name: tensor for name, tensor in entries(model.active_adapters()[0]).items()}}


def _renamed(entry: str, tensor: torch.Tensor, names: dict[int, str], catalog: Catalog) -> TensorGroup:
    """`names` has the stored name of each placeholder, by its id."""
    if id(tensor) in names:
        return TensorGroup({entry: stored(catalog, names[id(tensor)], tensor)})
    # Prompt learning computes its entry from the live model.
    return TensorGroup({entry: tensor.detach().cpu()})


def _without_ties(model: Any, state: Tensors, catalog: Catalog) -> Tensors:
    """Leave out the names that `from_pretrained` ties again or does not want."""
    aliases = catalog.aliases
    tied = getattr(model, "all_tied_weights_keys", None)
    if tied is None:  # Transformers 4 has patterns for the names, and not what they are tied to
        patterns = getattr(model, "_tied_weights_keys", None) or ()
        tied = {name: origin for name, origin in aliases.items() if any(re.search(p, name) for p in patterns)}
    dropped = {name for name, origin in tied.items() if aliases.get(name, name) == aliases.get(origin, origin)}
    dropped.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def _hub_tensors(model: Any, state: Tensors, entries: Tensors, catalog: Catalog) -> Iterator[TensorGroup]:
    """`entries` is the whole of `state`, converted."""
    convert = hub_conversion(model)

    def converted(inputs: Tensors) -> TensorGroup:
        streamed = {name: stored(catalog, name, like) for name, like in inputs.items()}
        return TensorGroup(convert(dict(inputs)), streamed, convert)

    names = {id(tensor): name for name, tensor in state.items()}
    only_renamed = {entry: tensor for entry, tensor in entries.items() if id(tensor) in names}
    for entry, tensor in only_renamed.items():
        yield _renamed(entry, tensor, names, catalog)

    # The rest are split, joined or permuted. Hold as few of them at once as gives the same entries.
    done = set(map(id, only_renamed.values()))
    for layer in _by_layer({name: tensor for name, tensor in state.items() if id(tensor) not in done}):
        together = converted(layer)
        try:
            apart = [converted({name: tensor}) for name, tensor in layer.items()]
        except Exception:  # a conversion that joins tensors may fail in any way without the others
            apart = []
        yield from apart if _shapes(apart) == _shapes([together]) else [together]


def _by_layer(state: Tensors) -> list[Tensors]:
    layers: dict[str, Tensors] = {}
    for name, tensor in state.items():
        layer = re.match(r".*\.\d+\.", name)
        layers.setdefault(layer[0] if layer else "", {})[name] = tensor
    return list(layers.values())


def _shapes(groups: list[TensorGroup]) -> list[tuple[str, tuple[int, ...]]]:
    return sorted((entry, tuple(tensor.shape)) for group in groups for entry, tensor in group.tensors.items())
