"""A snapshot ends, with the right bytes or with an error, whatever happens to the threads around it."""

import itertools
import os
import sys
import threading
import time
from contextlib import closing

import pytest
import torch

from tests.support.ranks import run_ranks
from unified_ckpt import JobStateError
from unified_ckpt.format.safetensors import Computed
from unified_ckpt.saving import pool, snapshot
from unified_ckpt.saving.snapshot import Snapshot

SIZE = 64


@pytest.fixture(autouse=True)
def one_tensor_a_buffer(monkeypatch):
    monkeypatch.setattr(pool, "BUFFER_BYTES", SIZE)


def tensors(*values):
    return [(str(value), torch.full((SIZE,), value, dtype=torch.uint8)) for value in values]


class Writer(threading.Thread):
    """Its `outcome` is each tensor's distinct bytes, or the error."""

    def __init__(self, snapshot):
        super().__init__(daemon=True)
        self.snapshot, self.outcome = snapshot, None

    def run(self):
        try:
            with closing(self.snapshot):
                self.outcome = [set(b"".join(map(bytes, entry.chunks))) for _, entry in self.snapshot.entries]
        except Exception as error:
            self.outcome = error


def interrupt_at(number):
    """A trace function that raises Ctrl-C before the snapshot's line of this number, counted as they run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename == snapshot.__file__:
            if event == "line" and next(lines) == number:
                raise KeyboardInterrupt
            return trace

    return trace


def test_ctrl_c_at_any_line_leaves_no_thread_waiting_and_no_wrong_bytes():
    def work():
        outcomes = set()
        for line in range(12):
            now, later = tensors(1, 2, 3, 4), tensors(5)
            taken = Snapshot(now, later, 2 * SIZE, pool.StagingPool())
            writer = Writer(taken)
            sys.settrace(interrupt_at(line))
            try:
                taken.take(lambda writer=writer: (writer.start(), time.sleep(0)))
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            taken.wait_until_copied()
            for _, tensor in (*now, *later):
                tensor.data.zero_()
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join(30)
                assert not thread.is_alive(), (line, thread.name)
            assert writer.outcome in (None, [{1}, {2}, {3}, {4}, {5}]) or type(writer.outcome) is JobStateError
            outcomes.add(type(writer.outcome))
        return outcomes

    # Whether an interrupt finds the copying done is up to the scheduler. The next test makes sure that it is not.
    assert type(None) in run_ranks(1, work)[0]


def test_ctrl_c_before_the_copying_is_done_fails_the_writer():
    def interrupted():
        raise KeyboardInterrupt

    taken = Snapshot(tensors(1, 2, 3, 4), tensors(5), 2 * SIZE, pool.StagingPool())
    with pytest.raises(KeyboardInterrupt):
        taken.take(interrupted)
    (writer := Writer(taken)).run()
    assert type(writer.outcome) is JobStateError


def test_a_writer_that_cannot_start_ends_the_copying():
    def refuse():
        raise RuntimeError("can't start new thread")

    taken = Snapshot(tensors(1, 2, 3), tensors(4), 2 * SIZE, pool.StagingPool())
    with pytest.raises(RuntimeError, match="new thread"), closing(taken):
        taken.take(refuse)
    assert "unified_ckpt-copy" not in [thread.name for thread in threading.enumerate()]


def test_a_writer_that_gives_up_frees_the_caller_and_the_buffers():
    staging = pool.StagingPool()
    taken = Snapshot(tensors(1, 2, 3, 4), tensors(5), 2 * SIZE, staging)

    def write_one_chunk():
        with closing(taken):
            next(taken.entries[0][1].chunks)

    writer = threading.Thread(target=write_one_chunk)
    taken.take(writer.start)
    writer.join()
    assert set(staging.borrow(pinned=False).tolist()) <= {1, 2}


def test_an_error_while_copying_reaches_the_writer():
    class Failing(Computed):
        def copy_range(self, start, into, non_blocking):
            raise MemoryError("no room to encode")

    taken = Snapshot([*tensors(1), ("failing", Failing((SIZE,), torch.uint8, []))], [], 0, pool.StagingPool())
    writer = Writer(taken)
    taken.take(writer.start)
    writer.join()
    assert type(writer.outcome) is MemoryError


def test_two_snapshots_of_one_pool_keep_their_own_bytes():
    staging = pool.StagingPool()
    for _ in range(2):
        writers = [Writer(Snapshot(tensors(n, n + 1), [], 2 * SIZE, staging)) for n in (1, 3)]
        for writer in writers:
            writer.snapshot.take()
        for writer in writers:
            writer.run()
        assert [writer.outcome for writer in writers] == [[{1}, {2}], [{3}, {4}]]


def test_a_forked_child_borrows_none_of_its_parents_buffers():
    staging = pool.StagingPool()
    staging.give_back([buffer := staging.borrow(pinned=False)])
    if (child := os.fork()) == 0:
        os._exit(staging.borrow(pinned=False) is buffer)
    assert os.waitpid(child, 0)[1] == 0 and staging.borrow(pinned=False) is buffer
