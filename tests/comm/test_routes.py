"""Routes over a job's own process groups, and the even split of work."""

import itertools
import random

import numpy as np
import pytest

from unified_ckpt.comm.routes import plan_hops
from unified_ckpt.planning.balance import balance


def mesh_groups(shape, generator):
    """The groups along each dimension of a device mesh whose ranks are in any order."""
    ranks = np.array(generator.sample(range(np.prod(shape)), np.prod(shape))).reshape(shape)
    lines = (np.moveaxis(ranks, dim, -1).reshape(-1, size) for dim, size in enumerate(shape))
    groups = [tuple(sorted(line.tolist())) for line in itertools.chain(*lines)]
    return generator.sample(groups, len(groups))


@pytest.mark.parametrize("shape", [(2,), (7,), (2, 2), (3, 4), (2, 3, 2), (3, 3, 3)], ids=str)
def test_a_route_spreads_to_all_ranks_and_backwards_collects_from_all(shape):
    generator, everyone = random.Random(0), set(range(np.prod(shape)))
    for root in everyone:
        hops = plan_hops(mesh_groups(shape, generator), root, everyone)
        reached = {root}
        for hop in hops:
            assert hop.root in reached and hop.root in hop.members
            reached.update(hop.members)
        assert reached == everyone
        held = {rank: {rank} for rank in everyone}
        for hop in reversed(hops):
            held[hop.root] = set().union(*(held[member] for member in hop.members))
        assert held[root] == everyone


def test_a_route_never_passes_through_a_rank_that_is_not_part_of_it():
    rows, columns = [(0, 1), (2, 3)], [(0, 2), (1, 3)]
    assert plan_hops(rows + columns, 3, [1, 3]) == [((1, 3), 3)]
    assert plan_hops(rows + columns, 0, [0, 3]) is None
    assert plan_hops(rows, 0, range(4)) is None


def test_balancing_keeps_every_item_and_evens_the_bins_to_within_one():
    generator = random.Random(0)
    for _ in range(200):
        sizes = [generator.randrange(100) for _ in range(generator.randrange(1, 30))]
        bins = balance(range(len(sizes)), generator.randrange(1, 9), sizes.__getitem__)
        assert sorted(itertools.chain(*bins)) == list(range(len(sizes)))
        loads = [sum(sizes[item] for item in items) for items in bins]
        assert max(loads) - min(loads) <= max(sizes)
