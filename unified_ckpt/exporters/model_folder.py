"""The weight files of a Transformers or PEFT folder, under the names that the Hub uses."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from unified_ckpt.exporters.outputs import Output, Slabs, Wanted
from unified_ckpt.format import safetensors
from unified_ckpt.format.torch_file import Write
from unified_ckpt.fragment import WORKING, Catalog, Key

SHARD_BYTES = 5 * 10**9
WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
Tensors = dict[str, torch.Tensor]


@dataclass
class _Step:
    """Entries of a file, and the stored tensors that they are made from."""

    # Meta tensors, but for entries that come from no stored tensor.
    entries: Tensors
    inputs: Tensors
    # None where the one entry is the one input, which is then streamed rather than held whole.
    convert: Callable[[Tensors], Tensors] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.entries.values())


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def model_outputs(
    model: Any, catalog: Catalog, *, dtype: torch.dtype | None = None, shard_bytes: int = SHARD_BYTES
) -> list[Output]:
    """The files of `model`'s weights, or of its adapters. `model` only tells names, and may be on the meta device.

    Weights are written in training precision unless `dtype` is given.
    """
    state = placeholders(catalog, dtype)
    if has_adapters(model):
        names = {id(tensor): name for name, tensor in state.items()}
        return [
            _output(file, [_renamed(entry, tensor, names) for entry, tensor in entries.items()], catalog)
            for file, entries in _adapter_files(model, state).items()
        ]
    shards: list[list[_Step]] = [[]]
    used = 0
    for step in _hub_steps(model, _without_ties(model, state, catalog)):
        if shards[-1] and used + step.nbytes > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(step)
        used += step.nbytes
    if len(shards) == 1:
        return [_output(WEIGHTS_FILE, shards[0], catalog)]
    files = {f"model-{n:05d}-of-{len(shards):05d}.safetensors": steps for n, steps in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(step.nbytes for steps in shards for step in steps)},
        "weight_map": {entry: file for file, steps in files.items() for step in steps for entry in step.entries},
    }
    outputs = [_output(file, steps, catalog) for file, steps in files.items()]
    return [*outputs, Output.of_bytes(f"{WEIGHTS_FILE}.index.json", json.dumps(index, indent=2).encode())]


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
        cast = dtype if info.dtype.is_floating_point and info.role != "buffer" else None
        state[name] = torch.empty(info.shape, dtype=cast or info.training_dtype or info.dtype, device="meta")
    return state


def _adapter_files(model: Any, state: Tensors) -> dict[str, Tensors]:
    from peft import PeftModel, get_peft_model_state_dict

    if not isinstance(model, PeftModel):
        entries = model.get_adapter_state_dict(state_dict=dict(state))
        return {ADAPTER_FILE: {f"base_model.model.{name}": tensor for name, tensor in entries.items()}}
    return {
        ADAPTER_FILE if adapter == "default" else f"{adapter}/{ADAPTER_FILE}": get_peft_model_state_dict(
            model, state_dict=dict(state), adapter_name=adapter
        )
        for adapter in model.peft_config
    }


def _renamed(entry: str, tensor: torch.Tensor, names: dict[int, str]) -> _Step:
    if id(tensor) in names:
        return _Step({entry: tensor}, {names[id(tensor)]: tensor})
    # Prompt learning computes its entry from the live model.
    value = tensor.detach().cpu()
    return _Step({entry: value}, {}, lambda inputs: {entry: value})


def _without_ties(model: Any, state: Tensors, catalog: Catalog) -> Tensors:
    """Leave out the names that `from_pretrained` ties again or does not want."""
    first = catalog.aliases
    tied = getattr(model, "all_tied_weights_keys", None)
    if tied is None:  # Transformers 4 has patterns for the names, and not what they are tied to
        patterns = getattr(model, "_tied_weights_keys", None) or ()
        tied = {name: origin for name, origin in first.items() if any(re.search(p, name) for p in patterns)}
    dropped = {name for name, origin in tied.items() if first.get(name, name) == first.get(origin, origin)}
    dropped.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def _hub_steps(model: Any, state: Tensors) -> Iterator[_Step]:
    names = {id(tensor): name for name, tensor in state.items()}
    convert = hub_conversion(model)
    everything = convert(dict(state))
    kept = {id(tensor) for tensor in everything.values()}
    yield from (_renamed(entry, tensor, names) for entry, tensor in everything.items() if id(tensor) in names)
    # The rest are split, joined or permuted. Hold as few of them at once as gives the same entries.
    layers: dict[str, Tensors] = {}
    for name, tensor in state.items():
        if id(tensor) not in kept:
            layer = re.match(r".*\.\d+\.", name)
            layers.setdefault(layer[0] if layer else "", {})[name] = tensor
    for layer_state in layers.values():
        together = _Step(convert(dict(layer_state)), layer_state, convert)
        try:
            apart = [_Step(convert({name: tensor}), {name: tensor}, convert) for name, tensor in layer_state.items()]
        except Exception:  # a conversion that joins tensors may fail in any way without the others
            apart = []
        yield from apart if _shapes(apart) == _shapes([together]) else [together]


def _shapes(steps: list[_Step]) -> list[tuple[str, torch.Size]]:
    return sorted((entry, tensor.shape) for step in steps for entry, tensor in step.entries.items())


def hub_conversion(model: Any) -> Callable[[Tensors], Tensors]:
    # Transformers 4 splits and joins no weights, and reads its in-memory names.
    if not hasattr(model, "base_model_prefix") or not find_spec("transformers.core_model_loading"):
        return dict
    from transformers.core_model_loading import revert_weight_conversion

    return partial(revert_weight_conversion, model)


def _output(name: str, steps: list[_Step], catalog: Catalog) -> Output:
    # The widest dtypes go first, which keeps every entry aligned.
    steps = sorted(steps, key=lambda step: -max(tensor.itemsize for tensor in step.entries.values()))
    listed = [(entry, tuple(t.shape), t.dtype) for step in steps for entry, t in step.entries.items()]
    header = safetensors.header(listed, {"format": "pt"})

    def write_all(write: Write, slabs: Slabs) -> None:
        write(header)
        for step in steps:
            if step.convert is None:
                for slab in _slabs_of(next(iter(step.inputs.values())), slabs):
                    write(safetensors.as_bytes(slab))
                continue
            converted = step.convert({name: _whole(like, slabs) for name, like in step.inputs.items()})
            for entry in step.entries:
                write(safetensors.as_bytes(converted[entry].contiguous()))

    wanted = [_wanted(catalog, name, like.dtype) for step in steps for name, like in step.inputs.items()]
    return Output(name, len(header) + sum(step.nbytes for step in steps), wanted, write_all)


def _wanted(catalog: Catalog, name: str, dtype: torch.dtype) -> Wanted:
    name = catalog.aliases.get(name, name)
    # Where the model's own copy was edited, that is the model.
    return (Key(name, WORKING) if Key(name, WORKING) in catalog.tensors else Key(name)), dtype


def _slabs_of(like: torch.Tensor, slabs: Slabs) -> Slabs:
    left = like.numel()
    while left:
        slab = next(slabs)
        left -= slab.numel()
        yield slab


def _whole(like: torch.Tensor, slabs: Slabs) -> torch.Tensor:
    tensor, done = torch.empty_like(like, device="cpu"), 0
    for slab in _slabs_of(like, slabs):
        tensor.view(-1)[done : done + slab.numel()] = slab.view(-1)
        done += slab.numel()
    return tensor
