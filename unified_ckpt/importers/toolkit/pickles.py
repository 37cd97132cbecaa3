"""Other programs' pickles, read without importing or calling anything that they name."""

from __future__ import annotations

import argparse
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from unified_ckpt.importers.toolkit.lazy import Elements, Lazy

_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Untyped": torch.uint8,
}
# Given a storage's key, dtype and size in bytes.
OpenStorage = Callable[[str, torch.dtype, int], Elements]


class Inert:
    """What the pickle says of an object: its class's name, its arguments, and its attributes, keys or items."""

    kind = ""
    args: tuple[Any, ...]
    state: Any
    mapping: dict[Any, Any]
    sequence: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Inert:
        self = super().__new__(cls)
        self.args, self.state, self.mapping, self.sequence = args, None, {}, []
        return self

    def __call__(self, *args: Any) -> Inert:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.mapping[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        self.sequence += items

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def fields(value: Any) -> dict[Any, Any]:
    """The keys of a dict, or the attributes and keys of an object. Empty for anything else."""
    if not isinstance(value, Inert):
        return value if isinstance(value, dict) else {}
    # Classes with __slots__ give a pair.
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    return {key: item for state in (*states, value.mapping) if isinstance(state, dict) for key, item in state.items()}


class Unpickler(pickle.Unpickler):
    """Builds containers and `Lazy` tensors. Every other name becomes an `Inert` class."""

    def __init__(self, file: IO[bytes], open_storage: OpenStorage | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self._open_storage = open_storage
        self._storages: dict[Elements, tuple[str, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if kind in _CONTAINERS:
            return _CONTAINERS[kind]
        if kind in _BUILDERS:
            return partial(_BUILDERS[kind])  # a copy, since a pickle can set attributes on what it is given
        if kind in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return partial(self._tensor)
        if module in ("torch", "torch.cuda", "torch.storage") and name.removesuffix("Storage") in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name.removesuffix("Storage")]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return type("Inert", (Inert,), {"kind": kind})

    def persistent_load(self, reference: Any) -> Any:
        _, dtype, key, _device, count = reference[:5]
        if self._open_storage is None or not isinstance(dtype, torch.dtype):
            return self.find_class("torch", "Storage")()
        storage = self._open_storage(str(key), dtype, count * dtype.itemsize)
        self._storages[storage] = str(key), count * dtype.itemsize
        return storage

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        if storage not in self._storages or self._open_storage is None:
            return self.find_class("torch", "Tensor")()
        key, nbytes = self._storages[storage]
        dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
        tensor = Lazy(self._open_storage(key, dtype, nbytes), offset, tuple(shape), tuple(strides))
        whole_numbers = all(type(n) is int and n >= 0 for n in (offset, *shape, *strides))
        if (
            not whole_numbers
            or len(shape) != len(strides)
            or (tensor.numel and (offset + tensor.extent) * dtype.itemsize > nbytes)
        ):
            raise ValueError(f"a tensor of shape {tuple(shape)} does not fit its storage of {nbytes:,} bytes")
        return tensor


def _first(value: Any, *rest: Any) -> Any:
    return value


_CONTAINERS = {
    "collections.OrderedDict": OrderedDict,
    "typing.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "torch.Size": torch.Size,
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, args, state: build(*args),
}


def plain(value: Any, unknown: set[str] | None = None, _inside: tuple[int, ...] = ()) -> Any:
    """Small state as real tensors, NumPy values and containers.

    An object of any other class becomes an `argparse.Namespace` of its attributes, and its class joins `unknown`.
    """
    if id(value) in _inside:
        return None  # a reference to something that holds it
    unknown = set() if unknown is None else unknown
    inner = partial(plain, unknown=unknown, _inside=(*_inside, id(value)))
    if isinstance(value, Lazy):
        return value.read()
    if isinstance(value, dict):
        return {repr(key) if isinstance(key, Inert) else inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return type(value)(repr(item) if isinstance(item, Inert) else inner(item) for item in value)
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, Elements | partial):
        return None
    if not isinstance(value, Inert):
        return getattr(value, "kind", value.__name__) if isinstance(value, type) else value
    try:
        return _rebuilt(value, inner)
    except (LookupError, TypeError, ValueError, RuntimeError):
        unknown.add(value.kind)
    if value.mapping or value.sequence:
        return inner(value.mapping or value.sequence)
    attributes = {str(key): inner(item) for key, item in fields(value).items()}
    return argparse.Namespace(
        **{**({"args": inner(value.args)} if value.args else {}), **attributes, "stands_for": value.kind}
    )


def _rebuilt(value: Inert, inner: Callable[[Any], Any]) -> Any:
    """A value of one of the few classes that are only data."""
    module, _, name = value.kind.rpartition(".")
    args, state = value.args, value.state
    if module.partition(".")[0] == "numpy":
        if name == "dtype":
            return np.dtype(str(args[0])).newbyteorder(state[1])
        # frombuffer refuses arrays of objects.
        if name == "scalar":
            return np.frombuffer(args[1], inner(args[0]))[0]
        if name in ("_reconstruct", "_frombuffer"):
            shape, dtype, fortran, data = state[1:] if state else (args[2], args[1], args[3] == "F", args[0])
            return np.frombuffer(inner(data), inner(dtype)).reshape(shape, order="F" if fortran else "C").copy()
    if module.partition(".")[0] == "pathlib":
        return str(PurePosixPath(*args))
    builders: dict[str, Callable[[], Any]] = {
        "argparse.Namespace": lambda: argparse.Namespace(**inner(fields(value))),
        "collections.Counter": lambda: Counter(inner(args[0])),
        "collections.defaultdict": lambda: inner(value.mapping),
        "builtins.bytes": lambda: b"".join(args),
        "builtins.bytearray": lambda: bytearray(b"".join(args)),
        "builtins.complex": lambda: complex(*args),
        "builtins.range": lambda: range(*args),
        "builtins.xrange": lambda: range(*args),
        "torch.device": lambda: torch.device(*args),
    }
    return builders[value.kind]()
