"""Moving device tensors over the process groups that a job trains on, and over no others.

NCCL makes a communicator at a group's first collective, and connects an algorithm or a pair of ranks at its first
use. Each takes device memory for good, out of torch's sight. `reduce` and `broadcast` always use the ring, which
training's own broadcasts and all-gathers connect, so they are the only collectives here. A group on which training
only all-reduces, such as HSDP's replicas, may have used its tree alone: there they add the ring's two neighbours.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

# A process group, as the ranks that are in it.
Members = tuple[int, ...]


class Hop(NamedTuple):
    """One collective of a route."""

    members: Members
    # The member that is nearest to the route's root.
    root: int


def plan_hops(groups: Sequence[Members], root: int, ranks: Collection[int]) -> list[Hop] | None:
    """Broadcasts that take a tensor from `root` to just these ranks, in order. None if the groups cannot."""
    wanted = set(ranks)
    usable = [members for members in groups if wanted.issuperset(members)]
    hops: list[Hop] = []
    reached = {root}
    while reached != wanted:
        senders = set(reached)
        for members in usable:
            if not senders.isdisjoint(members) and not reached.issuperset(members):
                hops.append(Hop(members, min(senders.intersection(members))))
                reached.update(members)
        if reached == senders:
            return None
    return hops


@dataclass
class Route:
    """This rank's hops on a way between one root and a set of ranks. All of those ranks make the same calls."""

    # Each hop's process group and root, from the route's root outwards.
    hops: list[tuple[dist.ProcessGroup, int]]

    def broadcast(self, tensor: torch.Tensor) -> None:
        for group, root in self.hops:
            dist.broadcast(tensor, root, group)

    def merge(self, window: torch.Tensor) -> None:
        """Give the root every rank's bytes. Each rank's window is zero but for its own, and is undefined after."""
        for group, root in reversed(self.hops):
            # Unlike a sum, the maximum is right even if a rank's bytes arrive by two ways.
            dist.reduce(window, root, dist.ReduceOp.MAX, group)


@dataclass
class DeviceLinks:
    """The process groups of a job that run on its accelerators. There are none in a CPU job."""

    # Where this rank's tensors must be to travel on them.
    device: torch.device
    # Every rank's groups, in one order on all ranks.
    groups: Sequence[Members]
    # Those that this rank is in.
    mine: Mapping[Members, dist.ProcessGroup]

    def route(self, root: int, ranks: Collection[int]) -> Route | None:
        hops = plan_hops(self.groups, root, ranks)
        if hops is None:
            return None
        return Route([(self.mine[hop.members], hop.root) for hop in hops if hop.members in self.mine])
