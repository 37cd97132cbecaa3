"""A copy of a rank's tensors in reused host memory, which a writer drains while the rest is still being copied."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch

from unified_ckpt.errors import JobStateError
from unified_ckpt.format.rank_file import PADDING, Fetched
from unified_ckpt.format.safetensors import CHUNK_BYTES, Computed, as_bytes, copy_range, edits
from unified_ckpt.format.staging import is_accelerator
from unified_ckpt.saving.pool import StagingPool, buffers_in

# Each tensor with the name of its entry in the rank's file.
LiveTensors = Sequence[tuple[str, torch.Tensor | Computed]]

_ALIGNMENT = 16
POLL_SECONDS = 0.0005


@dataclass
class _Buffer:
    """One of the pool's buffers, on its way from the copier to the writer."""

    memory: torch.Tensor
    used: int = 0
    # The pieces of tensors that lie in it, in the file's order.
    chunks: list[torch.Tensor] = field(default_factory=list)
    # The chunks hold their values once these have happened.
    copied: list[torch.Event] = field(default_factory=list)

    def has_room_for(self, nbytes: int) -> bool:
        return self.used + nbytes <= len(self.memory)

    def add_chunk(self, nbytes: int) -> torch.Tensor:
        chunk = self.memory[self.used : self.used + nbytes]
        self.chunks.append(chunk)
        self.used += nbytes + -nbytes % _ALIGNMENT
        return chunk


class Snapshot:
    """Three threads meet here. The caller calls `take`, a copier fills buffers, and a writer reads `entries`.

    All copying is the copier's, so the caller's device and stream stay as they are, and an interrupt of the caller
    cannot leave the writer waiting. Whoever writes calls `close` at the end.

    Args:
        now: Tensors that may change as soon as `take` returns.
        later: Tensors that stay as they are until `wait_until_copied` returns.
        most_bytes: The most host memory to use. Beyond it, copying goes at the writer's pace. With 0, the snapshot
            is just a double buffer between the device and the disk.
        pool: Where the buffers and the streams come from.
    """

    def __init__(self, now: LiveTensors, later: LiveTensors, most_bytes: int, pool: StagingPool) -> None:
        self._now, self._later = aligned(now, later)
        self._edits_at_start = [edits(tensor) for _, tensor in self._later]
        tensors = [*self._now, *self._later]
        devices = dict.fromkeys(tensor.device for _, tensor in tensors if is_accelerator(tensor.device))
        self._streams = [pool.stream(device) for device in devices]

        self._pool = pool
        self._most_buffers = max(buffers_in(most_bytes), 2)
        if most_bytes:
            pool.shrink_to(self._most_buffers)
        self._borrowed: list[torch.Tensor] = []
        self._filling: _Buffer | None = None
        self._filled: queue.SimpleQueue[_Buffer | Exception] = queue.SimpleQueue()
        self._drained: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()

        # Plain flags, and no lock or threading.Event: an interrupt can leave those held.
        self._copying_now = self._copying = self._stopped = False
        # The writer waits for it, so it need not keep the process alive by itself.
        self._copier = threading.Thread(target=self._copy_all, name="unified_ckpt-copy", daemon=True)
        self._chunks = self._drain()
        self.entries = [(name, self._as_fetched(tensor)) for name, tensor in tensors]

    def take(self, start_writer: Callable[[], object] = lambda: None) -> None:
        """Start copying, and return once `now` is copied. If this call is interrupted, the writer fails."""
        try:
            for stream in self._streams:
                stream.wait_stream(torch.accelerator.current_stream(stream.device))
            self._copying_now, self._copying = bool(self._now), True
            self._copier.start()
            start_writer()
            while self._copying_now and not self._stopped:
                time.sleep(POLL_SECONDS)
        except BaseException:
            self._stop()
            raise

    def wait_until_copied(self) -> None:
        """Return once every tensor may change."""
        while self._copying and not self._stopped:
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Stop copying, and give the buffers back."""
        self._stop()
        if self._copier.is_alive():
            self._copier.join()
        self._chunks.close()
        borrowed, self._borrowed = self._borrowed, []
        self._pool.give_back(borrowed)

    def _stop(self) -> None:
        self._stopped = True
        self._drained.put(None)  # wakes the copier, which then tells the writer

    # The copier's side.

    # The buffers outlive a save, and one that was made in inference mode can be filled only there.
    @torch.inference_mode()
    def _copy_all(self) -> None:
        try:
            # This also moves the thread off device 0, where it would make a context for every rank.
            for stream in self._streams:
                torch.accelerator.set_stream(stream)
            self._copy(self._now)
            self._copying_now = False
            self._copy_later()
        except Exception as error:
            self._filled.put(error)  # the writer raises it on every rank
        finally:
            self._now = self._later = []  # some were made for this save, and take device memory
            self._copying_now = self._copying = False

    def _copy_later(self) -> None:
        self._copy(self._later)
        for (name, tensor), count in zip(self._later, self._edits_at_start):
            if edits(tensor) != count:
                raise changed_in_place(name)
        # The last buffer waits for that check, so that the writer cannot finish without it.
        self._hand_over()

    def _copy(self, tensors: LiveTensors) -> None:
        """When this returns or raises, no device reads the tensors or writes to the buffers any more."""
        try:
            for _, tensor in tensors:
                for start in range(0, tensor.nbytes, CHUNK_BYTES):
                    chunk = self._next_chunk(min(CHUNK_BYTES, tensor.nbytes - start))
                    copy_range(tensor, start, chunk, non_blocking=True)
        finally:
            for stream in self._streams:
                stream.synchronize()

    def _next_chunk(self, nbytes: int) -> torch.Tensor:
        if self._filling is None or not self._filling.has_room_for(nbytes):
            self._hand_over()
            self._filling = _Buffer(self._empty_memory())
        return self._filling.add_chunk(nbytes)

    def _empty_memory(self) -> torch.Tensor:
        if not self._stopped and self._drained.empty() and len(self._borrowed) < self._most_buffers:
            self._borrowed.append(self._pool.borrow(pinned=bool(self._streams)))
            return self._borrowed[-1]
        memory = self._drained.get()
        if memory is None:
            raise interrupted()
        return memory

    def _hand_over(self) -> None:
        if self._filling is not None:
            self._filling.copied = [stream.record_event() for stream in self._streams]
            self._filled.put(self._filling)
            self._filling = None

    # The writer's side.

    def _as_fetched(self, tensor: torch.Tensor | Computed) -> Fetched:
        chunks = islice(self._chunks, math.ceil(tensor.nbytes / CHUNK_BYTES))
        return Fetched(tuple(tensor.shape), tensor.dtype, tensor.nbytes, chunks)

    def _drain(self) -> Generator[memoryview, None, None]:
        while True:
            buffer = self._filled.get()
            if isinstance(buffer, Exception):
                raise buffer
            for event in buffer.copied:
                event.synchronize()
            # An interrupted caller may have changed its tensors before they were copied.
            if self._stopped:
                raise interrupted()
            yield from map(as_bytes, buffer.chunks)
            self._reuse(buffer.memory)

    def _reuse(self, memory: torch.Tensor) -> None:
        self._drained.put(memory)


def changed_in_place(name: str) -> JobStateError:
    return JobStateError(
        f"{name} was changed outside an optimizer step while it was being saved in the background. "
        "Call wait() on the save before changing it."
    )


def interrupted() -> JobStateError:
    return JobStateError("The save was interrupted before its tensors were copied.")


def aligned(now: LiveTensors, later: LiveTensors) -> tuple[LiveTensors, LiveTensors]:
    """The file lists tensors in the order of copying, and each must start at a multiple of its element's size."""
    now, later = (sorted(tensors, key=lambda entry: -entry[1].itemsize) for tensors in (now, later))
    gap = -sum(tensor.nbytes for _, tensor in now) % _ALIGNMENT
    if later and gap:
        now.append((PADDING, torch.zeros(gap, dtype=torch.uint8, device="cpu")))
    return now, later
