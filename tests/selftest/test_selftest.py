"""The selftest passes on a sound job, and names what is wrong with any other. Its processes are forked here."""

import contextlib
import errno
import io
import itertools
import json
import multiprocessing
import os
import signal
import socket
import threading

import pytest
import torch
import torch.distributed as dist

from tests.support.faults import files_under, on_nodes
from tests.support.ranks import run_ranks
from unified_ckpt import OptionError
from unified_ckpt.fragment import SECOND_MOMENT
from unified_ckpt.integrations.engine import load_unified
from unified_ckpt.loading import reshard
from unified_ckpt.selftest import supervisor, training, worker
from unified_ckpt.selftest.launch import Launch
from unified_ckpt.storage import LocalStore


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    """They then need no imports, and inherit a test's faults."""
    monkeypatch.setattr(worker, "_PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(supervisor, "_MARGIN_SECONDS", 2)
    monkeypatch.setattr("unified_ckpt.selftest.folder._VISIBLE_WITHIN_SECONDS", 0)
    # The store of `run_ranks` stands for torchrun's.
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")


def rank():
    return int(os.environ["RANK"])


def selftest(folder, timeout=100, node_local=False, as_json=True):
    """On one rank: its verdict, and what it printed."""
    dist.destroy_process_group()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        passed = supervisor.selftest(
            str(folder), checkpoint_bytes=200_000, timeout=timeout, node_local=node_local, as_json=as_json
        )
    return passed, printed.getvalue()


def report_of(results):
    """Only rank 0 prints, and all ranks agree with it."""
    report = json.loads(results[0][1])
    assert results[1:] == [(report["passed"], "")] * (len(results) - 1) and results[0][0] == report["passed"]
    return report


def failures(results):
    report = report_of(results)
    found = {check["name"]: "\n".join(check["problems"]) for check in report["checks"] if not check["passed"]}
    assert report["passed"] == (not found)
    return found


def test_it_passes_on_several_ranks_and_removes_only_what_it_wrote(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    report = report_of(run_ranks(2, selftest, tmp_path / "empty" / "new [1]" / "*"))
    assert report["passed"] and report["versions"]["torch"] == torch.__version__
    assert (report["ranks"], report["setup"]["backend"]) == (2, "gloo")
    measured = [check["name"] for check in report["checks"] if check["bytes_per_second"] and check["blocked_seconds"]]
    assert measured == [
        "blocking save at ZeRO-2",
        "background save at ZeRO-2",
        "gather the optimizer into one file",
        "resume the background save at ZeRO-2",
        "resume the blocking save at ZeRO-3",
        "blocking save at ZeRO-3",
        "resume the ZeRO-3 save at ZeRO-1 on 1 rank(s)",
    ]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "notes.txt"]


def test_it_fails_when_one_bit_of_one_moment_is_restored_wrongly(tmp_path, monkeypatch):
    def fill_wrongly(comm, source, fragments, saved_rank):
        fill(comm, source, fragments, saved_rank)
        for fragment in fragments:
            if fragment.key == ("layers.3.bias", SECOND_MOMENT):
                fragment.data.view(torch.int32)[0] ^= 1

    fill = reshard.fill
    monkeypatch.setattr(reshard, "fill", fill_wrongly)
    ((passed, table),) = run_ranks(1, selftest, tmp_path, as_json=False)
    rows = table.split("\n\n")[1].splitlines()[1:]
    assert [row.startswith("resume") for row in rows] == ["FAILED" in row for row in rows]
    assert not passed and table.count("not as they were saved: exp_avg_sq of layers.3.bias.") == 3
    assert not os.listdir(tmp_path)


def load_and_double_the_rate(engine, *args):
    load_unified(engine, *args)
    engine.optimizer.param_groups[0]["lr"] *= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, fault, expected",
    [
        ("unified_ckpt.adapters.job.Job.restore_rng", lambda *args: None, "random numbers do not go on"),
        ("unified_ckpt.saving.gather._copy_own", lambda *args: None, "not as they were saved: exp_avg of layers.0"),
        ("deepspeed.DeepSpeedEngine.load_unified", load_and_double_the_rate, "The next losses are"),
        ("unified_ckpt.selftest.device.Device.memory_in_use", itertools.count(0, 1 << 30).__next__, "1,024 MiB more"),
    ],
    ids=["generator", "gather", "learning rate", "device memory"],
)
def test_it_fails_when_anything_else_is_wrong(tmp_path, monkeypatch, target, fault, expected):
    monkeypatch.setattr(target, fault)
    found = failures(run_ranks(1, selftest, tmp_path))
    assert found and all(expected in problem for problem in found.values())


def test_an_unwritable_folder_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    found = failures(run_ranks(2, selftest, tmp_path / "file" / "runs"))
    assert list(found) == ["folder is writable"] and f"{tmp_path}/file/runs" in found["folder is writable"]
    assert (tmp_path / "file").read_text() == "mine"


def test_a_disk_that_fills_up_on_one_rank_is_named_and_emptied(tmp_path, monkeypatch):
    def fsync(descriptor):
        if rank() == 1 and os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    ((name, problem),) = failures(run_ranks(2, selftest, tmp_path)).items()
    assert name == "blocking save at ZeRO-2" and not os.listdir(tmp_path)
    assert str(tmp_path) in problem and "No space left" in problem and "on rank 1" in problem


def test_a_folder_that_one_node_does_not_see_is_named(tmp_path):
    ((name, problem),) = failures(on_nodes(tmp_path, "aab", selftest, "runs")).items()
    assert name == "all ranks see the folder" and "--node-local" in problem
    assert "Rank 0: Cannot see the file that rank 2 wrote in runs" in problem and "Rank 1" not in problem
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b"]


@pytest.mark.slow
def test_it_passes_on_node_local_disks_when_told_of_them(tmp_path):
    report = report_of(on_nodes(tmp_path, "aab", lambda: selftest("runs", node_local=True)))
    assert report["passed"] and "restart on 2 of 3 rank(s)" in [check["name"] for check in report["checks"]]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b"]


@pytest.mark.slow
def test_it_passes_on_a_bucket_and_leaves_no_object(s3_url, s3_server):
    assert not failures(run_ranks(2, selftest, s3_url))
    assert not s3_server.objects(s3_url) and not s3_server.uploads(s3_url)


def test_a_worker_that_is_killed_is_named(tmp_path, monkeypatch):
    def gather(*args, **kwargs):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    monkeypatch.setattr("unified_ckpt.api.gather_optimizer", gather)
    found = failures(run_ranks(2, selftest, tmp_path))
    assert "Rank 1: The process was ended by signal 9" in found["gather the optimizer into one file"]
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hang, expected",
    [
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "Rank 1: The process does not answer"),
        (lambda: threading.Event().wait(), "for rank 1 of 2"),
    ],
    ids=["frozen", "stuck"],
)
def test_a_worker_that_hangs_is_named(tmp_path, monkeypatch, hang, expected):
    def make_engine(*args, **kwargs):
        return hang() if rank() == 1 else None

    monkeypatch.setattr(training, "make_engine", make_engine)
    assert expected in failures(run_ranks(2, selftest, tmp_path, timeout=8))["start training at ZeRO-2"]
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_rank_that_never_starts_is_named(tmp_path):
    results = run_ranks(2, lambda: None if rank() == 1 else selftest(tmp_path, timeout=1))
    assert "for rank 1 of 2" in failures(results[:1])["all ranks answer"] and not os.listdir(tmp_path)


def test_a_frozen_node_that_holds_the_store_is_named(tmp_path, monkeypatch):
    def work():
        os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(port))
        return selftest(tmp_path, timeout=0.1)

    monkeypatch.setattr(supervisor, "_MARGIN_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        found = failures(run_ranks(1, work))
    assert found == {"all ranks answer": f"The node of rank 0 does not answer at 127.0.0.1:{port}."}


@pytest.mark.slow
def test_a_disk_that_does_not_answer_is_named(tmp_path, monkeypatch):
    write = LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *args: threading.Event().wait() if rank() == 1 else write(*args))
    found = failures(run_ranks(2, selftest, tmp_path, timeout=8))
    assert found == {"folder is writable": f"Rank 1: {tmp_path} did not answer within 8 s."}
    assert not files_under(tmp_path)


@pytest.mark.parametrize("count", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_processes_that_would_each_test_only_themselves_are_refused(monkeypatch, count):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setenv(count, "8")
    with pytest.raises(OptionError, match=f"{count}.*torchrun"):
        Launch.from_environment()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Launch.from_environment().size == 1
