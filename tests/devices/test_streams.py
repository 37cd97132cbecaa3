"""A snapshot keeps its order with the job's streams, and the stand-in notices each wait that is taken out."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from tests.support.gpus import device, needs_gpus, needs_standin
from tests.support.ranks import run_ranks
from unified_ckpt.saving.pool import BUFFER_BYTES, StagingPool
from unified_ckpt.saving.snapshot import Snapshot

pytestmark = needs_gpus


def holds_only(snapshot, value):
    ((_, entry),) = snapshot.entries
    return all(torch.frombuffer(chunk, dtype=torch.uint8).eq(value).all() for chunk in entry.chunks)


def copies_are_in_order(pool):
    tensor = torch.zeros(3 * BUFFER_BYTES, dtype=torch.uint8, device=device())
    torch.cuda._sleep(10**9)
    tensor.fill_(1)
    with closing(Snapshot([("tensor", tensor)], [], tensor.nbytes, pool)) as snapshot:
        snapshot.take()
        tensor.fill_(2)
        torch.cuda.current_stream().synchronize()
        copied_between_the_fills = holds_only(snapshot, 1)
    with closing(Snapshot([], [("tensor", tensor)], 0, pool)) as snapshot:
        snapshot.take()
        read_after_the_copies = holds_only(snapshot, 2)
    return copied_between_the_fills and read_after_the_copies


def test_a_snapshot_follows_queued_kernels_and_precedes_later_ones():
    assert run_ranks(1, lambda: copies_are_in_order(StagingPool())) == [True]


@needs_standin
@pytest.mark.parametrize("wait", ["wait_stream", "synchronize", "record_event"])
def test_that_test_fails_without_any_one_of_the_waits(wait):
    def skipped(*_):
        return SimpleNamespace(synchronize=lambda: None)

    def work():
        pool = StagingPool()
        stream = type("Careless", (torch.Stream,), {wait: skipped})(device())
        pool.stream = lambda device: stream
        return copies_are_in_order(pool)

    assert run_ranks(1, work) == [False]
