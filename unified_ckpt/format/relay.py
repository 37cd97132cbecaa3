"""Reading for a team whose ranks may not see the same folder: what a rank cannot read, another sends it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch

from unified_ckpt.comm import Team
from unified_ckpt.errors import CorruptCheckpointError, listing
from unified_ckpt.format.reads import Read, join_neighbours, perform
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.storage import Store

BUCKET_BYTES = 8 * CHUNK_BYTES
_ASKS_A_ROUND = 64
Ask = tuple[int, str, int, int]  # the rank that serves, file, offset, size


class Scouts:
    """One rank for each view of a folder, so that a thousand ranks do not all list it."""

    def __init__(self, team: Team, store: Store) -> None:
        self.team = team
        self._view_of_rank = team.distinct(store.identity())[1]
        self._scouts = [self._view_of_rank.index(view) for view in range(max(self._view_of_rank) + 1)]

    def survey(self, look: Callable[[], Any]) -> list[Any]:
        """What `look` finds in each rank's view, by rank."""
        found, numbers = self.team.distinct(look() if self.team.rank in self._scouts else None)
        return [found[numbers[self._scouts[view]]] for view in self._view_of_rank]


class Relay:
    """The data files of one save. Making one checks that some rank sees each file at its right size."""

    def __init__(self, scouts: Scouts, store: Store, sizes: dict[str, int]) -> None:
        self.team, self.store = scouts.team, store
        self._sizes = sizes
        self._seen: list[dict[str, int | None]] = scouts.survey(store.entries)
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
            return turn % self.team.size
        if name not in self._readers:
            self._readers[name] = [rank for rank, view in enumerate(self._seen) if view.get(name) == self._sizes[name]]
        return self._readers[name][turn % len(self._readers[name])]

    def perform(self, reads: Sequence[Read]) -> None:
        """All ranks call, each with its own reads."""
        mine = self._seen[self.team.rank]
        reads = join_neighbours(reads)
        perform(self.store, [read for read in reads if mine.get(read.file) == self._sizes[read.file]])
        if not self._shared:
            self._fetch(deque(read for read in reads if mine.get(read.file) != self._sizes[read.file]))

    def _fetch(self, wanted: deque[Read]) -> None:
        team = self.team
        sent, received = (torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu") for _ in range(2))
        while True:
            asks = [
                (self.reader_of(r.file, team.rank), r.file, r.offset, r.size) for r in islice(wanted, _ASKS_A_ROUND)
            ]
            granted = team.reduce(asks, _grant)
            if not any(granted):
                return
            counts_out = self._serve(granted, as_bytes(sent))
            counts_in = [sum(_padded(a[3]) for a in granted[team.rank] if a[0] == rank) for rank in range(team.size)]
            into = received.to(team.device)
            team.all_to_all(into, counts_in, sent.to(team.device), counts_out)
            data = as_bytes(into.cpu())
            served = [(ask[0], wanted.popleft()) for ask in granted[team.rank]]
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
                if server == self.team.rank:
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
