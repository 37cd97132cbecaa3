"""On node-local disks, each rank's file is also sent to other nodes, so that the loss of one loses nothing."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.pairs import PairLinks
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, StorageError, warn_once
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.format.manifest import rank_file
from unified_ckpt.format.reads import chunks
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.format.staging import host_buffer
from unified_ckpt.planning.placement import place_copies
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.storage import Sink, Store
from unified_ckpt.storage.memory import MappedSink, MemoryStore

# Files with fixed names go to every node, if they hold no tensors and are no larger than this.
_SMALL_BYTES = 4 << 20


class _Offer(NamedTuple):
    """What a rank tells the others before the copies are placed."""

    # The lowest rank whose file is on its disk.
    disk: int
    # The name of the connections that it has from an earlier save.
    links: str | None
    # Rank 0's small files, by name.
    small_files: dict[str, bytes]


class PeerCopies:
    """The copies of one save.

    Args:
        count: How many other nodes should keep each rank's file.
        pool: Keeps the connections for the next save.
    """

    def __init__(self, count: int, pool: StagingPool) -> None:
        self._count, self._pool = count, pool

    def make(
        self, comm: RankGroup, data: Store, sizes: Sequence[int], outputs: Sequence[Output], staged: ExitStack
    ) -> list[Sink]:
        """Send this rank's file and receive others'. All ranks call, once all files are in the folder `data`.

        Returns this node's copies of the small files among rank 0's `outputs`. Those that are not published when
        `staged` ends are dropped.
        """
        links = self._pool.borrow_links()
        name = links.name if links and links.rank == comm.rank else None
        offer = _Offer(_disk_of(comm.rank, data), name, _small_files(outputs))
        nodes, name, small_files = comm.reduce(tuple(offer), _agree)
        count = min(self._count, len(nodes) - 1)
        if count < self._count and comm.rank == 0:
            warn_once(_too_few_nodes(self._count, len(nodes)))
        if links is None or links.name != name:
            links = PairLinks(name, comm.rank)
        _Transfers(links, data, sizes, comm.timeout).run(place_copies(nodes, count))
        # After a failure they may be out of step, and all ranks make new ones.
        self._pool.give_back_links(links)
        if comm.rank == 0 or comm.rank != offer.disk:
            return []
        return [data.parent()[0].stage(name, content, staged) for name, content in small_files.items()]


class _Transfers:
    """One rank's sending and receiving. If its disk fails, it still keeps step with its peers, and then raises."""

    def __init__(self, links: PairLinks, data: Store, sizes: Sequence[int], timeout: float) -> None:
        self._links, self._data, self._sizes, self._timeout = links, data, sizes, timeout
        self._disk_error: CheckpointError | None = None

    def run(self, receivers_of: Mapping[int, list[int]]) -> None:
        rank = self._links.rank
        senders = [sender for sender, receivers in receivers_of.items() if rank in receivers]
        self._links.connect([*receivers_of[rank], *senders], self._timeout)
        # With a thread for each, no transfer waits for another.
        with ThreadPoolExecutor(len(receivers_of[rank]) + len(senders) or 1, "unified_ckpt-peer") as threads:
            transfers = [threads.submit(self._send, receiver) for receiver in receivers_of[rank]]
            transfers += [threads.submit(self._receive, sender) for sender in senders]
        for transfer in transfers:
            transfer.result()
        if self._disk_error:
            raise self._disk_error

    def _send(self, receiver: int) -> None:
        name = rank_file(self._links.rank)
        mapped = self._data.mapped(name) if isinstance(self._data, MemoryStore) else None
        buffer = host_buffer(CHUNK_BYTES, pinned=False)
        for start, stop in chunks(0, self._sizes[self._links.rank]):
            piece = buffer[: stop - start] if mapped is None else torch.from_numpy(mapped[start:stop])
            if mapped is None:
                with self._noting_disk_errors():
                    self._data.read_into(name, start, as_bytes(piece))
            self._links.send(piece, receiver, self._timeout)

    def _receive(self, sender: int) -> None:
        size, buffer = self._sizes[sender], host_buffer(CHUNK_BYTES, pinned=False)
        lengths = (stop - start for start, stop in chunks(0, size))
        with self._noting_disk_errors(), self._data.writing(rank_file(sender), size) as sink:
            for length in lengths:
                if isinstance(sink, MappedSink):
                    self._links.receive(torch.from_numpy(sink.append(length)), sender, self._timeout)
                else:
                    self._links.receive(buffer[:length], sender, self._timeout)
                    sink.write(as_bytes(buffer[:length]))
        for length in lengths:  # what is left after a failure of the disk
            self._links.receive(buffer[:length], sender, self._timeout)

    @contextmanager
    def _noting_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, CorruptCheckpointError) as error:
            self._disk_error = self._disk_error or error


def _disk_of(rank: int, data: Store) -> int:
    # Asked for by name, since a shared disk may show an old listing.
    if rank == 0 or data.size(rank_file(0)) is not None:
        return 0
    seen = data.entries()
    return next((lower for lower in range(rank) if rank_file(lower) in seen), rank)


def _agree(values: list[tuple]) -> tuple[tuple[tuple[int, ...], ...], str, dict[str, bytes]]:
    """The ranks of each node, the name of the connections to use, and the small files."""
    offers = [_Offer(*value) for value in values]
    nodes: dict[int, list[int]] = {}
    for rank, offer in enumerate(offers):
        nodes.setdefault(offer.disk, []).append(rank)
    name = offers[0].links
    if name is None or any(offer.links != name for offer in offers):
        name = secrets.token_hex(8)
    return tuple(map(tuple, nodes.values())), name, offers[0].small_files if len(nodes) > 1 else {}


def _small_files(outputs: Sequence[Output]) -> dict[str, bytes]:
    files = {}
    for output in outputs:
        if not output.wanted and output.most_bytes <= _SMALL_BYTES:
            content = bytearray()
            output.render(content.extend, iter(()))
            files[output.name] = bytes(content)
    return files


def _too_few_nodes(wanted: int, nodes: int) -> str:
    if nodes == 1:
        return (
            f"peer_copies={wanted} makes no copies: all ranks see the same folder, so it is on shared storage or the "
            "job has one node. Each file is kept once."
        )
    return f"peer_copies={wanted} needs {wanted + 1} nodes, and the job has {nodes}. Each node keeps every file."
