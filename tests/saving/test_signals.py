"""A signal during a save never hangs the job."""

import os
import signal
import threading

import pytest
import torch

import unified_ckpt
from tests.support.faults import watched_calls
from tests.support.ranks import error_of, run_ranks


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("call", ["scandir", "replace"])
def test_a_handler_that_saves_runs_on_all_ranks_after_the_save_in_progress(tmp_path, async_save, call):
    def work():
        model, sent, handled = torch.nn.Linear(64, 64), [], threading.Event()
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        signal.signal(signal.SIGTERM, lambda *_: unified_ckpt.save(tmp_path / "preempted", model) and handled.set())
        processes = [None] * 2
        torch.distributed.all_gather_object(processes, os.getpid())

        def send(name, path):
            if name == call and torch.distributed.get_rank() == 0 and not sent:
                sent.extend(os.kill(process, signal.SIGTERM) for process in processes)

        with watched_calls(tmp_path, send):
            unified_ckpt.save(tmp_path / "step", model, async_save=async_save).wait()
        return handled.wait(60)

    assert run_ranks(2, work, seconds=90) == [True, True]
    for name in ("step", "preempted"):
        unified_ckpt.open(tmp_path / name).verify()


def test_a_second_signal_goes_through_and_its_save_is_refused(tmp_path):
    def work():
        model, errors, sent = torch.nn.Linear(2, 2), [], []
        signal.signal(signal.SIGTERM, lambda *_: errors.append(error_of(unified_ckpt.save, tmp_path / "inner", model)))

        def send(name, path):
            if name == "replace" and len(sent) < 2:
                sent.append(signal.raise_signal(signal.SIGTERM))

        with watched_calls(tmp_path, send):
            unified_ckpt.save(tmp_path / "outer", model)
        return [kind for kind, _ in errors]

    assert run_ranks(1, work, seconds=60) == [[unified_ckpt.JobStateError]]
    unified_ckpt.open(tmp_path / "outer").verify()


def test_after_ctrl_c_in_a_blocking_save_the_next_one_clears_up(tmp_path):
    def interrupt(name, path):
        if name == "replace" and path.endswith(".safetensors"):
            raise KeyboardInterrupt

    def work():
        model = torch.nn.Linear(2, 2)
        with watched_calls(tmp_path, interrupt), pytest.raises(KeyboardInterrupt):
            unified_ckpt.save(tmp_path, model)
        unified_ckpt.save(tmp_path, model)

    run_ranks(1, work)
    assert len(list(tmp_path.glob("unified-*"))) == 1
