"""Reading for a rank group whose ranks may not see the same folder: what a rank cannot read, another sends it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice

import torch

from unified_ckpt.errors import CorruptCheckpointError, listing
from unified_ckpt.format.reads import Read, join_neighbours, perform
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.format.views import FolderViews
from unified_ckpt.storage import Store

BUCKET_BYTES = 8 * CHUNK_BYTES
_ASKS_A_ROUND = 64
Ask = tuple[int, str, int, int]  # the rank that serves, file, offset, size


class Relay:
    """The data files of one save. Making one checks that some rank sees each file at its right size."""

    def __init__(self, folder_views: FolderViews, store: Store, sizes: dict[str, int]) -> None:
        self.comm, self.store = folder_views.comm, store
        self._sizes = sizes
        self._seen: list[dict[str, int | None]] = folder_views.survey(store.entries)
        views = list({id(view): view for view in self._seen}.values())
        self._shared = all(view.get(name) == size for view in views for name, size in sizes.items())
        self._readers: dict[str, list[int]] = {}
        faults = []
        for name, size in sizes.items():
            found = [view[name] for view in views if view.get(name) is not None]
            if size not in found:
                state = f"has {found[0]:,} bytes, not {size:,}" if found else "is missing"
                faults.append(f"{store.path(name)} {state}")
        if faults:
            hint = "\nNo rank can read them. Bring back the node that wrote them, or copy them to any node."
            raise CorruptCheckpointError(f"The checkpoint is not whole:{listing(faults)}{hint if views[1:] else ''}")

    def reader_of(self, name: str, turn: int) -> int:
        """A rank that can read the file. Different turns spread the work."""
        if self._shared:
            return turn % self.comm.size
        if name not in self._readers:
            self._readers[name] = [rank for rank, view in enumerate(self._seen) if view.get(name) == self._sizes[name]]
        return self._readers[name][turn % len(self._readers[name])]

    def perform(self, reads: Sequence[Read]) -> None:
        """All ranks call, each with its own reads."""
        mine = self._seen[self.comm.rank]
        reads = join_neighbours(reads)
        perform(self.store, [read for read in reads if mine.get(read.file) == self._sizes[read.file]])
        if not self._shared:
            self._fetch(deque(read for read in reads if mine.get(read.file) != self._sizes[read.file]))

    def _fetch(self, wanted: deque[Read]) -> None:
        comm = self.comm
        sent, received = (torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu") for _ in range(2))
        while True:
            asks = [
                (self.reader_of(r.file, comm.rank), r.file, r.offset, r.size) for r in islice(wanted, _ASKS_A_ROUND)
            ]
            granted = comm.reduce(asks, _grant)
            if not any(granted):
                return
            counts_out = self._serve(granted, as_bytes(sent))
            counts_in = [sum(_padded(a[3]) for a in granted[comm.rank] if a[0] == rank) for rank in range(comm.size)]
            comm.all_to_all(received, counts_in, sent, counts_out)
            data = as_bytes(received)
            served = [(ask[0], wanted.popleft()) for ask in granted[comm.rank]]
            for _, read in sorted(served, key=lambda pair: pair[0]):
                if read.into is not None:
                    read.into[:] = data[: read.size]
                read.use(data[: read.size])
                data = data[_padded(read.size) :]

    def _serve(self, granted: list[list[Ask]], buffer: memoryview) -> list[int]:
        reads, counts, used = [], [], 0
        for asks in granted:
            before = used
            for server, file, offset, size in asks:
                if server == self.comm.rank:
                    reads.append(Read(file, offset, size, lambda data: None, buffer[used : used + size]))
                    used += _padded(size)
            counts.append(used - before)
        perform(self.store, reads)
        return counts


def _padded(size: int) -> int:
    return size + -size % 16


def _grant(asks_by_rank: list[list[Ask]]) -> list[list[Ask]]:
    """The first of each rank's asks, such that no rank sends or receives more than a bucket."""
    sending: Counter[int] = Counter()
    granted: list[list[Ask]] = [[] for _ in asks_by_rank]
    for asks, taken in zip(asks_by_rank, granted):
        receiving = 0
        for ask in asks:
            size = _padded(ask[3])
            if max(receiving, sending[ask[0]]) + size > BUCKET_BYTES:
                break
            receiving += size
            sending[ask[0]] += size
            taken.append(ask)
    return granted
