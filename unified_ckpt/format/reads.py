"""Turns the boxes that a rank wants into verified byte ranges, and reads them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch

from unified_ckpt.format.rank_file import Entry, block_bytes
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes, from_bytes
from unified_ckpt.fragment import Fragment
from unified_ckpt.geometry import Box, flat_boxes
from unified_ckpt.storage import Store

_WORTH_A_READ = 1 << 20  # below this, sharing one read with the neighbours beats saving a copy


@dataclass
class Read:
    file: str
    offset: int
    size: int
    # Checks the bytes and, unless they were read into place, copies them there.
    use: Callable[[memoryview], None]
    into: memoryview | None = None
    # Whether a load is likely to read the same bytes next.
    again: bool = False
    # The GPU that the bytes go to, if any.
    device: torch.device | None = None


def plan_entry(file: str, entry: Entry, stored: Box, targets: Sequence[Fragment]) -> Iterator[Read]:
    """The reads that fill the targets from one stored box: whole blocks, each read once."""
    step, itemsize = block_bytes(entry.nbytes), entry.dtype.itemsize
    ranges, places = [], []
    for target in targets:
        if shared := target.box.overlap(stored):
            first, stop = (position * itemsize for position in shared.span(stored))
            ranges.append((first - first % step, min(stop + -stop % step, entry.nbytes)))
            view = target.view(shared)
            if view.is_cpu and view.dtype == entry.dtype and view.is_contiguous() and view.nbytes == stop - first:
                places.append((first, stop, view))
    # Blocks that one target alone wants, all of them and in order, go straight into its memory.
    inner = [(a + -a % step, b if b == entry.nbytes else b - b % step, a, view) for a, b, view in places]
    direct = [
        (a, b, origin, view)
        for a, b, origin, view in sorted(inner, key=lambda span: span[0])
        if b - a >= _WORTH_A_READ and sum(start < b and a < stop for start, stop in ranges) == 1
    ]

    device = next((target.data.device for target in targets if target.data.is_cuda), None)

    def staged(start: int, stop: int) -> Iterator[Read]:
        for a, b in chunks(start, stop):
            yield Read(file, entry.offset + a, b - a, partial(_scatter, entry, stored, targets, a), device=device)

    for start, stop in merged(ranges):
        for first, last, origin, view in direct:
            if start <= first < stop:
                yield from staged(start, first)
                memory = as_bytes(view)
                for a, b in chunks(first, last):
                    yield Read(file, entry.offset + a, b - a, partial(entry.check, a), memory[a - origin : b - origin])
                start = last
        yield from staged(start, stop)


def plan_check(file: str, entry: Entry) -> Iterator[Read]:
    for start, stop in chunks(0, entry.nbytes):
        yield Read(file, entry.offset + start, stop - start, partial(entry.check, start), again=True)


def plan_copy(file: str, offset: int, into: bytearray) -> Iterator[Read]:
    for start, stop in chunks(0, len(into)):
        yield Read(file, offset + start, stop - start, lambda data: None, memoryview(into)[start:stop])


def chunks(start: int, stop: int) -> list[tuple[int, int]]:
    return [(at, min(at + CHUNK_BYTES, stop)) for at in range(start, stop, CHUNK_BYTES)]


def merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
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
    """Give the targets their parts of a row-major range of the stored box."""
    used = 0
    for local in flat_boxes(stored.size, first, first + len(values)):
        box = local.moved((0,) * len(stored.size), stored.start)
        block = values[used : used + box.volume].view(box.size)
        used += box.volume
        for target in targets:
            if shared := target.box.overlap(box):
                target.view(shared).copy_(block[shared.slices(box)])


def join_neighbours(reads: Sequence[Read]) -> list[Read]:
    """Merge adjacent staged reads, so that a thousand small tensors are not a thousand requests."""
    runs: list[list[Read]] = []
    for read in sorted(reads, key=lambda read: (read.file, read.offset)):
        last = runs[-1][-1] if runs else None
        follows = last and (last.file, last.offset + last.size, last.into) == (read.file, read.offset, None)
        if follows and read.into is None and read.offset + read.size - runs[-1][0].offset <= CHUNK_BYTES:
            runs[-1].append(read)
        else:
            runs.append([read])
    return [
        replace(run[0], size=sum(r.size for r in run), use=partial(_share, run)) if run[1:] else run[0] for run in runs
    ]


def _share(run: list[Read], data: memoryview) -> None:
    for read in run:
        read.use(data[read.offset - run[0].offset :][: read.size])


def perform(store: Store, reads: Sequence[Read]) -> None:
    """Overlap reading, hashing and copying in a few threads, each with one staging buffer."""
    pending = iter(reads)
    lock, failed = threading.Lock(), threading.Event()
    largest = max((read.size for read in reads if read.into is None), default=0)
    device = next((read.device for read in reads if read.device is not None), None)

    # Threads start outside the caller's autograd mode, and its tensors may have been made in inference mode.
    @torch.inference_mode()
    def work() -> None:
        if device is not None:
            torch.cuda.set_device(device)  # or this thread would make a context on device 0
        staging = as_bytes(torch.empty(largest, dtype=torch.uint8, device="cpu", pin_memory=device is not None))
        while not failed.is_set():
            with lock:
                read = next(pending, None)
            if read is None:
                return
            buffer = staging[: read.size] if read.into is None else read.into
            try:
                (store.read_into if read.again else store.read_once)(read.file, read.offset, buffer)
                read.use(buffer)
            except BaseException:
                failed.set()
                raise

    if len(reads) <= 1:
        work()
        return
    with ThreadPoolExecutor(store.readers, "unified_ckpt-read") as pool:
        for worker in [pool.submit(work) for _ in range(min(store.readers, len(reads)))]:
            worker.result()
