"""Turns the boxes that a rank wants into verified byte ranges, and reads them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from unified_ckpt.errors import CorruptCheckpointError, StorageError
from unified_ckpt.format.rank_file import Entry, block_bytes
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes, copy_values, from_bytes
from unified_ckpt.format.staging import first_accelerator, host_buffer
from unified_ckpt.fragment import Fragment
from unified_ckpt.geometry import Box, flat_boxes
from unified_ckpt.storage import Store

# The start and the end of some bytes of an entry.
ByteRange = tuple[int, int]
# What may be wrong with one copy of a file, and not with another.
Fault = CorruptCheckpointError | StorageError

_LEAST_DIRECT_BYTES = 1 << 20  # below this, sharing one read with the neighbours beats saving a copy


@dataclass
class Read:
    """One request to a store, and what to do with its bytes."""

    # The file's name within the store, and the bytes of it.
    file: str
    offset: int
    size: int
    # Checks the bytes and, unless they were read into place, copies them there.
    use: Callable[[memoryview], None]
    # The memory that the bytes belong in. Without it, they go through a staging buffer.
    into: memoryview | None = None
    # Whether a load is likely to read the same bytes next, so that they should stay in the page cache.
    again: bool = False
    # The accelerator that the bytes go to, if any.
    device: torch.device | None = None


class _DirectRange(NamedTuple):
    """Whole blocks of an entry that can be read straight into a target's memory."""

    start: int
    stop: int
    memory: memoryview


def plan_entry(file: str, entry: Entry, stored: Box, targets: Sequence[Fragment]) -> Iterator[Read]:
    """The reads that fill the targets from one stored box: whole blocks, each read once."""
    wanted: list[ByteRange] = []
    candidates: list[_DirectRange] = []
    for target in targets:
        if shared := target.box.overlap(stored):
            start, stop = (position * entry.dtype.itemsize for position in shared.span(stored))
            wanted.append(whole_blocks(entry, start, stop))
            if candidate := _direct_range(entry, start, stop, target.view(shared)):
                candidates.append(candidate)
    # A block that two targets want is staged, and copied to both.
    direct = [candidate for candidate in candidates if _count_overlapping(wanted, candidate) == 1]
    direct.sort(key=lambda candidate: candidate.start)
    device = first_accelerator(target.data.device for target in targets)

    def staged_reads(start: int, stop: int) -> Iterator[Read]:
        for at, end in chunks(start, stop):
            yield Read(file, entry.offset + at, end - at, partial(_scatter, entry, stored, targets, at), device=device)

    for start, stop in merged(wanted):
        for direct_range in direct:
            if start <= direct_range.start < stop:
                yield from staged_reads(start, direct_range.start)
                yield from _direct_reads(file, entry, direct_range)
                start = direct_range.stop
        yield from staged_reads(start, stop)


def _direct_range(entry: Entry, start: int, stop: int, view: torch.Tensor) -> _DirectRange | None:
    """The blocks inside a range, if `view` is host memory with exactly that range's bytes and they are worth a read."""
    if not (view.is_cpu and view.dtype == entry.dtype and view.is_contiguous() and view.nbytes == stop - start):
        return None
    block = block_bytes(entry.nbytes)
    inner_start = start + -start % block
    inner_stop = stop if stop == entry.nbytes else stop - stop % block
    if inner_stop - inner_start < _LEAST_DIRECT_BYTES:
        return None
    return _DirectRange(inner_start, inner_stop, as_bytes(view)[inner_start - start : inner_stop - start])


def _count_overlapping(ranges: Iterable[ByteRange], direct: _DirectRange) -> int:
    return sum(start < direct.stop and direct.start < stop for start, stop in ranges)


def _direct_reads(file: str, entry: Entry, direct: _DirectRange) -> Iterator[Read]:
    for start, stop in chunks(direct.start, direct.stop):
        into = direct.memory[start - direct.start : stop - direct.start]
        yield Read(file, entry.offset + start, stop - start, partial(entry.check, start), into)


def plan_check(file: str, entry: Entry) -> Iterator[Read]:
    """The reads that verify all of an entry, and keep nothing."""
    for start, stop in chunks(0, entry.nbytes):
        yield Read(file, entry.offset + start, stop - start, partial(entry.check, start), again=True)


def whole_blocks(entry: Entry, start: int, stop: int) -> ByteRange:
    """The range, widened to the blocks that have checksums."""
    block = block_bytes(entry.nbytes)
    return start - start % block, min(stop + -stop % block, entry.nbytes)


def chunks(start: int, stop: int) -> list[ByteRange]:
    return [(at, min(at + CHUNK_BYTES, stop)) for at in range(start, stop, CHUNK_BYTES)]


def merged(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """The same bytes in order, as ranges that neither overlap nor touch."""
    joined: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((start, stop))
    return joined


def _scatter(entry: Entry, stored: Box, targets: Sequence[Fragment], start: int, data: memoryview) -> None:
    entry.check(start, data)
    place(from_bytes(data, entry.dtype), start // entry.dtype.itemsize, stored, targets)


def place(values: torch.Tensor, first: int, stored: Box, targets: Sequence[Fragment]) -> None:
    """Give the targets their parts of `values`, which are the stored box's elements from the `first` on."""
    used = 0
    for within_stored in flat_boxes(stored.size, first, first + len(values)):
        box = within_stored.moved((0,) * len(stored.size), stored.start)
        block = values[used : used + box.volume].view(box.size)
        used += box.volume
        for target in targets:
            if shared := target.box.overlap(box):
                copy_values(target.view(shared), block[shared.slices(box)])


def join_neighbours(reads: Sequence[Read]) -> list[Read]:
    """Merge adjacent staged reads, so that a thousand small tensors are not a thousand requests."""
    runs: list[list[Read]] = []
    for read in sorted(reads, key=lambda read: (read.file, read.offset)):
        if runs and _continues(runs[-1], read):
            runs[-1].append(read)
        else:
            runs.append([read])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _continues(run: list[Read], read: Read) -> bool:
    first, last = run[0], run[-1]
    adjacent = read.file == last.file and read.offset == last.offset + last.size
    both_staged = read.into is None and last.into is None
    return adjacent and both_staged and read.offset + read.size - first.offset <= CHUNK_BYTES


def _joined(run: list[Read]) -> Read:
    first = run[0]

    def use_each(data: memoryview) -> None:
        for read in run:
            start = read.offset - first.offset
            read.use(data[start : start + read.size])

    size = sum(read.size for read in run)
    return Read(first.file, first.offset, size, use_each, again=first.again, device=_device_of(run))


def _device_of(reads: Iterable[Read]) -> torch.device | None:
    return next((read.device for read in reads if read.device is not None), None)


def perform(store: Store, reads: Sequence[Read], failed: Callable[[Read, Fault], None] | None = None) -> None:
    """Overlap reading, hashing and copying in a few threads, each with one staging buffer.

    With `failed`, a read that meets damage is handed to it, and the others go on.
    """
    pending = iter(reads)
    lock, stop = threading.Lock(), threading.Event()
    staging_bytes = max((read.size for read in reads if read.into is None), default=0)
    device = _device_of(reads)

    # Threads start outside the caller's autograd mode, and its tensors may have been made in inference mode.
    @torch.inference_mode()
    def work() -> None:
        staging = as_bytes(host_buffer(staging_bytes, pinned=device is not None))
        while not stop.is_set():
            with lock:
                read = next(pending, None)
            if read is None:
                return
            buffer = staging[: read.size] if read.into is None else read.into
            fetch = store.read_into if read.again else store.read_once
            try:
                fetch(read.file, read.offset, buffer)
                read.use(buffer)
            except BaseException as error:
                if failed and isinstance(error, Fault):
                    failed(read, error.with_traceback(None))
                    continue
                stop.set()
                raise

    if len(reads) <= 1:
        work()
        return
    # A new thread starts on device 0, where it would make a context for every rank.
    set_device = None if device is None else partial(torch.accelerator.set_device_index, device.index)
    with ThreadPoolExecutor(store.readers, "unified_ckpt-read", set_device) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(min(store.readers, len(reads)))]:
                worker.result()
        finally:
            stop.set()  # after Ctrl-C, the threads need not read the rest
