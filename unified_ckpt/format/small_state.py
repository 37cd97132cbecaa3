"""Small state as bytes that open without running code."""

from __future__ import annotations

import argparse
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError

_NUMPY_BUILDERS = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.int8(0).__reduce__()[0]}
ALLOWED: list[Any] = [
    argparse.Namespace,
    bytes,
    frozenset,
    range,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS"},
    # NumPy 1 and 2 keep these in different modules.
    *(
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in _NUMPY_BUILDERS.items()
        for core in ("core", "_core")
    ),
]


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


def encode(value: Any, name: str) -> bytes:
    """Serialise, refusing by key whatever would not load again."""
    data = _round_trip(value)
    if data is None:
        path, culprit = _find_culprit(value, name)
        raise UnsupportedError(
            f"Cannot store {path}: a {type(culprit).__module__}.{type(culprit).__qualname__} would have to run code "
            "when it is loaded. Use numbers, strings, tensors, NumPy values, argparse.Namespace, and lists, tuples, "
            "sets and plain dicts of them."
        )
    return data


def decode(data: bytes | memoryview, where: str) -> Any:
    try:
        return _load(data)
    except Exception as error:
        raise CorruptCheckpointError(f"{where} is not plain data, and was not run.") from error


def _load(data: bytes | memoryview) -> Any:
    with only_allowed():
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _round_trip(value: Any) -> bytes | None:
    buffer = io.BytesIO()
    # A view would drag its whole storage along, and a device tag would make equal ranks differ.
    on_host = cache(lambda tensor: tensor.detach().to("cpu", copy=True))
    try:
        torch.save(tree_map_only(torch.Tensor, on_host, value), buffer)
        _load(buffer.getvalue())
    except Exception:
        return None
    return buffer.getvalue()


def _find_culprit(value: Any, path: str) -> tuple[str, Any]:
    children: Any = ()
    if isinstance(value, Mapping):
        children = ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        children = ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, argparse.Namespace):
        children = ((f"{path}.{key}", item) for key, item in vars(value).items())
    for child_path, child in children:
        if _round_trip(child) is None:
            return _find_culprit(child, child_path)
    return path, value
