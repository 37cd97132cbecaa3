"""gloo connections between pairs of ranks, for bytes that travel on the host while training goes on."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt.errors import RankError


class PairLinks:
    """This rank's connections to a few others. They share no socket or thread with training's groups.

    A group of all ranks would open a connection for every two of them.

    Args:
        name: New, and the same on all ranks.
        rank: This rank.
    """

    def __init__(self, name: str, rank: int) -> None:
        self.name, self.rank = name, rank
        self._groups: dict[int, Any] = {}

    def connect(self, peers: Iterable[int], timeout: float) -> None:
        """Each of those ranks must name this one too. Connections that exist are kept."""
        pairs = {peer: f"{min(peer, self.rank)}-{max(peer, self.rank)}" for peer in set(peers) - self._groups.keys()}
        # One order on all ranks cannot deadlock. In rank order, each pair of a ring would wait for the one before.
        for peer in sorted(pairs, key=lambda peer: xxhash.xxh3_64_digest(pairs[peer].encode())):
            prefix = f"unified_ckpt/pairs/{self.name}/{pairs[peer]}"
            store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
            try:
                self._groups[peer] = dist.ProcessGroupGloo(store, int(self.rank > peer), 2, timedelta(seconds=timeout))
            except RuntimeError as error:
                raise RankError(
                    f"Could not connect rank {self.rank} to rank {peer} over gloo: {error}\n"
                    "Set GLOO_SOCKET_IFNAME to the network interface on which the nodes reach each other."
                ) from error

    def send(self, data: torch.Tensor, peer: int, timeout: float) -> None:
        """Return once `data` has left. It leaves only when the peer is in `receive`."""
        self._move("send", data, peer, timeout)

    def receive(self, into: torch.Tensor, peer: int, timeout: float) -> None:
        self._move("recv", into, peer, timeout)

    def _move(self, verb: str, tensor: torch.Tensor, peer: int, timeout: float) -> None:
        try:
            getattr(self._groups[peer], verb)([tensor], int(peer > self.rank), 0).wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            raise RankError(
                f"Rank {self.rank} lost its connection to rank {peer}, which has probably died: {error}"
            ) from error
