"""Filling fragments such that what several ranks want is read by one of them, and sent to the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.backends import synchronize
from unified_ckpt.comm.routes import DeviceLinks
from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.planning.balance import balance
from unified_ckpt.source import Source

# A smaller fragment is quicker to read again than to send.
_WORTH_SENDING = 1 << 18


@dataclass
class _Replicated:
    """Fragments that several ranks want alike."""

    ranks: Sequence[int]
    # This rank's fragments, under the rank that reads them.
    by_reader: dict[int, list[Fragment]]

    @classmethod
    def among(cls, ranks: Sequence[int], fragments: list[Fragment], source: Source) -> _Replicated:
        # Fragments that are stored together get one reader, or each of two would read the bytes of both.
        together: dict[Key, list[Fragment]] = {}
        for fragment in fragments:
            together.setdefault(source.stored_with(fragment.key), []).append(fragment)
        shares = balance(list(together.values()), len(ranks), lambda group: sum(each.data.nbytes for each in group))
        return cls(ranks, {reader: list(chain(*share)) for reader, share in zip(ranks, shares) if share})

    def received_by(self, rank: int) -> list[Fragment]:
        return [fragment for reader, share in self.by_reader.items() if reader != rank for fragment in share]


def fill(comm: RankGroup, source: Source, fragments: list[Fragment], rank: int | None) -> None:
    """Fill each fragment's `data`. All ranks call. With `rank`, prefer that saved rank's own copies."""
    _synchronize(fragments)
    links = comm.device_links()
    everywhere, among_replicas, any_sent = _plan(comm, links, source, fragments)
    received = set(map(id, everywhere.received_by(comm.rank) + among_replicas.received_by(comm.rank)))
    source.fill([fragment for fragment in fragments if id(fragment) not in received], rank)
    _synchronize(fragments)
    if not any_sent:
        return
    if links.groups:
        comm.barrier()  # keeps failed and slow ranks out of the collectives
        _send_on_devices(links, everywhere)
        _send_on_devices(links, among_replicas)
        _synchronize(fragments)
    else:
        group = comm.host_group()
        _broadcast_on_host(group, everywhere)
        _pass_round_on_host(group, comm.rank, among_replicas)


def _synchronize(fragments: list[Fragment]) -> None:
    """Reads land from other threads, which are not in the caller's stream."""
    synchronize(fragment.data for fragment in fragments)


def _plan(
    comm: RankGroup, links: DeviceLinks, source: Source, fragments: list[Fragment]
) -> tuple[_Replicated, _Replicated, bool]:
    """What all ranks want, what else this rank's replicas want, and whether any rank has anything to send."""

    def linked(ranks: Sequence[int]) -> bool:
        return not links.groups or links.route(ranks[0], ranks) is not None

    device = links.device if links.groups else torch.device("cpu")
    sendable = _sendable(source, fragments, device) if comm.size > 1 else {}
    everyone = range(comm.size)
    common = _wanted_by_all(comm, source, sendable) if linked(everyone) else []
    everywhere = _Replicated.among(everyone, [sendable.pop(key) for key in common], source)

    rest = list(sendable.values())
    replicas, any_replicas = _replicas(comm, rest)
    # A new communicator would cost more than reading twice.
    among_replicas = _Replicated.among(replicas, rest if len(replicas) > 1 and linked(replicas) else [], source)
    return everywhere, among_replicas, bool(common) or any_replicas


def _sendable(source: Source, fragments: list[Fragment], device: torch.device) -> dict[Key, Fragment]:
    """The fragments that could travel as they are, in one order on all ranks."""
    counts = Counter(fragment.key for fragment in fragments)
    sendable = {}
    for fragment in sorted(fragments, key=lambda fragment: fragment.key):
        key, data = fragment.key, fragment.data
        alike = counts[key] == 1 and key not in source.varies
        if alike and data.nbytes >= _WORTH_SENDING and data.device == device and data.is_contiguous():
            sendable[key] = fragment
    return sendable


def _wanted_by_all(comm: RankGroup, source: Source, sendable: dict[Key, Fragment]) -> list[Key]:
    """The tensors that every rank wants whole and in one dtype, as under DDP."""
    whole = [
        (*key, str(fragment.data.dtype))
        for key, fragment in sendable.items()
        if fragment.box.size == source.catalog.tensors[key].shape
    ]
    # Only what rank 0 wants can be wanted by all, so the others answer with a byte for each of those.
    candidates = comm.broadcast(whole)
    mine = set(whole)
    answers, _ = comm.distinct(bytes(entry in mine for entry in candidates))
    wanted_by_all = map(all, zip(*answers))
    return [Key(name, slot) for name, slot, _ in compress(candidates, wanted_by_all)]


def _replicas(comm: RankGroup, wanted: list[Fragment]) -> tuple[list[int], bool]:
    """The ranks that want just what this one does, as HSDP's replicas do, and whether any rank has a replica."""
    # Ranks that want nothing are no replicas of each other.
    listed = repr([(fragment.key, fragment.box, fragment.data.dtype) for fragment in wanted] or comm.rank)
    digests = comm.all_gather(xxhash.xxh3_128_digest(listed.encode()))
    replicas = [rank for rank, digest in enumerate(digests) if digest == digests[comm.rank]]
    return replicas, len(set(digests)) < comm.size


def _send_on_devices(links: DeviceLinks, replicated: _Replicated) -> None:
    for reader, share in replicated.by_reader.items():
        route = links.route(reader, replicated.ranks)
        assert route is not None, "groups that link the ranks from one of them do so from any"
        for fragment in share:
            route.broadcast(_bytes(fragment))


def _broadcast_on_host(group: dist.ProcessGroup, everywhere: _Replicated) -> None:
    for reader, share in everywhere.by_reader.items():
        for fragment in share:
            group.broadcast(_bytes(fragment), reader).wait()


def _pass_round_on_host(group: dist.ProcessGroup, rank: int, replicated: _Replicated) -> None:
    """A ring among some of the ranks needs no process group of its own."""
    ranks = replicated.ranks
    shares = [replicated.by_reader.get(reader, []) for reader in ranks]
    place = ranks.index(rank)
    before, after = ranks[place - 1], ranks[(place + 1) % len(ranks)]
    # A rank first sends the share that it read, and then each share that it has just received.
    for turn in range(len(ranks) - 1):
        moves = [group.send([_bytes(fragment)], after, 0) for fragment in shares[place - turn]]
        moves += [group.recv([_bytes(fragment)], before, 0) for fragment in shares[place - turn - 1]]
        for move in moves:
            move.wait()


def _bytes(fragment: Fragment) -> torch.Tensor:
    return fragment.data.view(-1).view(torch.uint8)
