"""The stand-in refuses what a GPU refuses. Otherwise the tests that pass on it would show nothing."""

import faulthandler
import os

import pytest
import torch
import torch.distributed as dist

from tests.support import standin
from tests.support.gpus import device, needs_standin
from tests.support.ranks import run_ranks

pytestmark = needs_standin


def test_the_host_and_the_devices_are_kept_apart():
    def work():
        ones = torch.ones(2, device=device())
        with pytest.raises(TypeError, match="cuda:0"):
            ones.numpy()
        for other in ["cpu", *(f"cuda:{index}" for index in range(1, torch.cuda.device_count()))]:
            with pytest.raises(RuntimeError, match="same device"):
                ones + torch.ones(2, device=other)
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(2))

    run_ranks(1, work)


def test_a_forked_child_dies_if_it_frees_a_pinned_buffer():
    def work():
        pinned = torch.empty(2, pin_memory=True).copy_(torch.ones(2, device=device()), non_blocking=True)
        torch.cuda.synchronize()
        if (child := os.fork()) == 0:
            faulthandler.disable()
            del pinned
            os._exit(0)
        return os.waitpid(child, 0)[1]

    assert run_ranks(1, work) != [0]


def test_an_all_to_all_connects_every_pair_and_a_broadcast_none():
    def work():
        values = torch.ones(3, device=device())
        dist.broadcast(values, 0)
        after_broadcast = len(standin.connections())
        dist.all_to_all_single(torch.empty_like(values), values)
        return after_broadcast, len(standin.connections())

    assert run_ranks(3, work) == [(1, 3)] * 3
