"""Reading for ranks that may not see the same folder: what a rank cannot read, another sends it through the host."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from unified_ckpt.errors import CorruptCheckpointError, listing
from unified_ckpt.format.reads import Read, join_neighbours, perform
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.format.views import FolderViews
from unified_ckpt.storage import Store

# The most that a rank sends, and the most that it receives, in one round.
BUCKET_BYTES = 8 * CHUNK_BYTES
_REQUESTS_A_ROUND = 64
# File sizes by name, as `Store.entries` gives them.
Listing = dict[str, int | None]


class _Request(NamedTuple):
    """Bytes of a file that one rank asks of another."""

    server: int
    file: str
    offset: int
    size: int

    @property
    def padded_size(self) -> int:
        """The next request's bytes are then aligned for any dtype."""
        return self.size + -self.size % 16


class Relay:
    """The data files of one save. Making one checks that some rank sees each file at its right size."""

    def __init__(self, folder_views: FolderViews, store: Store, sizes: dict[str, int]) -> None:
        self.comm, self.store = folder_views.comm, store
        self._sizes = sizes
        self._one_view = len(folder_views.leaders) == 1
        # Each rank's listing. It is None where rank 0 sees all files, since the disk is then probably shared, and a
        # listing from every node would stat each file once a node. Such a rank checks just the files that it reads.
        self._listings: list[Listing | None] = folder_views.survey(self._list_on_first_rank)
        self._first_rank_sees_all = not self._faults()
        if not self._first_rank_sees_all and not self._one_view:
            self._listings = folder_views.survey(store.entries)
        self._checked: Listing = {}
        self._servers: dict[str, list[int]] = {}
        if faults := self._faults():
            message = f"The checkpoint is not whole:{listing(faults)}"
            if not self._one_view:
                message += "\nNo rank can read them. Bring back the node that wrote them, or copy them to any node."
            raise CorruptCheckpointError(message)

    def reader_of(self, name: str, turn: int) -> int:
        """The rank that should read the file, if any one rank may. Different turns spread the work."""
        return turn % self.comm.size if self._first_rank_sees_all else self._server_of(name, turn)

    def perform(self, reads: Sequence[Read]) -> None:
        """All ranks call, each with its own reads."""
        reads = join_neighbours(reads)
        perform(self.store, [read for read in reads if self._sees(read.file)])
        if not self._one_view:
            self._fetch(deque(read for read in reads if not self._sees(read.file)))

    def _list_on_first_rank(self) -> Listing | None:
        return self.store.entries() if self.comm.rank == 0 else None

    def _faults(self) -> list[str]:
        """The files that no listing has at their right size."""
        listings = {id(listed): listed for listed in self._listings if listed is not None}.values()
        faults = []
        for name, size in self._sizes.items():
            found = [listed[name] for listed in listings if listed.get(name) is not None]
            if size not in found:
                state = f"has {found[0]:,} bytes, not {size:,}" if found else "is missing"
                faults.append(f"{self.store.path(name)} {state}")
        return faults

    def _sees(self, name: str) -> bool:
        listed = self._listings[self.comm.rank]
        if listed is not None:
            return listed.get(name) == self._sizes[name]
        if name not in self._checked:
            self._checked[name] = self.store.size(name)
        return self._checked[name] == self._sizes[name]

    def _server_of(self, name: str, turn: int) -> int:
        """A rank that is known to see the file."""
        if name not in self._servers:
            size = self._sizes[name]
            self._servers[name] = [
                rank for rank, listed in enumerate(self._listings) if listed and listed.get(name) == size
            ]
        servers = self._servers[name]
        return servers[turn % len(servers)]

    def _fetch(self, waiting: deque[Read]) -> None:
        """Ask for these reads and serve the other ranks', a round at a time, until no rank asks for more."""
        comm = self.comm
        sent = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu")
        received = torch.empty_like(sent)
        while True:
            asked = [
                (self._server_of(read.file, comm.rank), read.file, read.offset, read.size)
                for read in islice(waiting, _REQUESTS_A_ROUND)
            ]
            granted = [[_Request(*fields) for fields in requests] for requests in comm.reduce(asked, _grant)]
            if not any(granted):
                return
            counts_out = self._serve(granted, as_bytes(sent))
            counts_in = [0] * comm.size
            for request in granted[comm.rank]:
                counts_in[request.server] += request.padded_size
            comm.all_to_all(received, counts_in, sent, counts_out)
            _deliver([(request, waiting.popleft()) for request in granted[comm.rank]], as_bytes(received))

    def _serve(self, granted: list[list[_Request]], buffer: memoryview) -> list[int]:
        """Read what is asked of this rank into the buffer. Returns the number of bytes for each rank."""
        reads, counts, used = [], [], 0
        for requests in granted:
            start = used
            for request in requests:
                if request.server == self.comm.rank:
                    place = buffer[used : used + request.size]
                    reads.append(Read(request.file, request.offset, request.size, lambda data: None, place))
                    used += request.padded_size
            counts.append(used - start)
        perform(self.store, reads)
        return counts


def _deliver(served: list[tuple[_Request, Read]], data: memoryview) -> None:
    # The bytes arrive in the order of the ranks that sent them.
    for request, read in sorted(served, key=lambda pair: pair[0].server):
        if read.into is not None:
            read.into[:] = data[: read.size]
        read.use(data[: read.size])
        data = data[request.padded_size :]


def _grant(asked_by_rank: list[list[tuple]]) -> list[list[tuple]]:
    """The first of each rank's requests, such that no rank sends or receives more than a bucket."""
    sending: Counter[int] = Counter()
    granted: list[list[tuple]] = [[] for _ in asked_by_rank]
    for asked, taken in zip(asked_by_rank, granted):
        receiving = 0
        for fields in asked:
            request = _Request(*fields)
            if max(receiving, sending[request.server]) + request.padded_size > BUCKET_BYTES:
                break
            receiving += request.padded_size
            sending[request.server] += request.padded_size
            taken.append(fields)
    return granted
