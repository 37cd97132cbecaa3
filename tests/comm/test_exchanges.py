"""A save takes few exchanges, and guessing their results never changes what is saved."""

import os
import signal
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout
from tests.support.faults import (
    MANIFEST,
    advance,
    everyones,
    resumed_step,
    save_steps,
    scheduled_engine,
    watched_calls,
    whole_state,
)
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, run_ranks
from unified_ckpt import OptionError, RankError
from unified_ckpt.comm import RankGroup, guessing
from unified_ckpt.comm.messages import Messenger


@contextmanager
def counted_exchanges():
    with mock.patch.object(Messenger, "exchange", autospec=True, side_effect=Messenger.exchange) as exchange:
        yield exchange


@pytest.mark.slow
def test_a_later_save_takes_four_exchanges_and_follows_a_change_on_one_rank(tmp_path):
    def work():
        engine, other = scheduled_engine(Layout(3, 3, "bf16"), 1), scheduled_engine(Layout(3, 3, "bf16"), 2)
        save_steps(engine, tmp_path, 1, keep_last=2)
        with counted_exchanges() as exchanges:
            for _ in range(2):
                step = advance(engine)
                engine.save_unified(tmp_path, client_state={"step": step}, keep_last=2)
        assert resumed_step(other, tmp_path, {3: whole_state(engine)}) == 3
        assert sorted(path.name for path in tmp_path.glob("global_step*")) == ["global_step2", "global_step3"]
        if dist.get_rank() == 1:
            max(engine.module.parameters(), key=lambda param: param.ds_numel).ds_tensor.data[0] += 1
        engine.save_unified(tmp_path, "edited")
        other.load_unified(tmp_path)
        assert_same_state(engine_state(other), engine_state(engine))
        for ours, theirs in zip(engine.module.parameters(), other.module.parameters()):
            assert torch.equal(ours.ds_tensor[:1], theirs.ds_tensor[:1])
        return exchanges.call_count

    assert run_ranks(3, work) == [2 * 4] * 3


@pytest.mark.slow
def test_guessed_work_gives_what_real_exchanges_give():
    def total(values):
        if None in values:
            raise OptionError("no value")
        return sum(values)

    def job(comm, first, second, fresh):
        a = comm.reduce(first, total)
        b = comm.reduce(second, total) if a else 0
        # With a guess for `a`, a rank whose own value has grown fails here.
        assert a >= first
        return a, b, comm.unguessed.reduce(fresh, total)

    def work():
        comm, memory, rank = RankGroup(20), guessing.Memory(), dist.get_rank()

        def run(*columns):
            with comm.operation("work"), counted_exchanges() as exchanges:
                result = guessing.guessed(comm, memory, lambda comm: job(comm, *(c[rank] for c in columns)))
                return result, exchanges.call_count

        assert run((1, 1), (2, 2), (0, 1)) == ((2, 4, 1), 4)
        assert run((2, 0), (1, 3), (5, 5)) == ((2, 4, 10), 1)
        for first in [(1, 9), (50, 1), (0, 0), (1, 1)]:
            assert run(first, (1, 2), (0, 0))[0] == (sum(first), 3 * any(first), 0)
        if rank == 1:
            memory.token = ""
        assert run((1, 1), (1, 2), (0, 0)) == ((2, 3, 0), 4)
        assert error_of(run, (1, 1), (1, None), (0, 0))[0] is OptionError
        assert run((1, 1), (1, 2), (0, 0)) == ((2, 3, 0), 1)

    run_ranks(2, work)


@pytest.mark.slow
def test_a_rank_that_misses_the_commit_deletes_nothing(tmp_path, monkeypatch):
    """Rank 1 gives up on a slow rank 0, and later sleeps through its answer. Rank 0 commits both times."""
    monkeypatch.setattr("unified_ckpt.comm.messages._GRACE_SECONDS", 0.1)

    def work():
        engine, pids = scheduled_engine(Layout(2, 2), 1), everyones(os.getpid())
        advance(engine)

        def until_rank_1_gives_up():
            while not (tmp_path / "given up").exists():
                time.sleep(0.01)

        for tag, stall in [("slow", until_rank_1_gives_up), ("asleep", lambda: os.kill(pids[1], signal.SIGSTOP))]:

            def before(name, path, stall=stall):
                if name == "replace" and path.endswith(MANIFEST):
                    stall()

            dist.barrier()
            with watched_calls(tmp_path, before):
                assert error_of(engine.save_unified, tmp_path, tag, timeout=4)[0] is RankError
            (tmp_path / "given up").touch()
            os.kill(pids[1], signal.SIGCONT)
        dist.barrier()

    run_ranks(2, work)
    for tag in ("slow", "asleep"):
        unified_ckpt.open(tmp_path / tag).verify()
