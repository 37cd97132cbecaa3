"""Which ranks keep the copies of each rank's file."""

from __future__ import annotations

import math
from functools import lru_cache


@lru_cache(maxsize=1)  # every save asks again
def place_copies(nodes: tuple[tuple[int, ...], ...], copies: int) -> dict[int, list[int]]:
    """For each rank, the ranks that receive its file. They are on different nodes, and none is on its own.

    The nodes form a ring, and a file goes to the next one that does not have its share yet. So with one copy and
    equal nodes, only the loss of two neighbours loses a file. Scattered copies would be lost with any two nodes.

    Args:
        nodes: The ranks of each node.
        copies: How many to make of each file. Less than the number of nodes.
    """
    home = {rank: node for node, ranks in enumerate(nodes) for rank in ranks}
    holders = {rank: [node] for rank, node in home.items()}
    receivers: dict[int, list[int]] = {rank: [] for rank in home}
    held = [0] * len(nodes)
    for copy in range(1, copies + 1):
        share = copy * math.ceil(len(home) / len(nodes))
        for rank, own in home.items():
            ring = (node % len(nodes) for node in range(own + 1, own + len(nodes)))
            others = [node for node in ring if node not in holders[rank]]
            node = next((node for node in others if held[node] < share), None)
            if node is None:
                node = min(others, key=held.__getitem__)
            holders[rank].append(node)
            receivers[rank].append(nodes[node][held[node] % len(nodes[node])])
            held[node] += 1
    return receivers
