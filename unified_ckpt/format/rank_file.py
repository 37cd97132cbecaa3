"""One rank's safetensors file. Its header and its last tensor, a table of block digests, are its index."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import xxhash

from unified_ckpt.errors import CorruptCheckpointError
from unified_ckpt.format import safetensors
from unified_ckpt.format.manifest import RankFile
from unified_ckpt.fragment import Key
from unified_ckpt.geometry import Box, Shape
from unified_ckpt.storage import Store

_TABLE = "digests"
PADDING = "padding"  # an entry that only aligns those after it
_DIGEST_BYTES = 8
_CACHED_BYTES = 512 << 10  # fits in a core's own cache


def entry_name(key: Key, box: Box) -> str:
    return f"{key}{box}"


def own_entry_name(key: Key) -> str:
    """The name of a rank's own copy of something that differs among ranks."""
    return f"own/{key}"


def part_prefix(number: int) -> str:
    """What the names of a part's entries begin with. Parts count from 1, and the main model is 0."""
    return f"part-{number}/" if number else ""


def block_bytes(nbytes: int) -> int:
    """About 1/64 of an entry, so that a reader who needs part of a small one reads little more."""
    return 1 << min(max(nbytes.bit_length() - 7, 14), 22)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // block_bytes(nbytes))


class Fetched(NamedTuple):
    """A tensor that is not in memory. Its chunks are multiples of CHUNK_BYTES, but for the last."""

    shape: Shape
    dtype: torch.dtype
    nbytes: int
    chunks: Iterator[memoryview]


Entries = Sequence[tuple[str, torch.Tensor | safetensors.Computed | Fetched]]
# Sees each piece of an entry as it is written: the entry's name, its dtype and the bytes.
Watch = Callable[[str, torch.dtype, memoryview], None]


def write_rank_file(
    store: Store,
    name: str,
    tensors: Entries,
    watch: Watch = lambda *piece: None,
    meanwhile: Callable[[], None] | None = None,
) -> RankFile:
    """`meanwhile` runs after the last byte, while the file is synced. It cannot read the file yet."""
    # Safetensors allows no gaps. Unless the given order keeps every entry aligned, the widest dtypes go first.
    offsets = accumulate((tensor.nbytes for _, tensor in tensors), initial=0)
    if any(offset % tensor.dtype.itemsize for offset, (_, tensor) in zip(offsets, tensors)):
        tensors = sorted(tensors, key=lambda entry: -entry[1].dtype.itemsize)
    table_size = _DIGEST_BYTES * sum(_blocks(tensor.nbytes) for _, tensor in tensors)
    listed = [(entry, tuple(tensor.shape), tensor.dtype) for entry, tensor in tensors]
    header = safetensors.header([*listed, (_TABLE, (table_size,), torch.uint8)], {"format": "unified_ckpt"})
    size = len(header) + sum(tensor.nbytes for _, tensor in tensors) + table_size
    table, stager = bytearray(), safetensors.Stager()
    with store.writing(name, size, meanwhile) as sink:
        sink.write(header)
        for entry, tensor in tensors:
            step = block_bytes(tensor.nbytes)
            for chunk in tensor.chunks if isinstance(tensor, Fetched) else stager.chunks(tensor):
                # Hashing and watching a piece just after copying it reads main memory once.
                for piece in _cut(chunk, max(step, _CACHED_BYTES)):
                    sink.write(piece)
                    for block in _cut(piece, step):
                        table += xxhash.xxh3_64_digest(block)
                    watch(entry, tensor.dtype, piece)
        sink.write(table)
    return RankFile(
        size=size,
        header_size=len(header),
        header_digest=xxhash.xxh3_64_hexdigest(header),
        table_size=table_size,
        table_digest=xxhash.xxh3_64_hexdigest(table),
    )


def _cut(data: memoryview, size: int) -> list[memoryview]:
    return [data[start : start + size] for start in range(0, len(data), size)]


class Entry(NamedTuple):
    """One tensor of a rank's file."""

    path: str
    name: str
    shape: Shape
    dtype: torch.dtype
    offset: int
    nbytes: int
    digests: memoryview

    def check(self, start: int, data: memoryview) -> None:
        """Verify whole blocks that begin `start` bytes into the entry."""
        step = block_bytes(self.nbytes)
        for at in range(0, len(data), step):
            place = (start + at) // step * _DIGEST_BYTES
            if xxhash.xxh3_64_digest(data[at : at + step]) != self.digests[place : place + _DIGEST_BYTES]:
                raise CorruptCheckpointError(
                    f"{self.path} is damaged: the block at byte {self.offset + start + at:,}, in {self.name}, "
                    "does not match its checksum.",
                    offset=self.offset + start + at,
                )


def check_index(path: str, digest: str, data: memoryview) -> None:
    """Verify a file's header or its table."""
    if xxhash.xxh3_64_hexdigest(data) != digest:
        raise CorruptCheckpointError(f"{path} is damaged: its index does not match the checksum in the manifest.")


def parse_index(path: str, file: RankFile, header: bytearray, table: bytearray) -> dict[str, Entry]:
    """From bytes that `check_index` has passed."""
    try:
        return _entries(path, file, json.loads(header[8:]), memoryview(table))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} has an invalid index: {type(error).__name__}: {error}.") from None


def _entries(path: str, file: RankFile, listed: dict, table: memoryview) -> dict[str, Entry]:
    del listed["__metadata__"], listed[_TABLE]
    entries, offset, place = {}, 0, 0
    for name, fields in listed.items():
        shape, dtype = safetensors.shape_and_dtype(fields)
        if not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"{name} has the shape {shape}")
        nbytes = math.prod(shape) * dtype.itemsize
        if fields["data_offsets"] != [offset, offset + nbytes] or offset % dtype.itemsize:
            raise ValueError(f"{name} is not where its size and order put it")
        end = place + _blocks(nbytes) * _DIGEST_BYTES
        entries[name] = Entry(path, name, shape, dtype, file.header_size + offset, nbytes, table[place:end])
        offset, place = offset + nbytes, end
    if place != file.table_size or file.header_size + offset + place != file.size:
        raise ValueError("the entries do not add up to the file")
    return entries
