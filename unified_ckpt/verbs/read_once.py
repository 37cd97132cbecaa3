"""Filling fragments such that a tensor which every rank wants whole is read by one, and sent to the rest."""

from __future__ import annotations

import socket
from collections import Counter

import torch
import torch.distributed as dist

from unified_ckpt.comm import Team
from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.source import Source

_WORTH_SENDING = 1 << 20


def fill(team: Team, source: Source, fragments: list[Fragment], rank: int | None) -> None:
    shared = _wanted_by_all(team, source, fragments)
    load, readers = [0] * team.size, {}
    for key in sorted(shared, key=lambda key: (-shared[key].nbytes, key)):
        readers[key] = load.index(min(load))
        load[readers[key]] += shared[key].nbytes
    source.fill([f for f in fragments if readers.get(f.key, team.rank) == team.rank], rank)
    team.barrier()
    for key, reader in readers.items():
        dist.broadcast(shared[key].view(-1).view(torch.uint8), reader)


def _wanted_by_all(team: Team, source: Source, fragments: list[Fragment]) -> dict[Key, torch.Tensor]:
    device = team.device
    # On one host, the page cache hands out a local file faster than gloo can.
    cached = device.type == "cpu" and "://" not in source.path and len(team.distinct(socket.gethostname())[0]) == 1
    if team.size == 1 or cached:
        return {}
    counts = Counter(fragment.key for fragment in fragments)
    whole = {
        (*f.key, str(f.data.dtype)): f.data
        for f in fragments
        if counts[f.key] == 1 and f.key not in source.varies and f.box.size == source.catalog.tensors[f.key].shape
        if f.data.nbytes >= _WORTH_SENDING and f.data.device == device and f.data.is_contiguous()
    }
    first, *others = team.distinct(sorted(whole))[0]
    return {Key(*entry[:2]): whole[entry] for entry in set(first).intersection(*others)}
