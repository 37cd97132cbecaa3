"""`torch.save` and safetensors files as `Lazy` tensors, read by byte range."""

from __future__ import annotations

import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import IO, Any

import torch
from zlib_ng.zlib_ng import crc32  # several times faster than the standard library's

from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from unified_ckpt.format.safetensors import MOST_HEADER_BYTES, as_bytes, shape_and_dtype
from unified_ckpt.importers.toolkit.crc import RunningCrc
from unified_ckpt.importers.toolkit.lazy import Elements, Lazy
from unified_ckpt.importers.toolkit.pickles import Unpickler
from unified_ckpt.source import Progress
from unified_ckpt.storage import Store

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHECKED_AT_ONCE = 1 << 20
_KEPT_BYTES = 8 << 10  # steps and random generators, which are asked for often


@contextmanager
def understood(what: str) -> Iterator[None]:
    """Report contents that are not as their program writes them as damage, with the name of the file."""
    try:
        yield
    except CheckpointError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        EOFError,
        ArithmeticError,
        RecursionError,
        pickle.PickleError,
    ) as error:
        raise CorruptCheckpointError(f"{what} is damaged, or not laid out as expected: {error!r}.") from error


class File(io.RawIOBase):
    """A file of a store, or `size` bytes of it from `start`."""

    def __init__(self, store: Store, name: str, start: int = 0, size: int | None = None) -> None:
        self.store, self.name, self.path, self.start = store, name, store.path(name), start
        size = store.size(name) if size is None else size
        if size is None:
            raise CorruptCheckpointError(f"{self.path} is missing.")
        self.size, self._position = size, 0
        self.members: dict[str, Member] = {}
        self.head = self.read_at(0, min(size, 64))
        if self.head.startswith(b"version https://git-lfs"):
            raise CorruptCheckpointError(f"{self.path} is a Git LFS pointer, not the file. Run `git lfs pull`.")

    def read_at(self, offset: int, count: int) -> bytes:
        if offset + count > self.size:
            raise self.truncated()
        buffer = bytearray(count)
        self.store.read_into(self.name, self.start + offset, memoryview(buffer))
        return bytes(buffer)

    def truncated(self) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.path} is truncated: it ends early, after {self.size:,} bytes.")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(self._position, min(len(buffer), self.size - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass(eq=False)
class Member:
    """A range of bytes that one checksum covers, if the format has any."""

    file: File
    name: str
    # From the start of `file`.
    offset: int
    size: int
    # CRC-32, as zip archives have it.
    crc: int | None = None
    # A zip member begins with a header whose length only that header gives.
    headed: bool = False
    # If set, what is read of the member is added to it, which may spare `check` a pass of its own.
    running: RunningCrc | None = None

    @cached_property
    def start(self) -> int:
        if not self.headed:
            return self.file.start + self.offset
        mark, *lengths = struct.unpack("<4s22xHH", self.file.read_at(self.offset, 30))
        if mark != b"PK\x03\x04":
            raise CorruptCheckpointError(f"{self.file.path} is damaged: {self.name} is not where its index says.")
        return self.file.start + self.offset + 30 + sum(lengths)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.file.store.read_into(self.file.name, self.start + offset, buffer)
        if self.running:
            self.running.add(offset, buffer)

    def read(self) -> bytes:
        data = self.file.read_at(self.start - self.file.start, self.size)
        self._compare(crc32(data))
        return data

    @cached_property
    def kept(self) -> bytes:
        return self.read()

    def check(self, progress: Progress | None = None) -> None:
        running, self.running = self.running, None
        if running and self.crc is not None and running.proves(self.crc):
            return
        crc, buffer = 0, memoryview(bytearray(min(self.size, _CHECKED_AT_ONCE)))
        for offset in range(0, self.size, _CHECKED_AT_ONCE):
            chunk = buffer[: self.size - offset]
            self.read_into(offset, chunk)
            crc = crc32(chunk, crc)
            if progress:
                progress(len(chunk))
        self._compare(crc)

    def _compare(self, crc: int) -> None:
        if self.crc is not None and crc != self.crc:
            raise CorruptCheckpointError(f"{self.file.path} is damaged: {self.name} does not match its checksum.")


class Storage(Elements):
    """A member's bytes as elements of one dtype, like a torch storage."""

    def __init__(self, member: Member, dtype: torch.dtype) -> None:
        self.member, self.dtype = member, dtype

    def __setstate__(self, state: object) -> None:
        raise ValueError("the pickle rewrites a storage")

    def read_range(self, start: int, out: torch.Tensor) -> None:
        offset = start * self.dtype.itemsize
        if self.member.size <= _KEPT_BYTES:
            as_bytes(out)[:] = self.member.kept[offset : offset + out.nbytes]
        else:
            self.member.read_into(offset, as_bytes(out))


def read_torch(file: File) -> Any:
    """What `torch.load` would give, with `Lazy` tensors and `Inert` objects."""
    stream = io.BufferedReader(file, 1 << 16)
    try:
        with understood(file.path):
            if file.head.startswith(b"PK\x03\x04"):
                return _read_zip(file, stream)
            if _LEGACY_MAGIC.to_bytes(10, "little") in file.head:
                return _read_legacy(file, stream)
    finally:
        stream.detach()
    found = f"begins with {file.head[:16]!r}" if file.size else "is empty"
    raise CorruptCheckpointError(f"{file.path} was not written by torch.save: it {found}.")


def _storages(find: Callable[[str, int], Member]) -> Callable[[str, torch.dtype, int], Elements]:
    return cache(lambda key, dtype, nbytes: Storage(find(key, nbytes), dtype))


def _read_zip(file: File, stream: IO[bytes]) -> Any:
    try:
        listed = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError):
        raise CorruptCheckpointError(
            f"{file.path} is truncated or damaged: its {file.size:,} bytes do not end in a zip index."
        ) from None
    if any(info.compress_type != zipfile.ZIP_STORED for info in listed):
        raise UnsupportedError(f"{file.path} was compressed after it was saved. Repack it with `zip -0`.")
    # torch can be told to leave the checksums out, and then writes zeros.
    checked = any(info.CRC for info in listed)
    for info in listed:
        name = info.filename.partition("/")[2]
        file.members[name] = Member(file, name, info.header_offset, info.file_size, info.CRC if checked else None, True)
    if "byteorder" in file.members and file.members["byteorder"].read() != b"little":
        raise UnsupportedError(f"{file.path} was saved on a big-endian machine.")

    def find(key: str, nbytes: int) -> Member:
        if file.members[f"data/{key}"].size < nbytes:
            raise file.truncated()
        return file.members[f"data/{key}"]

    return Unpickler(io.BytesIO(file.members["data.pkl"].read()), _storages(find)).load()


def _read_legacy(file: File, stream: IO[bytes]) -> Any:
    """The format before torch 1.6: three pickles of preamble, the object, the storages' keys, and their bytes."""
    storages = _storages(lambda key, nbytes: file.members.setdefault(key, Member(file, key, 0, nbytes)))
    *_, value, keys = (Unpickler(stream, storages).load() for _ in range(5))
    offset = stream.tell()
    if sorted(keys) != sorted(file.members):
        raise ValueError("the storages are not those that the tensors name")
    for member in (file.members[key] for key in keys):
        member.offset = offset + 8
        offset = member.offset + member.size
    if offset > file.size:
        raise file.truncated()
    return value


def read_safetensors(file: File) -> dict[str, Lazy]:
    length = int.from_bytes(file.read_at(0, 8), "little")
    if length > MOST_HEADER_BYTES:
        raise CorruptCheckpointError(f"{file.path} is not a safetensors file: it begins with {file.head[:16]!r}.")
    tensors = {}
    with understood(file.path):
        for name, entry in json.loads(file.read_at(8, length)).items():
            if name != "__metadata__":
                start, stop = entry["data_offsets"]
                member = file.members[name] = Member(file, name, 8 + length + start, stop - start)
                shape, dtype = shape_and_dtype(entry)
                tensor = tensors[name] = Lazy.over(Storage(member, dtype), shape)
                if min(start, *tensor.shape, 0) < 0 or tensor.numel * tensor.dtype.itemsize != member.size:
                    raise ValueError(f"{name} does not have the size that its shape gives")
                if member.offset + member.size > file.size:
                    raise file.truncated()
    return tensors
