"""What a model's modules keep beside their parameters and buffers, and what they do when they are loaded.

torch gives a module three ways: `get_extra_state`, overriding the methods behind `state_dict` and `load_state_dict`,
and hooks on those two. Parameters and buffers are always read and filled in place. A module that uses one of the last
two ways is then also asked for its state dict, and given it back.

A sparse buffer, such as a graph's edges, has no boxes to cut. It is kept whole, as small state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters.sharding import local
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.geometry import Shape

# Their overrides and hooks only rename entries, gather shards, or upgrade old files.
_KNOWN_CODE = ("torch.nn.", "torch.distributed.", "torch._dynamo.", "deepspeed.", "bitsandbytes.")
_SAVING = ("state_dict", "_save_to_state_dict", "_state_dict_pre_hooks", "_state_dict_hooks")
_LOADING = ("load_state_dict", "_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_EXTRA_STATE = "_extra_state"


class ModuleStates:
    """`rename` turns the path of one of the model's modules into the name that it is stored under."""

    def __init__(self, model: torch.nn.Module, rename: Callable[[str], str]) -> None:
        self._model, self._rename = model, rename

    def capture(self) -> dict[str, Any]:
        states = {sections.EXTRA + name: module.get_extra_state() for name, module in self._with_extra_state()}
        for name, module in self._outermost(self._model, "", _SAVING + _LOADING):
            if added := _added_entries(module):
                states[sections.OWNED_MODULE + name] = added
        return states | {sections.OWNED_SPARSE + name: buffer for name, buffer in self._sparse_buffers()}

    def misfits(self, states: Mapping[str, Any]) -> list[str]:
        lacking = [name for name, _ in self._with_extra_state() if sections.EXTRA + name not in states]
        found = [f"{name or 'the model'}: its extra state is not in the checkpoint" for name in lacking]
        first_names: dict[int, str] = {}
        for name, buffer in self._sparse_buffers():
            saved = states.get(sections.OWNED_SPARSE + name)
            if saved is None:
                found.append(f"{name}: this sparse buffer is not in the checkpoint")
            elif _form(saved) != _form(buffer):
                found.append(f"{name}: saved {_form(saved)}, model has {_form(buffer)}")
            else:
                first = first_names.setdefault(id(buffer), name)
                if first != name and not _are_equal(saved, states[sections.OWNED_SPARSE + first]):
                    found.append(f"{name}: tied to {first} in the model, but saved with other values")
        return found

    def sparse_names(self) -> list[str]:
        return [name for name, _ in self._sparse_buffers()]

    def restore(self, states: Mapping[str, Any]) -> None:
        """Call it once the parameters and buffers are loaded."""
        for name, buffer in self._sparse_buffers():
            saved = states.get(sections.OWNED_SPARSE + name)
            if saved is not None and _form(saved) == _form(buffer):
                saved = saved.to(buffer.device)
                buffer.resize_as_sparse_(saved).copy_(saved)
        for name, module in self._with_extra_state():
            if sections.EXTRA + name in states:
                module.set_extra_state(states[sections.EXTRA + name])
        for name, module in self._outermost(self._model, "", _SAVING + _LOADING):
            added = states.get(sections.OWNED_MODULE + name, {})
            if added or any(_customises(inner, _LOADING) for inner in module.modules()):
                # The tensors in it are the module's own, so copying them changes nothing.
                state_dict = module.state_dict()
                state_dict.update(added)
                _load(module, state_dict)

    def _with_extra_state(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for path, module in self._model.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield self._rename(path), module

    def _sparse_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, buffer in self._model.named_buffers(remove_duplicate=False):
            if is_sparse(buffer) and _is_persistent(self._model, path):
                yield self._rename(path), buffer

    def _outermost(
        self, module: torch.nn.Module, path: str, members: tuple[str, ...]
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        """The modules that customise any of these members, without those inside them."""
        if _customises(module, members):
            yield self._rename(path), module
            return
        for name, child in module.named_children():
            yield from self._outermost(child, f"{path}.{name}".lstrip("."), members)


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged)


def _form(sparse: torch.Tensor) -> str:
    """What a load cannot change. It can change the number of entries."""
    form = f"{tuple(sparse.shape)} in {sparse.layout}"
    if sparse.layout in (torch.sparse_bsr, torch.sparse_bsc):
        batches = sparse.dim() - sparse.sparse_dim() - sparse.dense_dim()
        form += f", in blocks of {tuple(sparse.values().shape[batches + 1 : batches + 3])}"
    return f"{form}, with {sparse.dense_dim()} dense dimensions" if sparse.dense_dim() else form


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = one.to_sparse().coalesce(), other.to_sparse().coalesce()
    return torch.equal(one.indices(), other.indices()) and torch.equal(one.values(), other.values())


def would_resize(module: torch.nn.Module, shapes: Mapping[str, Shape]) -> bool:
    """Whether a module gives its own tensors these shapes when it loads, as a growing table does. Tries on a copy."""
    tensors = [*module.parameters(), *module.buffers()]
    if not _customises(module, _LOADING) or any(
        isinstance(each, DTensor) or hasattr(each, "ds_id") for each in tensors
    ):
        return False
    try:
        trial = copy.deepcopy(module)
        resize(trial, shapes)
    except Exception:
        return False
    return all(getattr(trial, name).shape == shape for name, shape in shapes.items())


def resize(module: torch.nn.Module, shapes: Mapping[str, Shape]) -> None:
    state_dict = module.state_dict()
    for name, shape in shapes.items():
        like = getattr(module, name)
        state_dict[name] = torch.zeros(shape, dtype=like.dtype, device=like.device)
    _load(module, state_dict)


def _load(module: torch.nn.Module, state_dict: dict[str, Any]) -> None:
    # Stock calls the `load_state_dict` of the whole model only, and an override there may take no `strict`.
    if _is_custom(getattr(module, "load_state_dict")):  # noqa: B009
        module.load_state_dict(state_dict)
    else:
        module.load_state_dict(state_dict, strict=False)


def _added_entries(module: torch.nn.Module) -> dict[str, Any]:
    """The entries of a module's state dict that are not its parameters or buffers, under whatever name."""
    if not any(_customises(inner, _SAVING) for inner in module.modules()):
        return {}
    tensors = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    persistent = {name: tensor for name, tensor in tensors.items() if _is_persistent(module, name)}
    names, memory = set(map(plain_name, persistent)), set(map(_memory_of, persistent.values()))
    added = {}
    for name, value in module.state_dict().items():
        if name.rpartition(".")[2] == _EXTRA_STATE or plain_name(name) in names:
            continue
        # A DTensor here is computed from parameters, and will be again.
        if not isinstance(value, DTensor) and not (torch.is_tensor(value) and _memory_of(value) in memory):
            added[name] = value
    return added


def _is_persistent(module: torch.nn.Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    return attribute not in module.get_submodule(path)._non_persistent_buffers_set


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    data = local(tensor)
    return (data.data_ptr() if data.layout == torch.strided else id(tensor)), data.numel()


def _customises(module: torch.nn.Module, members: tuple[str, ...]) -> bool:
    for name in members:
        member = getattr(module, name)
        if any(map(_is_custom, member.values() if isinstance(member, dict) else [member])):
            return True
    return False


def _is_custom(function: Any) -> bool:
    function = getattr(function, "hook", function)  # torch wraps hooks that take their module
    while isinstance(function, partial):
        function = function.func
    return not (getattr(function, "__module__", None) or "").startswith(_KNOWN_CODE)
