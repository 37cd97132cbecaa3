"""Trainer's saves to `local_dir` beside a bucket, under FSDP2, and when the job or the folder changes under them."""

import errno
import importlib
import os
import shutil
import tempfile
import threading
from collections import namedtuple
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests.integrations.trainer.test_fast_saves import SETTINGS, Script, crash, job, launch, steps_in
from tests.support.faults import on_nodes
from tests.support.oracle import assert_same_state
from tests.support.ranks import run_ranks
from tests.support.stock import opened_state
from tests.support.trainers import Samples, assert_same_run, fit, merged, run_trainer, trainer_state
from unified_ckpt.integrations.trainer import fast_saves
from unified_ckpt.manager import fast_room
from unified_ckpt.saving.background import OPTIONAL, Pending
from unified_ckpt.saving.host_memory import Room
from unified_ckpt.saving.snapshot import Snapshot

pytestmark = pytest.mark.slow
Point = make_dataclass("Point", ["x"])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_trainer(1, tmp_path_factory.mktemp("stock"), "plain", unified_checkpoint=False, **SETTINGS)


def hold_the_next_snapshot():
    """It copies no moments or masters until somebody waits for its save."""
    gate, copy_later, wait = threading.Event(), Snapshot._copy_later, Pending.wait

    def waiting(pending):
        if pending.lane == OPTIONAL and not pending.ends_within(0):
            gate.set()
        wait(pending)

    Snapshot._copy_later = lambda snapshot: gate.wait(100) and copy_later(snapshot)
    Pending.wait = waiting


def test_loading_the_best_model_does_not_reach_into_the_last_fast_save():
    class Deadline(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                self.state = trainer_state(self.trainer)
                control.should_training_stop = True

    def work():
        deadline = Deadline()

        def before(trainer):
            deadline.trainer = trainer
            trainer.add_callback(Script({5: hold_the_next_snapshot}, True))
            trainer.add_callback(deadline)

        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3}
        record = job(backend="zero2", bf16=True, before=before, trainer_keywords={"eval_dataset": Samples(4)}, **best)
        return deadline.state, record.extra

    state, counts = run_ranks(1, work)[0]
    assert counts["failed"] == 0
    assert_same_state(opened_state(next(Path().glob("fast/*/checkpoint-5"))), state, skip=["live/"])


def test_a_retry_in_the_same_process_resumes_the_fast_save_that_was_in_flight(unbroken, monkeypatch):
    monkeypatch.setattr(fast_saves, "_GRACE_SECONDS", 0)

    def work():
        script = Script({5: lambda: (hold_the_next_snapshot(), setattr(script, "waits", False)), 6: crash}, True)
        assert job(before=lambda trainer: trainer.add_callback(script)) is None
        return job()

    assert_same_run(run_ranks(1, work)[0], unbroken, after=5, tolerance=0)


@pytest.mark.parametrize("fault, cause", [("full", "Fast saves need"), ("broken", os.strerror(errno.EIO))])
def test_a_mount_that_fills_up_or_fails_in_mid_run_only_warns(unbroken, fault, cause):
    def work():
        disk_usage = shutil.disk_usage

        def faulty(path):
            if fault == "broken":
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return namedtuple("Usage", "total free")(10**9, 0)

        def mend():
            assert steps_in("fast/*") == [2]
            shutil.disk_usage = disk_usage

        return job({3: lambda: setattr(shutil, "disk_usage", faulty), 6: mend}, {"async_save": True})

    record = run_ranks(1, work)[0]
    assert record.extra == {"saved": 4, "skipped": 0, "failed": 3} and steps_in("out") == [3, 6, 8]
    assert any(cause in warning and "Training goes on" in warning for warning in record.warnings)
    assert_same_state(opened_state("out/checkpoint-3"), unbroken.states[3], skip=["live/"])


def test_a_diverged_run_makes_no_third_save_that_its_memory_cannot_hold():
    def work(folder):
        trainers = []

        def diverge():
            trainers[0].model.lm_head.weight.data[0, 0] = float("nan")
            fast_room.host_memory = lambda: Room(free=10**7, total=10**8)

        def before(trainer):
            trainers.append(trainer)
            trainer.add_callback(Script({3: diverge}, True))

        return job(options={"local_dir": folder}, before=before, max_steps=5, save_strategy="no")

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        record = run_ranks(1, work, folder)[0]
        assert sorted(path.name for path in Path(folder).glob("*/checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert any("of this node's memory" in warning for warning in record.warnings)


@pytest.mark.parametrize("lost", [False, True])
def test_beside_a_bucket_the_fast_save_is_taken_unless_it_is_lost(unbroken, s3_url, lost):
    importlib.import_module("s3fs")  # once, and not in each launch
    settings = {"options": {"remote_dir": s3_url, "save_model_weights": False}, "save_steps": 4}
    assert launch({6: crash}, **settings) is None
    if lost:
        shutil.rmtree("fast")
    assert_same_run(launch(**settings), unbroken, after=4 if lost else 5, tolerance=0)
    assert not os.listdir("fast") and not os.listdir("out")


def test_fsdp2_goes_on_from_the_last_step_after_losing_the_first_node(unbroken, tmp_path):
    def work(at):
        settings = {"folder": tmp_path / "out", "per_device_train_batch_size": 3, "seed_of_model": 1 if at else 2}
        return job(at, {"peer_copies": 1}, "fsdp2", **settings)

    assert on_nodes(tmp_path, "ab", work, {6: crash}) == [None, None]
    shutil.rmtree(tmp_path / "a")
    assert_same_run(merged(on_nodes(tmp_path, "cb", work, {})), unbroken, after=5)


def test_the_runs_folder_as_a_path_finds_the_fast_save(unbroken):
    assert launch({6: crash}) is None
    assert_same_run(launch(options={"auto_resume": None}, resume="out"), unbroken, after=5, tolerance=0)


def test_zero3_saves_its_final_model_although_the_variable_has_a_local_dir():
    def work():
        os.environ["UNIFIED_CHECKPOINT"] = '{"local_dir": "fast", "auto_resume": true}'
        return fit("out", "zero3", max_steps=2, after=lambda trainer: trainer.save_model())

    (record,) = run_ranks(1, work)
    assert_same_state(opened_state("out/global_step2"), record.states[2], skip=["live/"])


@pytest.mark.parametrize("value, failed", [(Point(1), 0), (torch.ones(()), 2)], ids=["a dataclass", "a tensor"])
def test_what_trainers_state_holds_ends_no_run(value, failed):
    def before(trainer):
        trainer.add_callback(Script({1: lambda: trainer.state.log_history.append({"own": value})}, True))

    record = launch(before=before, max_steps=2, save_strategy="no")
    assert record.extra == {"saved": 2 - failed, "skipped": 0, "failed": failed}
