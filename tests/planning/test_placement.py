"""Where peer copies go, for seeded random clusters."""

import random
from collections import Counter
from itertools import combinations

from unified_ckpt.planning.placement import place_copies


def cluster(sizes, shuffle=None):
    """The node of each rank, and the ranks of each node."""
    node_of = [node for node, size in enumerate(sizes) for _ in range(size)]
    if shuffle:
        shuffle(node_of)
    return node_of, tuple(tuple(r for r, at in enumerate(node_of) if at == node) for node in range(len(sizes)))


def test_each_copy_is_on_a_node_of_its_own_and_a_nodes_ranks_share_the_receiving():
    for seed in range(200):
        dice = random.Random(seed)
        node_of, nodes = cluster([dice.randint(1, 8) for _ in range(dice.randint(1, 7))], dice.shuffle)
        copies = dice.randrange(len(nodes))
        placed = place_copies(nodes, copies)
        for rank, node in enumerate(node_of):
            assert len(placed[rank]) == copies
            assert len({node, *(node_of[receiver] for receiver in placed[rank])}) == copies + 1
        received = Counter(receiver for receivers in placed.values() for receiver in receivers)
        for ranks in nodes:
            assert max(received[rank] for rank in ranks) - min(received[rank] for rank in ranks) <= 1


def test_on_equal_nodes_all_ranks_receive_alike_and_only_neighbours_share_a_fate():
    node_of, nodes = cluster([4] * 8)
    for copies in (1, 2, 3):
        placed = place_copies(nodes, copies)
        assert Counter(sum(placed.values(), [])) == dict.fromkeys(range(32), copies)  # noqa: RUF017
        holders = [{node_of[rank] for rank in (owner, *receivers)} for owner, receivers in placed.items()]
        assert sum(set(lost) in holders for lost in combinations(range(8), copies + 1)) == 8


def test_a_small_node_does_not_get_all_of_a_large_neighbours_files():
    node_of, nodes = cluster([8, 8, 1])
    held = Counter(node_of[receiver] for (receiver,) in place_copies(nodes, 1).values())
    assert sorted(held.values()) == [5, 6, 6]
