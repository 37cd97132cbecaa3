"""Reading for ranks that may not see the same folder.

A rank reads what its own disk has. What is missing or damaged there, a rank with another copy sends through the host.
"""

from __future__ import annotations

import math
import socket
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

import torch

from unified_ckpt.comm.transfers import transferring
from unified_ckpt.errors import CorruptCheckpointError, listing, log
from unified_ckpt.format.reads import Fault, Read, join_neighbours, perform
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes, from_bytes
from unified_ckpt.format.staging import host_buffer
from unified_ckpt.format.views import FolderViews
from unified_ckpt.storage import LocalStore, Store
from unified_ckpt.storage.memory import map_to_read

# The most that a rank holds on its way out, and on its way in. A larger index travels alone.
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
    # Whether they land in the asking rank's bucket, and not straight in their place.
    staged: bool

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

    def place(self) -> torch.Tensor:
        """Where the rest belongs, for a read that has its own memory."""
        assert self.read.into is not None
        return from_bytes(self.read.into[len(self.verified) :], torch.uint8)

    def deliver(self, rest: memoryview) -> None:
        data = self.read.into
        if data is None:
            data = memoryview(bytearray().join([self.verified, rest])) if self.verified else rest
        try:
            self.read.use(data)
        except CorruptCheckpointError as damage:
            # Another copy may be good from here on, even one that was bad before here.
            if damage.offset - self.read.offset > len(self.verified):
                self.verified, self.tried = bytes(data[: damage.offset - self.read.offset]), set()
            raise


class _Bucket:
    """Memory that each round uses again."""

    def __init__(self) -> None:
        self._memory = host_buffer(0, pinned=False)

    def cut(self, requests: Sequence[_Request]) -> list[torch.Tensor]:
        *starts, end = accumulate((request.padded_size for request in requests), initial=0)
        if end > len(self._memory):
            self._memory = host_buffer(max(end, BUCKET_BYTES), pinned=False)
        return [self._memory[start : start + request.size] for start, request in zip(starts, requests)]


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
        own = deque(read for read in reads if self._sees(read.file))
        if None in self._listings:
            self._read_own(_take(own, math.inf), waiting)
            if not self.comm.reduce(bool(waiting), any):
                return
            self._list_all_views()
        self._fetch(waiting, own)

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
        done = len(fetch.verified)
        return _Request(server, read.file, read.offset + done, read.size - done, staged=read.into is None)

    def _read_own(self, reads: Sequence[Read], waiting: deque[_Fetch]) -> None:
        rank = self.comm.rank

        def failed(read: Read, fault: Fault) -> None:
            waiting.appendleft(_Fetch(read, tried={self._views.view_of_rank[rank]}, fault=fault, faulty_rank=rank))

        perform(self.store, reads, failed)

    def _fetch(self, waiting: deque[_Fetch], own: deque[Read]) -> None:
        """In each round, ask for some reads, serve the other ranks', and meanwhile do some from the own disk."""
        comm = self.comm
        outgoing, incoming = _Bucket(), _Bucket()
        in_memory = isinstance(self.store, LocalStore) and self.store.in_memory()
        while True:
            asked = [tuple(self._request(fetch)) for fetch in islice(waiting, _REQUESTS_A_ROUND)]
            grants, any_own = comm.reduce((asked, in_memory, bool(own)), _grant)
            granted = [[_Request(*fields) for fields in requests] for requests in grants]
            if not any(granted):
                if not any_own:
                    return
                self._read_own(_take(own, math.inf), waiting)
                continue
            mine = [(request, waiting.popleft()) for request in granted[comm.rank]]
            staging = iter(incoming.cut([request for request, _ in mine if request.staged]))
            places = [next(staging) if request.staged else fetch.place() for request, fetch in mine]
            receives = [(place, request.server) for place, (request, _) in zip(places, mine)]
            theirs = [(one, rank) for rank, some in enumerate(granted) for one in some if one.server == comm.rank]
            served = self._serve([request for request, _ in theirs], outgoing, in_memory)
            sends = [(data, rank) for data, (_, rank) in zip(served, theirs)]
            with transferring(comm, sends, receives) as arrivals:
                self._read_own(_take(own, sum(len(data) for data, _ in (*sends, *receives))), waiting)
                for _, place, (request, fetch) in zip(arrivals, places, mine):
                    if not self._deliver(request, fetch, as_bytes(place)):
                        waiting.appendleft(fetch)

    def _serve(self, requests: list[_Request], bucket: _Bucket, in_memory: bool) -> list[torch.Tensor]:
        """The bytes that are asked of this rank. Those of a file in memory are sent from where they are."""
        files = {request.file for request in requests if in_memory}
        mapped = {file: map_to_read(self.store.path(file), self._sizes[file]) for file in files}
        buffers = iter(bucket.cut([request for request in requests if mapped.get(request.file) is None]))
        served, reads = [], []
        for request in requests:
            if (memory := mapped.get(request.file)) is not None:
                served.append(torch.from_numpy(memory[request.offset : request.offset + request.size]))
            else:
                served.append(next(buffers))
                reads.append(Read(request.file, request.offset, request.size, lambda data: None, as_bytes(served[-1])))

        # What is sent in place of the bytes fails its checksum, and the rank that asked then turns to another copy.
        def failed(read: Read, fault: Fault) -> None:
            self._report(read.file, self.comm.rank, f"{fault} (on {socket.gethostname()})")

        perform(self.store, reads, failed)
        return served

    def _deliver(self, request: _Request, fetch: _Fetch, data: memoryview) -> bool:
        """False if another copy must be asked."""
        try:
            fetch.deliver(data)
        except CorruptCheckpointError as damage:
            fetch.tried.add(self._views.view_of_rank[request.server])
            fetch.fault, fetch.faulty_rank = damage, request.server
            return False
        if fetch.fault:
            message = f"{fetch.fault} That is the copy on rank {fetch.faulty_rank}'s node. Another was used."
            self._report(request.file, fetch.faulty_rank, message)
        return True

    def _report(self, file: str, rank: int, message: str) -> None:
        """Once for each copy of a file."""
        if (file, rank) not in self._reported:
            self._reported.add((file, rank))
            log.warning("%s", message)


def _take(reads: deque[Read], nbytes: float) -> list[Read]:
    """The next reads, of about this size in all."""
    taken = []
    while reads and nbytes > 0:
        taken.append(reads.popleft())
        nbytes -= taken[-1].size
    return taken


def _grant(posts: list[tuple[list[tuple], bool, bool]]) -> tuple[list[list[tuple]], bool]:
    """The first of each rank's requests, such that no bucket overflows, and whether any rank has own reads left."""
    asked_by_rank, in_memory, has_own = zip(*posts)
    sending: Counter[int] = Counter()
    granted: list[list[tuple]] = [[] for _ in posts]
    for asked, taken in zip(asked_by_rank, granted):
        receiving = 0
        for fields in asked:
            request = _Request(*fields)
            used = max(receiving, sending[request.server])
            if used and used + request.padded_size > BUCKET_BYTES:
                break
            receiving += request.padded_size if request.staged else 0
            sending[request.server] += 0 if in_memory[request.server] else request.padded_size
            taken.append(fields)
    return granted, any(has_own)
