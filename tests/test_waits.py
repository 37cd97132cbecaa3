"""No rank waits for ever, and none gives up on a slow one too soon."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout
from tests.support.faults import advance, resumed_step, save_steps, scheduled_engine, watched_calls
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import OptionError, RankError
from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.messages import _own_session


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("unified_ckpt.comm.messages._GRACE_SECONDS", 0.5)


@pytest.mark.parametrize("caller", [0, 1])
def test_a_save_on_one_rank_alone_says_that_all_must_call_and_the_job_goes_on(tmp_path, caller):
    def work():
        engine = scheduled_engine(Layout(2, 2), 1)
        with logged() as warnings, mock.patch("unified_ckpt.comm.messages._QUIET_SECONDS", 0.1):
            error = error_of(engine.save_unified, tmp_path, timeout=0.3) if dist.get_rank() == caller else None
        assert any("Still waiting for rank 1" in warning for warning in warnings) == (dist.get_rank() == caller == 0)
        assert resumed_step(engine, tmp_path, save_steps(engine, tmp_path, 1)) == 1
        return error

    kind, message = run_ranks(2, work)[caller]
    assert kind is RankError and f"rank {1 - caller} of 2" in message and "All ranks must make this call" in message


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_while_writing_is_named(tmp_path, victim, monkeypatch):
    # Where rank 0 lives, its verdict ends the grace early.
    monkeypatch.setattr("unified_ckpt.comm.messages._GRACE_SECONDS", 5)

    def die(name, path):
        if name == "fsync" and "unified-tmp" in path and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        engine = scheduled_engine(Layout(3, 2), 1)
        states = save_steps(engine, tmp_path, 1)
        advance(engine)
        dist.barrier()
        with watched_calls(tmp_path, die):
            return states, error_of(engine.save_unified, tmp_path, "global_step1", timeout=2)

    results = run_ranks(3, work, may_die=60)
    assert results.pop(victim) is None
    assert all(kind is RankError and f"rank {victim} " in message for _, (kind, message) in results)
    assert run_ranks(1, lambda: resumed_step(scheduled_engine(Layout(1, 2), 2), tmp_path, results[0][0])) == [1]


@pytest.mark.parametrize("slow_rank, slow_file", [(1, "unified-"), (0, "global_step1/.")])
def test_a_slow_writer_does_not_trip_the_process_groups_timeout(tmp_path, slow_rank, slow_file):
    def work():
        engine, pauses = scheduled_engine(Layout(2, 3), 1), [4]

        def dawdle(name, path):
            if name == "pwrite" and slow_file in path and dist.get_rank() == slow_rank and pauses:
                time.sleep(pauses.pop())

        advance(engine)
        for group in dist.distributed_c10d._world.pg_map:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
        with watched_calls(tmp_path, dawdle):
            engine.save_unified(tmp_path, gather_optimizer=True)
        dist.barrier()
        return len(pauses)

    assert run_ranks(2, work)[slow_rank] == 0
    assert unified_ckpt.open(tmp_path).step == 1


def test_one_ranks_error_is_raised_on_all_with_its_cause():
    def fail_on_the_last(error):
        comm = RankGroup(20)
        with comm.operation("work"):
            if comm.rank == 2:
                raise error
            comm.all_gather(1)

    def work():
        return [error_of(fail_on_the_last, error) for error in (KeyError("x"), OptionError("bad"))]

    expected = [(RankError, "KeyError: 'x'\n(on rank 2 of 3)"), (OptionError, "bad\n(on rank 2 of 3)")]
    assert run_ranks(3, work) == [expected] * 3


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    def work():
        engine = scheduled_engine(Layout(2, 2), 1)
        mixed = error_of(engine.load_unified if dist.get_rank() else engine.save_unified, tmp_path)
        return mixed, error_of(engine.save_unified, tmp_path, f"rank{dist.get_rank()}")

    first, second = run_ranks(2, work)
    assert first == second and "out of step" in first[0][1] and "same tag" in first[1][1]
    assert not os.listdir(tmp_path)


def test_messages_that_a_dead_job_left_in_the_store_are_ignored():
    """torchrun keeps its store when it restarts the ranks."""

    def work():
        comm = RankGroup(20)
        with comm.operation("work"):
            comm.barrier()
        if comm.rank == 1:
            messenger = comm._messenger
            messenger._put(messenger._post_key(1), "post/1", ("work", 1, None, ["stale"], b"mark"))
            messenger._put("answer", "answer", (messenger._meeting, None, [["stale", "stale"]]))
            messenger.store.set("ready/1", "mark")
        for late in (1, 0):
            _own_session.cache_clear()
            dist.barrier()
            time.sleep(0.2 * (comm.rank == late))
            comm = RankGroup(20)
            with comm.operation("work"):
                yield comm.all_gather(comm.rank)

    assert run_ranks(2, lambda: list(work())) == [[[0, 1], [0, 1]]] * 2
