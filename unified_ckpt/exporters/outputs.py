"""Files of whole tensors, streamed a window at a time from a checkpoint or from a live job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from unified_ckpt.format import safetensors
from unified_ckpt.format.manifest import DerivedFile
from unified_ckpt.format.torch_file import TorchFile, Write
from unified_ckpt.fragment import Catalog, Fragment, Key
from unified_ckpt.geometry import Box, slabs
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Sink

WINDOW_BYTES = 32 << 20
WRITERS = 3  # files that one process writes at once

Wanted = tuple[Key, torch.dtype]
# The wanted tensors in order, as contiguous CPU slabs in row-major order. Each is valid until the next.
Slabs = Iterator[torch.Tensor]


@dataclass
class Output:
    """A file to be made from whole tensors."""

    name: str
    most_bytes: int
    wanted: list[Wanted]
    render: Callable[[Write, Slabs], None]

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> Output:
        return cls(name, len(data), [], lambda write, slabs: write(data))

    @classmethod
    def of_torch_file(cls, name: str, file: TorchFile) -> Output:
        return cls(name, file.most_bytes, [(tensor.origin, tensor.dtype) for tensor in file.streamed], file.write)


class Slab(NamedTuple):
    key: Key
    box: Box
    dtype: torch.dtype
    offset: int

    def inside(self, window: torch.Tensor) -> torch.Tensor:
        return safetensors.typed(window, self.offset, self.box.size, self.dtype)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16


def windows(catalog: Catalog, wanted: Sequence[Wanted]) -> Iterator[list[Slab]]:
    window: list[Slab] = []
    used = 0
    for key, dtype in wanted:
        for box in slabs(catalog.tensors[key].shape, WINDOW_BYTES // dtype.itemsize):
            size = aligned(box.volume * dtype.itemsize)
            if used + size > WINDOW_BYTES:
                yield window
                window, used = [], 0
            window.append(Slab(key, box, dtype, used))
            used += size
    if window:
        yield window


def stored_slabs(source: Source, wanted: Sequence[Wanted], progress: Progress | None = None) -> Slabs:
    buffer = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device="cpu")
    for window in windows(source.catalog, wanted):
        fragments = [Fragment(slab.key, slab.box, slab.inside(buffer)) for slab in window]
        source.fill(fragments)
        if progress:
            progress(sum(fragment.data.nbytes for fragment in fragments))
        yield from (fragment.data for fragment in fragments)


def render(output: Output, sink: Sink, slabs: Slabs) -> DerivedFile:
    digest, size = xxhash.xxh3_64(), 0

    def write(data: bytes | memoryview) -> None:
        nonlocal size
        sink.write(data)
        digest.update(data)
        size += len(data)

    output.render(write, slabs)
    return DerivedFile(size=size, digest=digest.hexdigest())


def safetensors_output(
    name: str, catalog: Catalog, tensors: Mapping[str, Wanted], metadata: Mapping[str, str]
) -> Output:
    ordered = sorted(tensors.items(), key=lambda item: -item[1][1].itemsize)
    header = safetensors.header(
        [(entry, catalog.tensors[key].shape, dtype) for entry, (key, dtype) in ordered], metadata
    )

    def write_all(write: Write, slabs: Slabs) -> None:
        write(header)
        for slab in slabs:
            write(safetensors.as_bytes(slab))

    size = sum(catalog.tensors[key]._replace(dtype=dtype).nbytes for key, dtype in tensors.values())
    return Output(name, len(header) + size, [wanted for _, wanted in ordered], write_all)
