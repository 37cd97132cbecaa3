"""Trainer on the worst day: kills, damage, separate disks and buckets."""

import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

import unified_ckpt
from tests.support.buckets import Proxy
from tests.support.faults import MANIFEST, data_file, files_under, flip, names_in, on_nodes, restore, watched_calls
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import assert_same_run, fit, merged, run_trainer
from unified_ckpt import CorruptCheckpointError, OptionError, StorageError

slow = pytest.mark.slow
# Six steps of twelve samples, with a checkpoint at every second one.
RUN = {"max_steps": 6, "save_steps": 2, "save_total_limit": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_trainer(2, tmp_path_factory.mktemp("unbroken"), "zero2", **RUN)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    run_trainer(2, folder, "zero2", stop=4, **RUN)
    return folder


def assert_resumed(record, unbroken, step):
    assert_same_state(record.states["start"], unbroken.states[step])
    assert_same_run(record, unbroken, step)


@pytest.mark.parametrize(
    "victim, call, place, step",
    [
        (1, "fsync", "checkpoint-4/unified-", 2),
        pytest.param(0, "replace", f"checkpoint-4/{MANIFEST}", 2, marks=slow),
        pytest.param(0, "replace", "/dead", 4, marks=slow),
    ],
)
def test_a_rank_killed_mid_save_with_a_limit_of_one(unbroken, tmp_path, victim, call, place, step):
    def die(name, path):
        if (dist.get_rank(), name) == (victim, call) and place in path:
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        with watched_calls(tmp_path, die):
            fit(tmp_path, "zero2", **RUN | {"save_total_limit": 1})
        return "finished"

    assert run_ranks(2, work, may_die=0.5) == [None, None]
    resumed = run_trainer(2, tmp_path, "zero2", resume=True, **RUN | {"save_total_limit": 1, "save_steps": 3})
    assert_resumed(resumed, unbroken, step)
    assert names_in(tmp_path) == ["checkpoint-6"]


def test_rotation_leaves_data_that_nothing_proves_dead(tmp_path):
    theirs = tmp_path / "checkpoint-50" / f"unified-{time.time_ns():016x}00000000" / "rank-00000.safetensors"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(b"its manifest is out of sight")
    record = run_trainer(1, tmp_path, "plain", max_steps=2, save_steps=1, save_total_limit=1)
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-50"]
    assert [f"unified-ckpt clean {tmp_path}" in warning for warning in record.warnings] == [True]


@pytest.mark.parametrize(
    "harm, which",
    [
        pytest.param(flip, "data", id="flip"),
        pytest.param(lambda path: os.truncate(path, 99), "data", id="truncate", marks=slow),
        pytest.param(os.unlink, "manifest", id="delete", marks=slow),
    ],
)
def test_damage_is_named_and_the_whole_resume_comes_from_the_save_before(unbroken, stopped, tmp_path, harm, which):
    restore(stopped, tmp_path)
    last = tmp_path / "checkpoint-4"
    harm(path := data_file(last, 1) if which == "data" else last / MANIFEST)
    for kind, message in run_ranks(2, error_of, fit, tmp_path, "zero2", resume=str(last), **RUN):
        assert kind is CorruptCheckpointError and str(path) in message
    resumed = run_trainer(2, tmp_path, "zero2", resume=True, **RUN)
    assert_resumed(resumed, unbroken, 2)
    assert str(path) in resumed.warnings[0]
    unified_ckpt.open(last).verify()


@pytest.fixture(scope="module")
def on_two_disks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    on_nodes(folder, "ab", lambda: fit("run", "zero2", stop=4, **RUN | {"save_total_limit": 1}))
    return folder


@pytest.mark.parametrize("nodes, backend", [("cba", "zero3"), pytest.param("ba", "ddp", marks=slow)])
def test_two_nodes_resume_on_others_reordered_or_empty(unbroken, on_two_disks, tmp_path, nodes, backend):
    restore(on_two_disks, tmp_path)
    assert [names_in(tmp_path / node / "run") for node in "ab"] == [["checkpoint-4"]] * 2
    records = on_nodes(tmp_path, nodes, lambda: fit("run", backend, resume=True, **RUN | {"save_total_limit": 1}))
    assert_resumed(merged(records), unbroken, 4)
    for node in nodes:
        assert names_in(tmp_path / node / "run") == ["checkpoint-6"]


def test_a_lost_nodes_files_are_named(on_two_disks, tmp_path):
    restore(on_two_disks, tmp_path)
    for kind, message in on_nodes(tmp_path, "cb", lambda: error_of(fit, "run", "zero2", resume=True, **RUN)):
        assert kind is CorruptCheckpointError and "rank-00000.safetensors is missing" in message


@slow
def test_a_run_in_a_bucket_resumes_on_machines_with_nothing(unbroken, s3_url, s3_server, tmp_path, monkeypatch):
    settings, cut = RUN | {"unified_checkpoint_config": {"remote_dir": s3_url}}, set()

    def lose_each_first_answer(line):
        losing = line.startswith("PUT") and "rank-00001" in line and line not in cut
        cut.add(line)
        return "answer" if losing else None

    with Proxy(s3_server.port, lose_each_first_answer) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        on_nodes(tmp_path, "ab", lambda: fit("run", "zero2", stop=4, **settings))
        records = on_nodes(tmp_path, "cde", lambda: fit("run", "zero3", resume=True, **settings))
    assert_resumed(merged(records), unbroken, 4)
    assert proxy.cuts and not files_under(tmp_path)
    keys = s3_server.objects(s3_url)
    assert {key.partition("/")[0] for key in keys} == {"_unified_run.json", "checkpoint-4", "checkpoint-6"}
    assert "checkpoint-6/model.safetensors" in keys


@slow
def test_a_missing_bucket_is_refused_before_the_first_step(s3_url, tmp_path):
    def work():
        trainers, options = [], {"remote_dir": "s3://absent/run"}
        error = error_of(fit, tmp_path, unified_checkpoint_config=options, before=trainers.append, **RUN)
        return *error, trainers[0].state.global_step

    for kind, message, step in run_ranks(2, work):
        assert (kind, step) == (StorageError, 0) and "Create the bucket 'absent'" in message


def test_a_url_as_output_dir_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)  # the refusal needs no client, and none may go out
    ((kind, message),) = on_nodes(tmp_path, "a", lambda: error_of(fit, "s3://runs/a", **RUN))
    assert kind is OptionError and "remote_dir" in message and not names_in(tmp_path / "a")
