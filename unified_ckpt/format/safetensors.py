"""The safetensors container, written as a stream, and tensors as bytes."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from unified_ckpt.errors import UnsupportedError
from unified_ckpt.geometry import Box, Shape, flat_boxes

MOST_HEADER_BYTES = 100_000_000  # the library's limit
CHUNK_BYTES = 8 << 20

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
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
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def header(tensors: Iterable[tuple[str, Shape, torch.dtype]], metadata: Mapping[str, str]) -> bytes:
    """Everything before the data of tensors that follow in this order."""
    table: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, shape, dtype in tensors:
        end = offset + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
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
    """Stands in for a tensor whose bytes are made from the `live` ones as they are copied."""

    def __init__(self, shape: Shape, dtype: torch.dtype, live: Sequence[torch.Tensor]) -> None:
        self.shape, self.dtype, self.itemsize, self._live = shape, dtype, dtype.itemsize, live
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.device = live[0].device if live else torch.device("cpu")
        self.is_cpu, self.is_cuda = self.device.type == "cpu", self.device.type == "cuda"

    @abstractmethod
    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        """`start` is a multiple of 16 KiB, and so is the length of `into` unless it reaches the end."""


def edits(tensor: torch.Tensor | Computed) -> int:
    """A count of in-place changes. Tensors made in inference mode keep none."""
    if isinstance(tensor, Computed):
        return sum(map(edits, tensor._live))
    return 0 if tensor.is_inference() else tensor._version


def copy_range(tensor: torch.Tensor | Computed, start: int, into: torch.Tensor, non_blocking: bool = False) -> None:
    """Fill a byte buffer from a tensor's row-major bytes, from byte `start` on."""
    if isinstance(tensor, Computed):
        return tensor.copy_range(start, into, non_blocking)
    tensor = tensor.view(-1) if tensor.is_contiguous() else tensor
    whole, used = Box.whole(tensor.shape), 0
    for box in flat_boxes(whole.size, start // tensor.itemsize, (start + len(into)) // tensor.itemsize):
        typed(into, used, box.size, tensor.dtype).copy_(tensor[box.slices(whole)], non_blocking)
        used += box.volume * tensor.itemsize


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
            self._buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)
        for start in range(0, tensor.nbytes, CHUNK_BYTES):
            chunk = self._buffer[: tensor.nbytes - start]
            copy_range(tensor, start, chunk)
            yield as_bytes(chunk)
