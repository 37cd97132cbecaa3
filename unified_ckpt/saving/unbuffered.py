"""A background save to memory needs no snapshot: its file is the copy, and training waits for the writer instead."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import torch

from unified_ckpt.format.rank_file import Fetched
from unified_ckpt.format.safetensors import CHUNK_BYTES, Computed, Stager, copy_range, edits, typed
from unified_ckpt.format.staging import host_buffer
from unified_ckpt.saving.snapshot import POLL_SECONDS, LiveTensors, aligned, changed_in_place, interrupted


class Unbuffered:
    """Stands in for a `Snapshot`, and has the same methods. The writer reads the job's own tensors from `entries`.

    Args:
        now: Host tensors that may change as soon as `take` returns.
        later: Host tensors that stay as they are until `wait_until_copied` returns.
    """

    def __init__(self, now: LiveTensors, later: LiveTensors) -> None:
        now, later = aligned(now, later)
        # With just the small state to copy, the caller need not wait for the writer to begin.
        waits = sum(tensor.nbytes for _, tensor in now) > CHUNK_BYTES
        if not waits:
            now = [(name, _copy_of(tensor)) for name, tensor in now]
        # How many tensors the writer has yet to read, and how many it may have left when `take` returns.
        self._unread = len(now) + len(later)
        self._unread_after_take = len(later) if waits else self._unread
        self._stopped = False
        self._stager = Stager()
        self._tensors = dict([*now, *later])
        self._edits_at_start = {name: edits(tensor) for name, tensor in later}
        self.entries = [
            (name, Fetched(tuple(tensor.shape), tensor.dtype, tensor.nbytes, self._chunks(name)))
            for name, tensor in self._tensors.items()
        ]

    def take(self, start_writer: Callable[[], object]) -> None:
        try:
            start_writer()
            self._wait_for(self._unread_after_take)
        except BaseException:
            self._stopped = True
            raise

    def wait_until_copied(self) -> None:
        self._wait_for(0)

    def close(self) -> None:
        self._stopped = True
        self._tensors.clear()

    def _wait_for(self, unread: int) -> None:
        while self._unread > unread and not self._stopped:
            time.sleep(POLL_SECONDS)

    def _chunks(self, name: str) -> Iterator[memoryview]:
        tensor = self._tensors.pop(name)
        yield from self._stager.chunks(tensor)
        # An interrupted caller may have changed its tensors before they were read.
        if self._stopped:
            raise interrupted()
        if name in self._edits_at_start and edits(tensor) != self._edits_at_start[name]:
            raise changed_in_place(name)
        self._unread -= 1


def _copy_of(tensor: torch.Tensor | Computed) -> torch.Tensor:
    buffer = host_buffer(tensor.nbytes, pinned=False)
    copy_range(tensor, 0, buffer)
    return typed(buffer, 0, tuple(tensor.shape), tensor.dtype)
