"""A `torch.save` archive, written as a stream so that no tensor has to be whole in memory."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from unified_ckpt.format.safetensors import as_bytes
from unified_ckpt.geometry import Shape

Write = Callable[[bytes | memoryview], None]

# The dtypes that have a storage class. Newer ones are saved as bytes, with the dtype beside them.
_STORAGES = {
    torch.float64: torch.DoubleStorage,
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.int64: torch.LongStorage,
    torch.int32: torch.IntStorage,
    torch.int16: torch.ShortStorage,
    torch.int8: torch.CharStorage,
    torch.uint8: torch.ByteStorage,
    torch.bool: torch.BoolStorage,
    torch.complex64: torch.ComplexFloatStorage,
    torch.complex128: torch.ComplexDoubleStorage,
}


@dataclass(eq=False)
class Streamed:
    """Stands in the saved object for a tensor whose bytes come later. `origin` is the caller's note of where from."""

    shape: Shape
    dtype: torch.dtype
    origin: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def contents(tensor: Streamed | torch.Tensor, slabs: Iterator[torch.Tensor]) -> Iterator[memoryview]:
    """A tensor's bytes: its own or, for a stand-in, the next ones of the stream."""
    left = tensor.nbytes
    while left:
        data = as_bytes(next(slabs) if isinstance(tensor, Streamed) else tensor.detach().cpu().contiguous())
        left -= len(data)
        yield data


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Streamed | torch.Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        return value.reference if isinstance(value, _Storage) else None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Streamed | torch.Tensor):
            return NotImplemented
        shape = tuple(value.shape)
        key = str(len(self.tensors))
        self.tensors.append(value)
        # The offset, the shape, the strides, `requires_grad` and the backward hooks.
        view: tuple[Any, ...] = 0, shape, torch.empty(shape, device="meta").stride(), False, OrderedDict()
        if value.dtype in _STORAGES:
            storage = _Storage(("storage", _STORAGES[value.dtype], key, "cpu", math.prod(shape)))
            return torch._utils._rebuild_tensor_v2, (storage, *view)
        storage = _Storage(("storage", torch.UntypedStorage, key, "cpu", value.nbytes))
        return torch._utils._rebuild_tensor_v3, (storage, *view, value.dtype)


@dataclass
class _Storage:
    reference: tuple


class _Counted(io.RawIOBase):
    def __init__(self, write: Write) -> None:
        self._write: Write | None = write
        self.position = 0

    def write(self, data: Any) -> int:
        write, self._write = self._write, None
        # After a failure, zipfile's clean-up writes again; those bytes must not hide the first error.
        if write:
            write(data)
        self._write = write
        self.position += len(data)
        return len(data)


class TorchFile:
    """The archive of one object. `streamed` lists its stand-ins in the order that their bytes are needed."""

    def __init__(self, value: Any) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(value)
        self._pickled, self._tensors = buffer.getvalue(), pickler.tensors
        self.streamed = [tensor for tensor in self._tensors if isinstance(tensor, Streamed)]
        self.most_bytes = len(self._pickled) + sum(tensor.nbytes + 512 for tensor in self._tensors) + 4096

    def write(self, write: Write, slabs: Iterator[torch.Tensor]) -> None:
        out = _Counted(write)
        with zipfile.ZipFile(out, "w") as archive:

            def member(name: str) -> Any:
                info = zipfile.ZipInfo(f"archive/{name}")
                # torch.load(mmap=True) wants aligned data. 54 bytes: the local header, zip64's field and this one.
                padding = -(out.position + len(info.filename) + 54) % 64
                info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
                return archive.open(info, "w", force_zip64=True)

            for name, data in (("data.pkl", self._pickled), ("byteorder", b"little"), ("version", b"3\n")):
                with member(name) as file:
                    file.write(data)
            for number, tensor in enumerate(self._tensors):
                with member(f"data/{number}") as file:
                    for chunk in contents(tensor, slabs):
                        file.write(chunk)
