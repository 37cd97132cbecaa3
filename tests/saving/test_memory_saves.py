"""Saves to /dev/shm write over the memory of expired saves, and of no others."""

import errno
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout
from tests.support.faults import (
    advance,
    data_file,
    names_in,
    on_nodes,
    resumed_step,
    save_steps,
    scheduled_engine,
    whole_state,
)
from tests.support.ranks import error_of, run_ranks
from tests.support.stock import command, report
from unified_ckpt import JobStateError, StorageError
from unified_ckpt.saving import unbuffered
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.storage import memory


@pytest.fixture
def shm(monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_BYTES", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def inodes(save):
    return {path.stat().st_ino for path in Path(save).glob("unified-*/rank-*")}


def spares(run):
    return list(Path(run).glob("_unified_spare-*"))


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(100, 100)


def assert_holds(path, seed):
    assert torch.equal(unified_ckpt.open(path).weights["weight"], model(seed).weight)


def slow_writer():
    """The writer of a background save reads no tensor until the result is set."""
    go, write = threading.Event(), memory.MappedSink.write
    memory.MappedSink.write = lambda sink, data: go.wait(60) and write(sink, data)
    return go


@pytest.mark.parametrize("layout, large", [(Layout(2, 2, "bf16"), False), (Layout(2, 3), True)], ids=str)
@pytest.mark.slow
def test_two_saves_take_turns_in_the_same_memory_with_no_snapshot(shm, monkeypatch, layout, large):
    monkeypatch.setattr(StagingPool, "borrow", None)
    if large:  # what may change at once is then not set aside, and the call waits for the writer
        monkeypatch.setattr(unbuffered, "CHUNK_BYTES", 0)

    def work():
        engine, other, used = scheduled_engine(layout, 1), scheduled_engine(layout, 2), []
        advance(engine)
        for turn, padding in enumerate([0, 0, 10, 100_000, 0, 0]):
            step, state = engine.global_steps, whole_state(engine)
            client_state = {"step": step, "padding": "x" * padding}
            saved = engine.save_unified("run", None, client_state, keep_last=1, peer_copies=1, async_save=turn != 4)
            advance(engine)
            used.append(inodes(saved.wait().path))
            assert resumed_step(other, "run", {step: state}) == step
        assert used == used[:2] * 3 and len(used[0] | used[1]) == len(spares("run")) == 4
        return {step: state}

    states = on_nodes(shm, "ab", work)[0]
    assert on_nodes(shm, "b", lambda: resumed_step(scheduled_engine(Layout(1, 2, layout.precision), 3), "run", states))


@pytest.mark.slow
def test_a_step_waits_for_the_writer_and_an_edit_by_hand_fails_the_save(shm):
    def work():
        engine = scheduled_engine(Layout(1, 2, "bf16"), 1)
        states, go = {advance(engine): whole_state(engine)}, slow_writer()
        saved = engine.save_unified(shm, None, {"step": 1}, keep_last=1, async_save=True)
        threading.Timer(0.5, go.set).start()
        advance(engine)
        assert go.is_set() and saved.wait()
        go.clear()
        saved = engine.save_unified(shm, keep_last=1, async_save=True)
        next(iter(engine.basic_optimizer.state.values()))["exp_avg"].zero_()
        go.set()
        kind, message = error_of(saved.wait)
        assert kind is JobStateError and "changed outside an optimizer step" in message
        assert resumed_step(engine, shm, states) == 1

    run_ranks(1, work)


@pytest.mark.slow
def test_a_kill_while_writing_over_an_expired_save_leaves_the_last_and_the_next_job_frees_the_memory(shm):
    def killed():
        engine, write = scheduled_engine(Layout(2, 2), 1), memory.MappedSink.write
        torch.save(save_steps(engine, shm / "run", 3, keep_last=1), shm / f"states{dist.get_rank()}")
        dist.barrier()

        def dying(sink, data):
            write(sink, data)
            if sink._written > len(sink._file.memory) // 2:
                os.kill(os.getpid(), signal.SIGKILL)

        memory.MappedSink.write = dying
        save_steps(engine, shm / "run", 1, keep_last=1, async_save=True)

    def restarted():
        engine = scheduled_engine(Layout(1, 2), 2)
        assert resumed_step(engine, shm / "run", torch.load(shm / "states0")) == 3
        save_steps(engine, shm / "run", 1, keep_last=1)
        assert [path.stat().st_ino for path in spares(shm / "run")] == [*inodes(shm / "run/global_step4")]

    assert run_ranks(2, killed, may_die=5) == [None, None] and len(spares(shm / "run")) == 4
    run_ranks(1, restarted)


def test_files_that_anything_else_still_names_are_not_written_over(shm):
    def work():
        unified_ckpt.save(shm / "run/pinned", model(0), keep_last=1, pin=True)
        for seed in range(1, 7):
            unified_ckpt.save(shm / f"run/{seed}", model(seed), keep_last=1)
            if seed == 1:
                shutil.copytree(shm / "run/1", shm / "linked", copy_function=os.link)
            if seed == 2:
                os.rename(shm / "run/2", shm / "moved")
            if seed == 4:
                for spare in spares(shm / "run"):
                    spare.unlink()
        for path, seed in {"run/pinned": 0, "linked": 1, "moved": 2, "run/6": 6}.items():
            assert_holds(shm / path, seed)

    run_ranks(1, work)


@pytest.mark.slow
def test_a_full_mount_is_an_error_and_not_a_signal(shm):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def work():
        unified_ckpt.save(shm / "1", model(1), keep_last=1)
        os.posix_fallocate, allocate = full, os.posix_fallocate
        kind, message = error_of(unified_ckpt.save(shm / "2", model(2), keep_last=1, async_save=True).wait)
        assert kind is StorageError and "No space left" in message
        assert len(spares(shm)) == 1 and not (shm / "2").exists()
        os.posix_fallocate = allocate
        unified_ckpt.save(shm / "3", model(3), keep_last=1)
        assert_holds(shm / "3", 3)

    run_ranks(1, work)


def test_the_spare_memory_goes_when_its_process_ends_and_not_when_a_child_does(shm):
    def run_to_its_end(work):
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join(60)
        assert process.exitcode == 0

    def job():
        for seed in (1, 2):
            unified_ckpt.save(shm / str(seed), model(seed), keep_last=1)
        run_to_its_end(lambda: None)
        assert len(spares(shm)) == 2
        unified_ckpt.save(shm / "3", model(3), keep_last=1, async_save=True)

    run_to_its_end(job)
    assert names_in(shm) == ["3"] and data_file(shm / "3", 0).stat().st_nlink == 1
    assert_holds(shm / "3", 3)


def test_clean_frees_the_spare_memory_of_a_killed_job_and_not_of_a_live_one(shm):
    def job():
        for seed in (1, 2):
            unified_ckpt.save(shm / str(seed), model(seed), keep_last=1)
        assert report("clean", shm, "--yes")["leftovers"] == [] and len(spares(shm)) == 2

    run_ranks(1, job)  # ends without its exit hooks
    size = data_file(shm / "2", 0).stat().st_size
    assert "_unified_spare-" in command("clean", shm) and len(spares(shm)) == 2
    removed = report("clean", shm, "--yes")["leftovers"]
    # The other is a second name of the save that is kept.
    assert sorted((item["bytes"], item["removed"]) for item in removed) == [(0, True), (size, True)]
    assert names_in(shm) == ["2"]
    assert_holds(shm / "2", 2)
