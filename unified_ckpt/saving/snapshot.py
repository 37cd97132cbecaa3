"""A copy of a rank's tensors in reused host memory, which a writer drains while the rest is still being copied."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

import psutil
import torch

from unified_ckpt.errors import JobStateError
from unified_ckpt.format.rank_file import PADDING, Fetched
from unified_ckpt.format.safetensors import CHUNK_BYTES, Computed, as_bytes, copy_range, edits
from unified_ckpt.options import LEAST_ASYNC_MEMORY

BUFFER_BYTES = LEAST_ASYNC_MEMORY // 2
LiveTensors = Sequence[tuple[str, torch.Tensor | Computed]]

# Kept between saves: touching fresh memory, and pinning it, costs several times the copy.
_spare: list[torch.Tensor] = []
os.register_at_fork(after_in_child=_spare.clear)


def affordable_bytes(ranks_on_host: int) -> int:
    """This rank's part of half the free memory, within its container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int((group / "memory.current").read_text()) - int(counts.get("inactive_file", 0))
        free = min(free, int((group / "memory.max").read_text()) - used)
    held = len(_spare) * BUFFER_BYTES
    return (free // ranks_on_host + held) // 2


class Snapshot:
    """`now` is copied by `take`, and `later` by a thread that must be done before those tensors change."""

    def __init__(self, now: LiveTensors, later: LiveTensors, most_bytes: int) -> None:
        now, later = (sorted(entries, key=lambda entry: -entry[1].itemsize) for entries in (now, later))
        # The file lists tensors in the order that they are copied, so the second lot needs aligning.
        if later and (odd := -sum(tensor.nbytes for _, tensor in now) % 16):
            now.append((PADDING, torch.zeros(odd, dtype=torch.uint8, device="cpu")))
        self._now, self._later = now, later
        self._versions = [edits(tensor) for _, tensor in later]
        # Only this device's copies are waited for by the stream, so those from any other must block.
        self._device = next((tensor.device for _, tensor in (*now, *later) if tensor.is_cuda), None)
        self._stream = None if self._device is None else torch.cuda.Stream(self._device)
        count = max(most_bytes // BUFFER_BYTES, 2)
        del _spare[count:]
        self._room = threading.Semaphore(count)
        self._filled: queue.SimpleQueue = queue.SimpleQueue()
        self._dropped = False
        self.copied = threading.Event()
        self._chunks = self._drain()
        self.entries = [
            (name, Fetched(tuple(t.shape), t.dtype, t.nbytes, islice(self._chunks, -(-t.nbytes // CHUNK_BYTES))))
            for name, t in (*now, *later)
        ]

    def take(self) -> None:
        """Returns once `now` is copied. If that is more than fits, it goes at the writer's pace."""
        if self._copy(self._now) and self._later:
            threading.Thread(target=self._copy_later, name="unified_ckpt-copy").start()
        else:
            self.copied.set()

    def close(self) -> None:
        """Stop copying, and give the buffers back."""
        self._dropped = True
        self._room.release()
        self.copied.wait()
        self._chunks.close()
        while not self._filled.empty():
            if isinstance(item := self._filled.get(), tuple):
                _spare.append(item[0])

    def _copy_later(self) -> None:
        try:
            self._copy(self._later, self._versions)
        finally:
            self.copied.set()

    # The buffers outlive a save, and those made in inference mode can be filled only there.
    @torch.inference_mode()
    def _copy(self, entries: LiveTensors, versions: Sequence[int] = ()) -> bool:
        """Any failure goes to the writer, which raises it on every rank."""
        try:
            # A new thread starts on device 0, where it would otherwise make a context for every rank.
            if versions and self._device is not None:
                torch.cuda.set_device(self._device)
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                for item in self._fill(entries, versions):
                    self._filled.put(item)
            if self._stream is not None:
                self._stream.synchronize()
        except BaseException as error:
            self._filled.put(error)
            if isinstance(error, Exception):
                return False
            self.copied.set()
            raise
        return True

    def _fill(self, entries: LiveTensors, versions: Sequence[int]) -> Iterator[tuple]:
        chunks: list[torch.Tensor] = []
        buffer, used = None, BUFFER_BYTES
        for number, (name, tensor) in enumerate(entries):
            for start in range(0, tensor.nbytes, CHUNK_BYTES):
                size = min(CHUNK_BYTES, tensor.nbytes - start)
                if buffer is None or used + size > BUFFER_BYTES:
                    if buffer is not None:
                        yield buffer, chunks, self._stream and self._stream.record_event()
                    buffer, chunks, used = self._buffer(), [], 0
                chunks.append(buffer[used : used + size])
                copy_range(tensor, start, chunks[-1], non_blocking=tensor.device == self._device)
                used += size + -size % 16
            if versions and edits(tensor) != versions[number]:
                raise JobStateError(
                    f"{name} was changed outside an optimizer step while it was being saved in the background. "
                    "Call wait() on the save before changing it."
                )
        if buffer is not None:
            yield buffer, chunks, self._stream and self._stream.record_event()

    def _buffer(self) -> torch.Tensor:
        self._room.acquire()
        if self._dropped:
            raise JobStateError("The save has stopped.")
        pinned = self._stream is not None
        if _spare and (not pinned or _spare[-1].is_pinned()):
            return _spare.pop()
        return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _drain(self) -> Generator[memoryview, None, None]:
        while True:
            item = self._filled.get()
            if isinstance(item, BaseException):
                raise JobStateError("The save was interrupted.") if not isinstance(item, Exception) else item
            buffer, chunks, ready = item
            try:
                if ready is not None:
                    ready.synchronize()
                yield from map(as_bytes, chunks)
            finally:
                _spare.append(buffer)
                self._room.release()
