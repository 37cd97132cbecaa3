"""Turning live state into packed state (see `conventions.packed`), and back.

Unpacking imports nothing and calls no constructor that a checkpoint names. An object is rebuilt from its attributes,
and only if its class belongs to the package of the optimizer that loads it.
"""

from __future__ import annotations

import enum
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters import dtensors
from unified_ckpt.adapters.sharding import local
from unified_ckpt.conventions import packed
from unified_ckpt.conventions.packed import KIND
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.fragment import Fragment, Key, TensorInfo
from unified_ckpt.geometry import Box, Shape

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (dict, list, int, float)}


def is_plain_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def is_atom(value: Any) -> bool:
    return type(value) in _ATOMS or isinstance(value, np.generic | np.ndarray)


def is_plain(value: Any) -> bool:
    """Whether a section of small state gives the value back as it is, but for the devices of its tensors."""
    if type(value) is dict:
        return all(map(is_atom, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return is_atom(value) or is_plain_tensor(value)


def packages_of(optimizer: object) -> set[str]:
    """The top-level packages that define the optimizer's classes, other than torch and Python's own."""
    packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__}
    return packages - {"torch"} - (sys.stdlib_module_names - {"__main__"})


class Packer:
    """Packs values, and collects their large tensors as fragments.

    packages: those whose objects may be stored.
    params: the tensors that the optimizer steps. State that refers to one of them does so again after a load.
    key_for: where a large tensor is stored, from its path and the tensor.
    """

    def __init__(
        self, packages: Collection[str], params: Sequence[torch.Tensor], key_for: Callable[[str, torch.Tensor], Key]
    ) -> None:
        self._packages, self._key_for = packages, key_for
        self._numbers = {id(param): number for number, param in enumerate(params)}
        self._on_device = any(not param.is_cpu for param in params)
        # Each tensor is kept beside its node, so that no other gets its id.
        self._seen: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}
        self._open: set[int] = set()
        self._keys: set[Key] = set()
        self.fragments: list[Fragment] = []

    def pack(self, value: Any, path: str) -> Any:
        if is_atom(value):
            return value
        if id(value) in self._open:
            raise UnsupportedError(f"Cannot store {path}: it contains itself.")
        self._open.add(id(value))
        try:
            return self._tensor(value, path) if isinstance(value, torch.Tensor) else self._other(value, path)
        finally:
            self._open.discard(id(value))

    def _other(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls in (list, tuple):
            return cls(self._items(value, path))
        if cls is dict and all(is_atom(key) and key != KIND for key in value):
            return {key: self.pack(item, f"{path}[{key!r}]") for key, item in value.items()}
        if cls in (dict, OrderedDict, defaultdict):
            return self._mapping(value, path)
        if cls in (torch.Size, set, frozenset):
            return {KIND: cls.__name__, "value": self._items(value, path)}
        if cls is deque:
            return {KIND: "deque", "value": self._items(value, path), "maxlen": value.maxlen}
        if cls is torch.Generator:
            return {KIND: "generator", "value": value.get_state(), "on_host": value.device.type == "cpu"}
        if isinstance(value, enum.Enum):
            return {KIND: "enum", "class": self._name_of(cls, path), "value": value.name}
        if not _is_rebuildable(cls):
            raise _refusal(cls, path)
        name = self._name_of(cls, path)
        attributes = {key: self.pack(item, f"{path}.{key}") for key, item in vars(value).items()}
        return {KIND: "object", "class": name, "value": attributes}

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.pack(item, f"{path}[{index}]") for index, item in enumerate(values)]

    def _mapping(self, mapping: dict[Any, Any], path: str) -> dict[str, Any]:
        pairs = []
        for index, (key, item) in enumerate(mapping.items()):
            label = f"#{index}" if isinstance(key, torch.Tensor) else repr(key)
            pairs.append((self.pack(key, f"{path}.keys()[{index}]"), self.pack(item, f"{path}[{label}]")))
        factory = getattr(mapping, "default_factory", None)
        if factory is not None and factory not in _DEFAULT_FACTORIES.values():
            raise _refusal(type(factory), f"{path}.default_factory")
        return {KIND: type(mapping).__name__, "value": pairs, "factory": factory and factory.__name__}

    def _tensor(self, tensor: Any, path: str) -> dict[str, Any]:
        if id(tensor) in self._numbers:
            return {KIND: "parameter", "number": self._numbers[id(tensor)]}
        if isinstance(tensor, DTensor):
            data = self.pack(local(tensor), path)
            return {KIND: "dtensor", "local": data, **dtensors.describe(tensor, path)}
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return self._subclass(tensor, path)
        if tensor.is_sparse:
            parts = self._items([tensor._indices(), tensor._values()], path)
            return {KIND: "sparse", "parts": parts, "shape": tuple(tensor.shape), "coalesced": tensor.is_coalesced()}
        if tensor.layout != torch.strided or tensor.is_meta:
            raise UnsupportedError(f"Cannot store {path}: it is a {tensor.layout} tensor on {tensor.device}.")
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor, self._dense(tensor.detach(), path)
        return self._seen[id(tensor)][1]

    def _dense(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        on_host = tensor.is_cpu and self._on_device
        if tensor.numel() <= 1:
            # Steps are among these, which torch wants on the host even if the run moves from CPUs to a device.
            return {KIND: "scalar", "value": tensor, "on_host": tensor.is_cpu}
        key = self._key_for(path, tensor)
        if key in self._keys:
            raise UnsupportedError(f"Cannot store {path}: two tensors have that path.")
        self._keys.add(key)
        self.fragments.append(Fragment(key, Box.whole(tensor.shape), tensor))
        # Matrix products round differently when an operand is laid out differently.
        stride = None if tensor.is_contiguous() or _may_overlap(tensor) else tensor.stride()
        return {KIND: "tensor", "key": tuple(key), "stride": stride, "on_host": on_host}

    def _subclass(self, tensor: Any, path: str) -> dict[str, Any]:
        """A tensor that is made of others, as torchao's are. torch defines these two methods for taking it apart."""
        if not hasattr(tensor, "__tensor_flatten__"):
            raise _refusal(type(tensor), path)
        names, context = tensor.__tensor_flatten__()
        return {
            KIND: "subclass",
            "class": self._name_of(type(tensor), path),
            "parts": {name: self.pack(getattr(tensor, name), f"{path}.{name}") for name in names},
            "context": self.pack(context, path),
            "shape": tuple(tensor.shape),
            "stride": tensor.stride(),
        }

    def _name_of(self, cls: type, path: str) -> str:
        name = f"{cls.__module__}:{cls.__qualname__}"
        if _find_class(name, self._packages) is not cls:
            raise _refusal(cls, path)
        return name


class Unpacker:
    """The reverse of a `Packer`. Call `fragments`, fill them, and then call `unpack`."""

    def __init__(self, packages: Collection[str], params: Sequence[torch.Tensor]) -> None:
        self._packages, self._params = packages, params
        self._device = params[0].device if params else torch.device("cpu")
        self._tensors: dict[Key, torch.Tensor] = {}

    def unknown_classes(self, value: Any) -> list[str]:
        """Those that the value names and that will not be rebuilt."""
        unknown = []
        for node in packed.nodes(value):
            if "class" in node:
                cls = _find_class(node["class"], self._packages)
                if cls is None or not _CLASS_CHECKS[node[KIND]](cls):
                    unknown.append(node["class"])
        return list(dict.fromkeys(unknown))

    def fragments(self, value: Any, stored: Mapping[Key, TensorInfo]) -> list[Fragment]:
        """Room for the value's large tensors."""
        fragments = []
        for node in packed.nodes(value):
            if node[KIND] == "tensor" and (key := Key(*node["key"])) not in self._tensors:
                info, device = stored[key], self._device_of(node)
                if node["stride"] is None:
                    tensor = torch.empty(info.shape, dtype=info.dtype, device=device)
                else:
                    tensor = torch.empty_strided(info.shape, node["stride"], dtype=info.dtype, device=device)
                self._tensors[key] = tensor
                fragments.append(Fragment(key, Box.whole(info.shape), tensor))
        return fragments

    @staticmethod
    def shape_of(node: dict[str, Any] | None, stored: Mapping[Key, TensorInfo]) -> Shape | None:
        """That of a packed tensor."""
        if node is None:
            return None
        if node[KIND] == "tensor":
            return stored[Key(*node["key"])].shape
        return tuple(node["value"].shape if node[KIND] == "scalar" else node["shape"])

    def unpack(self, value: Any) -> Any:
        return packed.mapped(value, self._rebuild)

    def _device_of(self, node: dict[str, Any]) -> torch.device:
        return torch.device("cpu") if node["on_host"] else self._device

    def _rebuild(self, node: dict[str, Any]) -> Any:
        value: Any = node.get("value")
        cls: Any = _find_class(node["class"], self._packages) if "class" in node else None
        match node[KIND]:
            case "tensor":
                return self._tensors[Key(*node["key"])]
            case "scalar":
                return value.to(self._device_of(node), copy=True)
            case "parameter":
                return self._params[node["number"]]
            case "dtensor":
                return dtensors.rebuild(node["local"], node, self._params)
            case "sparse":
                indices, values = node["parts"]
                return torch.sparse_coo_tensor(
                    indices, values, node["shape"], is_coalesced=node["coalesced"], check_invariants=True
                )
            case "subclass":
                return cls.__tensor_unflatten__(node["parts"], node["context"], node["shape"], node["stride"])
            case "generator":
                return torch.Generator(self._device_of(node)).set_state(value)
            case "enum":
                return cls[value]
            case "object":
                instance = object.__new__(cls)
                vars(instance).update(value)
                return instance
            case "defaultdict":
                return defaultdict(_DEFAULT_FACTORIES.get(node["factory"]), value)
            case "deque":
                return deque(value, node["maxlen"])
        containers = {"dict": dict, "OrderedDict": OrderedDict, "Size": torch.Size, "set": set, "frozenset": frozenset}
        return containers[node[KIND]](value)


def _find_class(name: str, packages: Collection[str]) -> type | None:
    """Looks only at what is imported already, and past any `__getattr__`."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module) if module.partition(".")[0] in packages else None
    for part in qualified.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    # A module also holds the classes that it has imported from other packages.
    return found if isinstance(found, type) and found.__module__ == module else None


def _is_rebuildable(cls: type) -> bool:
    """Whether an instance is no more than its attributes, and runs nothing when it is dropped."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return cls.__new__ is object.__new__ and cls is not object and not has_slots and not hasattr(cls, "__del__")


_CLASS_CHECKS: dict[str, Callable[[type], bool]] = {
    "object": _is_rebuildable,
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "subclass": lambda cls: issubclass(cls, torch.Tensor),
}


def _may_overlap(tensor: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _refusal(cls: type, path: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot store {path}: a {cls.__module__}.{cls.__qualname__} would have to run code when it is loaded. "
        "Optimizer state may hold numbers, strings, tensors, containers of them, and simple objects whose class is "
        "defined at the top of a module of the optimizer's own package."
    )
