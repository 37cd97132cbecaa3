"""The safetensors container, written as a stream, and tensors as bytes."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from unified_ckpt.errors import UnsupportedError
from unified_ckpt.format.staging import host_buffer, is_accelerator
from unified_ckpt.geometry import Box, Shape, flat_boxes

MOST_HEADER_BYTES = 100_000_000  # the library's limit
CHUNK_BYTES = 8 << 20

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I16": torch.int16,
    "U16": torch.uint16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "F32": torch.float32,
    "I64": torch.int64,
    "U64": torch.uint64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_IN_NEWER_TORCH = {"F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"}
DTYPES |= {name: getattr(torch, dtype) for name, dtype in _IN_NEWER_TORCH.items() if hasattr(torch, dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _listed_shape(name: str, shape: Shape, dtype: torch.dtype) -> Shape:
    """A float4 element of torch is a pair of values, and safetensors counts the values."""
    if DTYPE_NAMES[dtype] != "F4":
        return shape
    if not shape:
        raise UnsupportedError(f"Cannot store {name}: safetensors needs at least one dimension for {dtype}.")
    return (*shape[:-1], shape[-1] * 2)


def shape_and_dtype(fields: Mapping[str, Any]) -> tuple[Shape, torch.dtype]:
    """The tensor that a header's entry describes. Raises ValueError, KeyError or TypeError if it is malformed."""
    shape, dtype = tuple(fields["shape"]), DTYPES[fields["dtype"]]
    if fields["dtype"] != "F4":
        return shape, dtype
    if not shape or shape[-1] % 2:
        raise ValueError(f"float4 values come in pairs, which the shape {shape} does not allow")
    return (*shape[:-1], shape[-1] // 2), dtype


def header(tensors: Iterable[tuple[str, Shape, torch.dtype]], metadata: Mapping[str, str]) -> bytes:
    """Everything before the data of tensors that follow in this order."""
    table: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, shape, dtype in tensors:
        end = offset + math.prod(shape) * dtype.itemsize
        listed = _listed_shape(name, shape, dtype)
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": listed, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)  # so that the data, after the length and this text, is aligned
    if len(text) > MOST_HEADER_BYTES:
        raise UnsupportedError(f"{len(table):,} tensors are more than one safetensors file can list.")
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    # Dimensions of size 1 may have any stride, which `view` to another dtype refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def from_bytes(data: memoryview | bytearray, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")


def typed(buffer: torch.Tensor, offset: int, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that lies in a byte buffer."""
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class Computed(ABC):
    """Stands in for a tensor whose bytes are made as they are copied, so that they never all exist at once.

    Args:
        shape: The shape of the result.
        dtype: The dtype of the result.
        live: The job's tensors that it is made from, on one device. Empty if it is made from files.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, live: Sequence[torch.Tensor]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.live = live
        self.itemsize = dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.device = live[0].device if live else torch.device("cpu")

    @abstractmethod
    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        """`start` is a multiple of 16 KiB, and so is the length of `into` unless it reaches the end."""


def edits(tensor: torch.Tensor | Computed) -> int:
    """A count of in-place changes. Tensors made in inference mode keep none."""
    if isinstance(tensor, Computed):
        return sum(map(edits, tensor.live))
    return 0 if tensor.is_inference() else tensor._version


def copy_range(tensor: torch.Tensor | Computed, start: int, into: torch.Tensor, non_blocking: bool = False) -> None:
    """Fill a byte buffer from a tensor's row-major bytes, from byte `start` on."""
    if isinstance(tensor, Computed):
        return tensor.copy_range(start, into, non_blocking)
    tensor = tensor.view(-1) if tensor.is_contiguous() else tensor
    whole = Box.whole(tensor.shape)
    first, stop = start // tensor.itemsize, (start + len(into)) // tensor.itemsize
    used = 0
    for box in flat_boxes(whole.size, first, stop):
        copy_values(typed(into, used, box.size, tensor.dtype), tensor[box.slices(whole)], non_blocking)
        used += box.volume * tensor.itemsize


def copy_values(into: torch.Tensor, values: torch.Tensor, non_blocking: bool = False) -> None:
    """`Tensor.copy_`, also for the one-byte floats that a device has no kernel for."""
    if into.dtype == values.dtype and values.itemsize == 1:
        into, values = into.view(torch.uint8), values.view(torch.uint8)
    into.copy_(values, non_blocking)


class Stager:
    """Gives any tensor's bytes in row-major order, through one reused buffer where they are not in host memory."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def chunks(self, tensor: torch.Tensor | Computed) -> Iterator[memoryview]:
        """Pieces of CHUNK_BYTES and a shorter last one. Each is valid until the next."""
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.is_contiguous():
            data = as_bytes(tensor)
            yield from (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
            return
        if self._buffer is None:
            self._buffer = host_buffer(CHUNK_BYTES, pinned=is_accelerator(tensor.device))
        for start in range(0, tensor.nbytes, CHUNK_BYTES):
            chunk = self._buffer[: tensor.nbytes - start]
            copy_range(tensor, start, chunk)
            yield as_bytes(chunk)
