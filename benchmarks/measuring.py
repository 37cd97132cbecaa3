"""Time and peak memory of work that all ranks do together, and the state of the disk around it."""

import ctypes
import fcntl
import mmap
import os
import re
import shutil
import socket
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist


def _counter(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def bytes_read():
    return sum(everyones(_counter("io", "rchar")))


class Figures(defaultdict):
    """By name, each round's seconds, host MiB and GPU MiB on the rank that took the most."""

    def __init__(self, rest):
        super().__init__(list)
        self._rest = rest

    @contextmanager
    def measure(self, name):
        on_gpu = torch.cuda.is_available()
        # Some disks earn a burst while they are idle, so every contender gets the same.
        everyones(None)
        time.sleep(self._rest)
        # Freed memory that the allocator has kept would hide what the work takes.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        host, device = _counter("status", "VmRSS"), torch.cuda.memory_allocated() if on_gpu else 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        everyones(None)
        start = time.perf_counter()
        yield
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        seconds, host = time.perf_counter() - start, _counter("status", "VmHWM") - host
        self.note(name, seconds, host / 2**10, (torch.cuda.max_memory_allocated() - device) / 2**20 if on_gpu else 0)

    def note(self, name, *values):
        self[name].append([max(column) for column in zip(*everyones(values))])


class StepWaits:
    """How long optimizer steps wait for a background save. Make one before the save."""

    def __init__(self, optimizer):
        self._optimizer, self._marks = optimizer, []
        self._hooks = [optimizer.register_step_pre_hook(self._mark)]

    def follow_the_save(self):
        # Hooks run in order, so ours enclose the save's.
        self._hooks.append(self._optimizer.register_step_pre_hook(self._mark))

    def stop(self):
        for hook in self._hooks:
            hook.remove()
        assert self._marks, "no step was taken"
        return sum(after - before for before, after in zip(self._marks[::2], self._marks[1::2]))

    def _mark(self, *_):
        self._marks.append(time.perf_counter())


def files_of(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def size_of(folder):
    return sum(path.stat().st_size for path in files_of(folder))


def emptied(folder):
    """The folder, with nothing in it and no deletion left for the disk to do."""
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.sync()
    everyones(None)
    return folder


def sync(folder, forget=False):
    """Make files durable, and perhaps drop them from the page cache. The ranks of each host share the files."""
    neighbours = [rank for rank, host in enumerate(everyones(socket.gethostname())) if host == socket.gethostname()]
    for path in files_of(folder)[neighbours.index(dist.get_rank()) :: len(neighbours)]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if forget:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def raw_write(figures, name, folder, nbytes):
    """The disk's ceiling: each rank's part as direct writes of one buffer, with no copy and no checksum."""
    buffer, share = _aligned_buffer(), int(nbytes / dist.get_world_size()) >> 12 << 12
    path = emptied(folder) / str(dist.get_rank())
    with figures.measure(name), _direct(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        for done in range(0, share, len(buffer)):
            os.write(descriptor, buffer[: share - done])
        os.fsync(descriptor)
    emptied(folder)


def raw_read(figures, name, folder):
    """The same for reading a folder once, in pieces that the ranks take in turn."""
    buffer = _aligned_buffer()
    pieces = [(path, start) for path in files_of(folder) for start in range(0, path.stat().st_size, len(buffer))]
    sync(folder, forget=True)
    with figures.measure(name):
        for path, start in pieces[dist.get_rank() :: dist.get_world_size()]:
            with _direct(path, os.O_RDONLY) as descriptor:
                os.preadv(descriptor, [buffer], start)


def _aligned_buffer():
    buffer = mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(1 << 20) * 32)
    return memoryview(buffer)


@contextmanager
def _direct(path, flags):
    descriptor = os.open(path, flags)
    with suppress(OSError):  # not every file system has direct I/O
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    yield descriptor
    os.close(descriptor)
