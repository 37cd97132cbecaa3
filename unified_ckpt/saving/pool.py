"""The host buffers, side streams, mapped files and connections that a process keeps from one save to the next."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

import torch

from unified_ckpt.comm.pairs import PairLinks
from unified_ckpt.format.manifest import RANK_FILE
from unified_ckpt.format.staging import host_buffer
from unified_ckpt.options import LEAST_ASYNC_MEMORY
from unified_ckpt.saving.host_memory import host_memory
from unified_ckpt.storage import LocalStore, Store
from unified_ckpt.storage.memory import MemoryStore, SpareFiles

BUFFER_BYTES = LEAST_ASYNC_MEMORY // 2


def buffers_in(nbytes: int) -> int:
    return nbytes // BUFFER_BYTES


class StagingPool:
    """Lends buffers to snapshots. Touching fresh memory, and pinning it, costs several times the copy into it.

    A pool lives as long as its process, and any thread may use it.
    """

    def __init__(self) -> None:
        self._idle: list[torch.Tensor] = []
        # Every pinned buffer, idle or lent. Freeing one calls the device's driver, which aborts a forked child such
        # as a DataLoader worker. This reference keeps a child from freeing any.
        self._pinned: set[torch.Tensor] = set()
        self._streams: dict[torch.device, torch.Stream] = {}
        # It looks after a fork by itself.
        self.spares = SpareFiles()
        # The connections that peer copies travel on, while no save is using them.
        self._links: list[PairLinks] = []
        self._parents_links: list[PairLinks] = []
        os.register_at_fork(after_in_child=self._start_afresh)

    def borrow(self, *, pinned: bool) -> torch.Tensor:
        """A buffer of BUFFER_BYTES, pinned at least if that is asked for."""
        with suppress(IndexError):
            buffer = self._idle.pop()
            if buffer in self._pinned or not pinned:
                return buffer
        buffer = host_buffer(BUFFER_BYTES, pinned=pinned)
        if pinned:
            self._pinned.add(buffer)
        return buffer

    def give_back(self, buffers: Iterable[torch.Tensor]) -> None:
        """No copy into these may still be under way."""
        self._idle.extend(buffers)

    def shrink_to(self, count: int) -> None:
        """Keep at most this many idle buffers."""
        with suppress(IndexError):
            while len(self._idle) > count:
                self._pinned.discard(self._idle.pop())

    def stream(self, device: torch.device) -> torch.Stream:
        """The stream that copies from this device.

        torch hands out 32 streams in turn, so a new one for each save would in time be one that training uses.
        """
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
        return self._streams[device]

    def reusing(self, folder: Store, spare_folder: Store) -> Store:
        """The same folder. If it is in memory, its rank files take over the memory of expired ones."""
        if isinstance(folder, LocalStore) and folder.in_memory():
            return MemoryStore(folder.location, self.spares, spare_folder.location, RANK_FILE)
        return folder

    def borrow_links(self) -> PairLinks | None:
        with suppress(IndexError):
            return self._links.pop()
        return None

    def give_back_links(self, links: PairLinks) -> None:
        self._links.append(links)

    def affordable_bytes(self, ranks_on_host: int) -> int:
        """This rank's part of half the free memory. What the pool already holds counts as free."""
        return (host_memory().free // ranks_on_host + len(self._idle) * BUFFER_BYTES) // 2

    def _start_afresh(self) -> None:
        # A child can use neither its parent's streams nor its pinned memory, which the driver does not map there.
        self._idle, self._streams = [], {}
        # Freeing a connection waits for its threads, which a child does not have.
        self._parents_links += self._links
        self._links = []
