"""Small state, such as a scheduler's or the user's `client_state`, as bytes that open without running code."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import io
import os
import pathlib
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError, some, warn_once
from unified_ckpt.fragment import USES_PATHS

_NUMPY_BUILDERS = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.int8(0).__reduce__()[0]}
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_TIMES = (datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone)
# What a defaultdict may call for a missing key.
_FACTORIES = (int, float, list, dict, set)
# How pickle names the classes that format 1 does not allow.
_NOT_IN_FORMAT_1 = (b"cpathlib", b"cdatetime\n", b"ccollections\ndeque\n", b"ccollections\ndefaultdict\n")
# What a section may hold besides the types that torch itself loads with `weights_only=True`.
ALLOWED: list[Any] = [
    argparse.Namespace,
    bytes,
    frozenset,
    range,
    deque,
    defaultdict,
    *_FACTORIES,
    *_TIMES,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS"},
    # NumPy 1 and 2 keep these in different modules.
    *(
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in _NUMPY_BUILDERS.items()
        for core in ("core", "_core")
    ),
    # So do the releases of Python.
    *((cls, f"{module}.{cls.__name__}") for cls in _PATHS for module in ("pathlib", "pathlib._local")),
]
_DICTS = (dict, OrderedDict, Counter)
_COLLECTIONS = (list, tuple, set, frozenset)
_SCALARS = frozenset({int, float, bool, str, type(None)})
_COMMON_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8)


class _Pickler(pickle.Pickler):
    """Gives these containers their items as an argument. torch's safe loader fills only lists and plain dicts."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        return NotImplemented


_PICKLE: Any = SimpleNamespace(Pickler=_Pickler, __name__=pickle.__name__)


@contextmanager
def only_allowed(allowed: Sequence[Any] = ALLOWED) -> Iterator[None]:
    """Set aside what the process has told torch to trust: the process that resumes may not have."""
    trusted = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(list(allowed))
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(trusted)


def encode_sections(sections: Mapping[str, Any]) -> dict[str, bytes]:
    """Each section's bytes, and the empty section `USES_PATHS` if one of them holds a type that format 1 lacks."""
    encoded = {name: encode(value, name) for name, value in sections.items()}
    if any(name in data for data in encoded.values() for name in _NOT_IN_FORMAT_1):
        encoded[USES_PATHS] = encode(None, USES_PATHS)
    return encoded


def encode(value: Any, name: str) -> bytes:
    """Serialise, or refuse whatever would not load again and say where in `name` it is."""
    data = _round_trip(value)
    if data is None:
        with _refusing_cycles(name):
            path, culprit = _find_culprit(value, name)
        raise UnsupportedError(
            f"Cannot store {path}: a {type(culprit).__module__}.{type(culprit).__qualname__} would have to run code "
            "when it is loaded. Use numbers, strings, paths, dates, tensors, NumPy values, argparse.Namespace, and "
            "lists, tuples, sets, deques and plain dicts of them."
        )
    return data


def decode(data: bytes | memoryview, where: str) -> Any:
    try:
        return _load(data)
    except Exception as error:
        raise CorruptCheckpointError(f"{where} is not plain data, and was not run.") from error


def simplified(value: Any, name: str) -> Any:
    """The value with enums, dataclasses and containers of other classes turned into plain data. Logs which.

    This suits what goes back to the user. An object's own state must return as it was, or be refused.
    """
    changes: list[str] = []

    def simplify(item: Any, path: str) -> Any:
        plain = _plain_form(item)
        if plain is not item:
            changes.append(f"{path} ({type(item).__name__} as {type(plain).__name__})")
            return simplify(plain, path)
        try:
            return _rebuilt(item, lambda child, step: simplify(child, path + step))
        except TypeError:  # a key or a set's member has no plain form that can be hashed, and `encode` will name it
            return item

    with _refusing_cycles(name):
        result = simplify(value, name)
    if changes:
        warn_once(f"A load runs no code, so these will come back as plain data: {some(changes)}.")
    return result


def _plain_form(value: Any) -> Any:
    """The value's nearest plain type, one level deep. The value itself if it needs none or has none."""
    if isinstance(value, enum.Enum):
        return value.value
    if type(value) in (*_DICTS, *_COLLECTIONS, *_PATHS, str, bytes, bytearray, range, torch.Size, np.str_, np.bytes_):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, argparse.Namespace):
        return value if type(value) is argparse.Namespace else argparse.Namespace(**vars(value))
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike | str):
        return str(value)
    if isinstance(value, Sequence):
        return tuple(value) if isinstance(value, tuple) else list(value)
    return value


@contextmanager
def _refusing_cycles(name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsupportedError(f"Cannot store {name}: it contains itself.") from None


def _load(data: bytes | memoryview) -> Any:
    with only_allowed():
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _round_trip(value: Any) -> bytes | None:
    """The value's bytes, if they load again."""
    buffer = io.BytesIO()
    try:
        torch.save(_on_host(value, {}), buffer, pickle_module=_PICKLE)
        # torch's safe loader is written in Python, and would be a third of the time that a background save blocks.
        if not _surely_loads(value):
            _load(buffer.getvalue())
    except Exception:
        return None
    return buffer.getvalue()


def _surely_loads(value: Any) -> bool:
    """True only for the commonest kinds of data. For all others, loading it is the test."""
    kind = type(value)
    if kind is dict:
        return all(map(_surely_loads, value)) and all(map(_surely_loads, value.values()))
    if kind in (list, tuple):
        return all(map(_surely_loads, value))
    if kind is torch.Tensor:
        return value.dtype in _COMMON_DTYPES and value.layout == torch.strided and not value.is_nested
    if kind is int:
        return value.bit_length() <= 128
    return value.isascii() if kind is str else kind in (float, bool, type(None))


def copied(value: Any) -> Any:
    """Plain data that later changes to the value's containers and tensors do not reach."""
    return _on_host(value, {})


def _on_host(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """A view would drag its whole storage along, and a device tag would make equal ranks differ."""
    if type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value)):
        return type(value)(iter(value))
    if not isinstance(value, torch.Tensor):
        return _rebuilt(value, lambda child, step: _on_host(child, copies))
    if id(value) not in copies:
        copies[id(value)] = value.detach().to("cpu", copy=True)
    return copies[id(value)]


def _rebuilt(value: Any, change: Callable[[Any, str], Any]) -> Any:
    """A plain container with `change` applied to all that it holds. Anything else is returned as it is.

    `change` also gets the step from the container to the item as Python spells it, such as "['epoch']".
    """
    kind = type(value)
    if kind in _DICTS:
        return kind({change(key, f" (the key {key!r})"): change(item, f"[{key!r}]") for key, item in value.items()})
    if kind in _COLLECTIONS:
        return kind(change(item, f"[{index}]") for index, item in enumerate(value))
    if kind is deque:
        return deque(_rebuilt(list(value), change), value.maxlen)
    if kind is defaultdict:
        return defaultdict(value.default_factory, _rebuilt(dict(value), change))
    if kind is argparse.Namespace:
        return kind(**{key: change(item, f".{key}") for key, item in vars(value).items()})
    return value


def _find_culprit(value: Any, path: str) -> tuple[str, Any]:
    children: list[tuple[str, Any]] = []
    _rebuilt(value, lambda child, step: children.append((path + step, child)))
    for child_path, child in children:
        if _round_trip(child) is None:
            return _find_culprit(child, child_path)
    return path, value
