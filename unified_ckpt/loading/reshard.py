"""Filling fragments such that what several ranks want is read by one of them, and sent to the rest."""

from __future__ import annotations

from collections import Counter

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.source import Source

_WORTH_SENDING = 1 << 18


def fill(comm: RankGroup, source: Source, fragments: list[Fragment], rank: int | None) -> None:
    _synchronize(fragments)
    sendable = _sendable(comm, source, fragments)
    common = _wanted_by_all(comm, source, sendable)
    rest = [fragment for key, fragment in sendable.items() if key not in common]
    twins = _twins(comm, rest)
    by_reader = _dealt([sendable[key] for key in common], comm.size)
    by_twin = _dealt(rest, len(twins) or 1)
    mine = by_reader[comm.rank] + by_twin[twins.index(comm.rank) if twins else 0]
    others = {id(fragment) for fragment in sendable.values()} - set(map(id, mine))
    source.fill([fragment for fragment in fragments if id(fragment) not in others], rank)
    _synchronize(fragments)
    comm.barrier()
    for reader, part in enumerate(by_reader):
        for fragment in part:
            dist.broadcast(_bytes(fragment), reader)
    if twins:
        _pass_round(comm, twins, by_twin)


def _synchronize(fragments: list[Fragment]) -> None:
    """Reads land from other threads, which are not in the caller's stream."""
    for device in {f.data.device for f in fragments if not f.data.is_cpu}:
        torch.accelerator.synchronize(device)


def _sendable(comm: RankGroup, source: Source, fragments: list[Fragment]) -> dict[Key, Fragment]:
    device, counts = comm.device, Counter(fragment.key for fragment in fragments)
    return {
        f.key: f
        for f in sorted(fragments, key=lambda f: f.key)
        if comm.size > 1 and counts[f.key] == 1 and f.key not in source.varies
        if f.data.nbytes >= _WORTH_SENDING and f.data.device == device and f.data.is_contiguous()
    }


def _wanted_by_all(comm: RankGroup, source: Source, sendable: dict[Key, Fragment]) -> dict[Key, None]:
    whole = [(*k, str(f.data.dtype)) for k, f in sendable.items() if f.box.size == source.catalog.tensors[k].shape]
    # Only what rank 0 wants can be wanted by all, so the others answer with a byte for each of those.
    first, mine = comm.broadcast(whole), set(whole)
    answers = comm.distinct(bytes(entry in mine for entry in first))[0]
    return {Key(*entry[:2]): None for entry, *wanted in zip(first, *answers) if all(wanted)}


def _twins(comm: RankGroup, wanted: list[Fragment]) -> list[int]:
    """The ranks that want just what this one does, as HSDP's replicas do. Empty if no rank has a twin."""
    listed = repr([(f.key, f.box, f.data.dtype) for f in wanted] or comm.rank)
    digests = comm.all_gather(xxhash.xxh3_128_digest(listed.encode()))
    return [n for n, digest in enumerate(digests) if digest == digests[comm.rank] and len(set(digests)) < comm.size]


def _dealt(fragments: list[Fragment], hands: int) -> list[list[Fragment]]:
    dealt: list[list[Fragment]] = [[] for _ in range(hands)]
    loads = [0] * hands
    for fragment in sorted(fragments, key=lambda fragment: -fragment.data.nbytes):
        lightest = loads.index(min(loads))
        dealt[lightest].append(fragment)
        loads[lightest] += fragment.data.nbytes
    return dealt


def _pass_round(comm: RankGroup, twins: list[int], parts: list[list[Fragment]]) -> None:
    """A ring needs no new process group, and only two connections a rank."""
    # NCCL needs all ranks in a group's first call.
    dist.all_reduce(torch.zeros(1, device=comm.device))
    me, count = twins.index(comm.rank), len(twins)
    for turn in range(count - 1):
        moves = [dist.P2POp(dist.isend, _bytes(f), twins[(me + 1) % count]) for f in parts[me - turn]]
        moves += [dist.P2POp(dist.irecv, _bytes(f), twins[me - 1]) for f in parts[me - turn - 1]]
        for move in dist.batch_isend_irecv(moves) if moves else ():
            move.wait()


def _bytes(fragment: Fragment) -> torch.Tensor:
    return fragment.data.view(-1).view(torch.uint8)
