"""Files of whole tensors, streamed a window at a time from a checkpoint or from a live job."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from unified_ckpt.format import safetensors
from unified_ckpt.format.manifest import DerivedFile
from unified_ckpt.format.torch_file import Streamed, TorchFile, Write, contents
from unified_ckpt.fragment import Catalog, Fragment, Key
from unified_ckpt.geometry import Box, flat_boxes, slabs
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Sink, Store

WINDOW_BYTES = 32 << 20
WRITERS = 3  # files that one process writes at once

# A tensor of the checkpoint, and the dtype to read it in.
Wanted = tuple[Key, torch.dtype]
# The wanted tensors in order, as contiguous CPU slabs in row-major order. Each is valid until the next.
Slabs = Iterator[torch.Tensor]


@dataclass
class Output:
    """A file to be made from whole tensors."""

    name: str
    # An upper bound on the file's size.
    most_bytes: int
    # The tensors that it is made from, in the order that it needs them.
    wanted: list[Wanted]
    # Writes the file's bytes, given the slabs of those tensors.
    render: Callable[[Write, Slabs], None]
    # Of a safetensors file, the header and what follows it. With these, `stored_range` makes any part of it.
    header: bytes = b""
    groups: Sequence[TensorGroup] = ()

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> Output:
        return cls(name, len(data), [], lambda write, slabs: write(data))

    @classmethod
    def of_torch_file(cls, name: str, file: TorchFile) -> Output:
        return cls(name, file.most_bytes, [(tensor.origin, tensor.dtype) for tensor in file.streamed], file.write)


@dataclass
class TensorGroup:
    """Tensors of a safetensors file that are made together."""

    # By their names in the file. A `Streamed` one is copied from the checkpoint's tensor that is its `origin`.
    tensors: Mapping[str, Streamed | torch.Tensor]
    # Where `convert` is given, `tensors` only tells shapes and dtypes, and the values are computed from these.
    inputs: Mapping[str, Streamed] | None = None
    convert: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def wanted(self) -> list[Wanted]:
        needed = self.tensors if self.inputs is None else self.inputs
        return [(tensor.origin, tensor.dtype) for tensor in needed.values() if isinstance(tensor, Streamed)]

    def chunks(self, stream: Slabs) -> Iterator[memoryview]:
        values = self.tensors
        if self.convert:
            values = self.convert({name: _whole(like, stream) for name, like in (self.inputs or {}).items()})
        for name in self.tensors:
            yield from contents(values[name], stream)


def safetensors_output(name: str, groups: Sequence[TensorGroup], metadata: Mapping[str, str]) -> Output:
    # The widest dtypes go first, which keeps every tensor aligned.
    groups = sorted(groups, key=lambda group: -max(tensor.dtype.itemsize for tensor in group.tensors.values()))
    listed = [(entry, tuple(tensor.shape), tensor.dtype) for group in groups for entry, tensor in group.tensors.items()]
    header = safetensors.header(listed, {"format": "pt", **metadata})

    def write_file(write: Write, stream: Slabs) -> None:
        write(header)
        for group in groups:
            for chunk in group.chunks(stream):
                write(chunk)

    wanted = [tensor for group in groups for tensor in group.wanted()]
    return Output(name, len(header) + sum(group.nbytes for group in groups), wanted, write_file, header, groups)


class Slab(NamedTuple):
    """A run of whole rows of a tensor, small enough for a window."""

    key: Key
    box: Box
    dtype: torch.dtype
    # Where in the window its bytes begin.
    offset: int

    def inside(self, window: torch.Tensor) -> torch.Tensor:
        return safetensors.typed(window, self.offset, self.box.size, self.dtype)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16


def windows(catalog: Catalog, wanted: Sequence[Wanted]) -> Iterator[list[Slab]]:
    """The wanted tensors in order, cut into lists of slabs that each fit in WINDOW_BYTES."""
    return _packed(_whole_slabs(catalog, wanted))


def stored_slabs(source: Source, wanted: Sequence[Wanted], progress: Progress | None = None) -> Slabs:
    return _filled(source, windows(source.catalog, wanted), progress)


def stored_range(source: Source, output: Output, start: int, stop: int) -> Iterator[bytes | memoryview]:
    """These bytes of a safetensors file. Each piece is valid until the next."""
    yield output.header[start:stop]
    parts = _parts_in(source.catalog, output, start, stop)
    stream = _filled(source, _packed(slab for part in parts for slab in part.slabs))
    for part in parts:
        yield from part.chunks(stream)


def keys_in_range(catalog: Catalog, output: Output, start: int, stop: int) -> set[Key]:
    """The tensors that `stored_range` reads."""
    return {slab.key for part in _parts_in(catalog, output, start, stop) for slab in part.slabs}


def _parts_in(catalog: Catalog, output: Output, start: int, stop: int) -> list[_GroupPart]:
    edges = list(itertools.accumulate((group.nbytes for group in output.groups), initial=len(output.header)))
    return [
        _GroupPart.of(catalog, group, max(start, begin) - begin, min(stop, end) - begin)
        for group, begin, end in zip(output.groups, edges, edges[1:])
        if max(start, begin) < min(stop, end)
    ]


class _GroupPart(NamedTuple):
    """Some of a group's bytes."""

    # None if the slabs are the bytes themselves. Otherwise the whole group is made from them.
    group: TensorGroup | None
    slabs: list[Slab]
    # Which of the bytes that come of the slabs are wanted.
    start: int
    stop: int

    @classmethod
    def of(cls, catalog: Catalog, group: TensorGroup, start: int, stop: int) -> _GroupPart:
        tensor, *others = group.tensors.values()
        if others or group.convert or not isinstance(tensor, Streamed):
            return cls(group, list(_whole_slabs(catalog, group.wanted())), start, stop)
        itemsize = tensor.dtype.itemsize
        first, last, step = start // itemsize, -(-stop // itemsize), WINDOW_BYTES // itemsize
        runs = (flat_boxes(tensor.shape, at, min(at + step, last)) for at in range(first, last, step))
        needed = [Slab(tensor.origin, box, tensor.dtype, 0) for boxes in runs for box in boxes]
        return cls(None, needed, start - first * itemsize, stop - first * itemsize)

    def chunks(self, stream: Slabs) -> Iterator[memoryview]:
        plain = map(safetensors.as_bytes, itertools.islice(stream, len(self.slabs)))
        done = 0
        for chunk in self.group.chunks(stream) if self.group else plain:
            yield chunk[max(self.start - done, 0) : max(self.stop - done, 0)]
            done += len(chunk)


def _whole_slabs(catalog: Catalog, wanted: Sequence[Wanted]) -> Iterator[Slab]:
    for key, dtype in wanted:
        for box in slabs(catalog.tensors[key].shape, WINDOW_BYTES // dtype.itemsize):
            yield Slab(key, box, dtype, 0)


def _packed(unplaced: Iterable[Slab]) -> Iterator[list[Slab]]:
    window: list[Slab] = []
    used = 0
    for slab in unplaced:
        size = aligned(slab.box.volume * slab.dtype.itemsize)
        if used + size > WINDOW_BYTES:
            yield window
            window, used = [], 0
        window.append(slab._replace(offset=used))
        used += size
    if window:
        yield window


def _filled(source: Source, packed: Iterable[list[Slab]], progress: Progress | None = None) -> Slabs:
    buffer = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device="cpu")
    for window in packed:
        fragments = [Fragment(slab.key, slab.box, slab.inside(buffer)) for slab in window]
        source.fill(fragments)
        if progress:
            progress(sum(fragment.data.nbytes for fragment in fragments))
        yield from (fragment.data for fragment in fragments)


def slabs_of(elements: int, stream: Slabs) -> Slabs:
    """The slabs of the next tensor in the stream, which has this many elements."""
    while elements:
        slab = next(stream)
        elements -= slab.numel()
        yield slab


def _whole(like: Streamed, stream: Slabs) -> torch.Tensor:
    tensor, done = torch.empty(like.shape, dtype=like.dtype, device="cpu"), 0
    for slab in slabs_of(math.prod(like.shape), stream):
        tensor.view(-1)[done : done + slab.numel()] = slab.view(-1)
        done += slab.numel()
    return tensor


def render(output: Output, sink: Sink, slabs: Slabs) -> DerivedFile:
    """Write the file, and return its size and checksum."""
    digest, size = xxhash.xxh3_64(), 0

    def write(data: bytes | memoryview) -> None:
        nonlocal size
        sink.write(data)
        digest.update(data)
        size += len(data)

    output.render(write, slabs)
    return DerivedFile(size=size, digest=digest.hexdigest())


def write_all(source: Source, store: Store, outputs: Sequence[Output], progress: Progress | None = None) -> None:
    """Write files from a checkpoint, several at a time. The last is written after all the others."""

    def write(share: Sequence[Output]) -> None:
        # One stream for many small files reads them together, into one buffer.
        stream = stored_slabs(source, [wanted for output in share for wanted in output.wanted], progress)
        for output in share:
            count = sum(len(window) for window in windows(source.catalog, output.wanted))
            with store.writing(output.name, output.most_bytes) as sink:
                output.render(sink.write, itertools.islice(stream, count))

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(write, [outputs[:-1][first::WRITERS] for first in range(WRITERS)]))
    write(outputs[-1:])
