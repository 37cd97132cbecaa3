"""Reading for ranks that may not see the same folder.

A rank reads what its own disk has. What is missing or damaged there, a rank with another copy sends through the host.
"""

from __future__ import annotations

import socket
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch

from unified_ckpt.errors import CorruptCheckpointError, listing, log
from unified_ckpt.format.reads import Fault, Read, join_neighbours, perform
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.format.staging import host_buffer
from unified_ckpt.format.views import FolderViews
from unified_ckpt.storage import Store

# The most that a rank sends, and the most that it receives, in one round. A larger index travels alone.
BUCKET_BYTES = 8 * CHUNK_BYTES
_REQUESTS_A_ROUND = 64
# So many views with the same damage are of one shared disk, and the rest need not be asked.
_MOST_TRIES = 8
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


@dataclass
class _Fetch:
    """A read that this rank's own disk could not satisfy."""

    read: Read
    # Its first bytes, where a copy that is damaged further on has given them.
    verified: bytes = b""
    # The views whose copy is bad right after those, and what was wrong with the last one.
    tried: set[int] = field(default_factory=set)
    fault: Fault | None = None
    # The rank whose disk that was.
    faulty_rank: int = 0

    def deliver(self, rest: memoryview) -> None:
        data = memoryview(bytearray().join([self.verified, rest])) if self.verified else rest
        if self.read.into is not None:
            self.read.into[:] = data
        try:
            self.read.use(data)
        except CorruptCheckpointError as damage:
            # Another copy may be good from here on, even one that was bad before here.
            if damage.offset - self.read.offset > len(self.verified):
                self.verified, self.tried = bytes(data[: damage.offset - self.read.offset]), set()
            raise


class Relay:
    """The data files of one save. Making one checks that some rank sees each file at its right size."""

    def __init__(self, folder_views: FolderViews, store: Store, sizes: dict[str, int]) -> None:
        self.comm, self.store = folder_views.comm, store
        self._views, self._sizes = folder_views, sizes
        self._one_view = len(folder_views.leaders) == 1
        # Each rank's listing. It is None where rank 0 sees all files, since the disk is then probably shared, and a
        # listing from every node would stat each file once a node. Such a rank checks just the files that it reads.
        self._listings: list[Listing | None] = folder_views.survey(self._list_on_first_rank)
        self._checked: Listing = {}
        self._servers: dict[str, list[int]] = {}
        self._reported: set[tuple[str, int]] = set()
        self._first_rank_sees_all = not self._faults()
        if not self._first_rank_sees_all and not self._one_view:
            self._list_all_views()
        if faults := self._faults():
            message = f"The checkpoint is not whole:{listing(faults)}"
            if not self._one_view:
                message += "\nNo rank can read them. Bring back the node that wrote them, or copy them to any node."
            raise CorruptCheckpointError(message)

    def reader_of(self, name: str, turn: int) -> int:
        """The rank that should read the file, if any one rank may. Different turns spread the work."""
        servers = range(self.comm.size) if self._first_rank_sees_all else self._servers_of(name)
        return servers[turn % len(servers)]

    def perform(self, reads: Sequence[Read]) -> None:
        """All ranks call, each with its own reads."""
        reads = join_neighbours(reads)
        if self._one_view:
            perform(self.store, reads)
            return
        waiting = deque(_Fetch(read) for read in reads if not self._sees(read.file))
        rank = self.comm.rank

        def failed(read: Read, fault: Fault) -> None:
            waiting.appendleft(_Fetch(read, tried={self._views.view_of_rank[rank]}, fault=fault, faulty_rank=rank))

        perform(self.store, [read for read in reads if self._sees(read.file)], failed)
        if None in self._listings:
            if not self.comm.reduce(bool(waiting), any):
                return
            self._list_all_views()
        self._fetch(waiting)

    def _list_on_first_rank(self) -> Listing | None:
        return self.store.entries() if self.comm.rank == 0 else None

    def _list_all_views(self) -> None:
        self._listings = self._views.survey(self.store.entries)
        self._servers.clear()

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

    def _servers_of(self, name: str) -> list[int]:
        """The ranks that are known to see the file."""
        if name not in self._servers:
            size = self._sizes[name]
            self._servers[name] = [
                rank for rank, listed in enumerate(self._listings) if listed and listed.get(name) == size
            ]
        return self._servers[name]

    def _request(self, fetch: _Fetch) -> _Request:
        """For the nearest copy that is not known to be bad."""
        read, rank = fetch.read, self.comm.rank
        servers = self._servers_of(read.file)
        if fetch.tried:
            servers = [server for server in servers if self._views.view_of_rank[server] not in fetch.tried]
        if not servers or len(fetch.tried) >= _MOST_TRIES:
            raise fetch.fault or CorruptCheckpointError(f"{self.store.path(read.file)} is missing.")
        server = rank if rank in servers else servers[rank % len(servers)]
        return _Request(server, read.file, read.offset + len(fetch.verified), read.size - len(fetch.verified))

    def _fetch(self, waiting: deque[_Fetch]) -> None:
        """Ask for these reads and serve the other ranks', a round at a time, until no rank asks for more."""
        comm = self.comm
        sent = received = host_buffer(0, pinned=False)
        while True:
            asked = [tuple(self._request(fetch)) for fetch in islice(waiting, _REQUESTS_A_ROUND)]
            granted = [[_Request(*fields) for fields in requests] for requests in comm.reduce(asked, _grant)]
            if not any(granted):
                return
            to_serve = [[request for request in requests if request.server == comm.rank] for requests in granted]
            counts_out = [sum(request.padded_size for request in requests) for requests in to_serve]
            counts_in = [0] * comm.size
            for request in granted[comm.rank]:
                counts_in[request.server] += request.padded_size
            sent, received = _with_room(sent, sum(counts_out)), _with_room(received, sum(counts_in))
            self._serve([request for requests in to_serve for request in requests], as_bytes(sent))
            comm.all_to_all(received, counts_in, sent, counts_out)
            served = [(request, waiting.popleft()) for request in granted[comm.rank]]
            waiting.extendleft(self._deliver(served, as_bytes(received)))

    def _serve(self, requests: list[_Request], buffer: memoryview) -> None:
        reads = []
        for request in requests:
            reads.append(Read(request.file, request.offset, request.size, lambda data: None, buffer[: request.size]))
            buffer = buffer[request.padded_size :]

        # What is sent in place of the bytes fails its checksum, and the rank that asked then turns to another copy.
        def failed(read: Read, fault: Fault) -> None:
            self._report(read.file, self.comm.rank, f"{fault} (on {socket.gethostname()})")

        perform(self.store, reads, failed)

    def _deliver(self, served: list[tuple[_Request, _Fetch]], data: memoryview) -> list[_Fetch]:
        """Returns those that must be asked of another copy."""
        again = []
        # The bytes arrive in the order of the ranks that sent them.
        for request, fetch in sorted(served, key=lambda pair: pair[0].server):
            try:
                fetch.deliver(data[: request.size])
            except CorruptCheckpointError as damage:
                fetch.tried.add(self._views.view_of_rank[request.server])
                fetch.fault, fetch.faulty_rank = damage, request.server
                again.append(fetch)
            else:
                if fetch.fault:
                    message = f"{fetch.fault} That is the copy on rank {fetch.faulty_rank}'s node. Another was used."
                    self._report(request.file, fetch.faulty_rank, message)
            data = data[request.padded_size :]
        return again

    def _report(self, file: str, rank: int, message: str) -> None:
        """Once for each copy of a file."""
        if (file, rank) not in self._reported:
            self._reported.add((file, rank))
            log.warning("%s", message)


def _with_room(buffer: torch.Tensor, nbytes: int) -> torch.Tensor:
    return buffer if len(buffer) >= max(nbytes, 1) else host_buffer(max(nbytes, BUCKET_BYTES), pinned=False)


def _grant(asked_by_rank: list[list[tuple]]) -> list[list[tuple]]:
    """The first of each rank's requests, such that no rank sends or receives more than a bucket."""
    sending: Counter[int] = Counter()
    granted: list[list[tuple]] = [[] for _ in asked_by_rank]
    for asked, taken in zip(asked_by_rank, granted):
        receiving = 0
        for fields in asked:
            request = _Request(*fields)
            used = max(receiving, sending[request.server])
            if used and used + request.padded_size > BUCKET_BYTES:
                break
            receiving += request.padded_size
            sending[request.server] += request.padded_size
            taken.append(fields)
    return granted
