"""What killed saves leave is deleted on proof, and otherwise left with a word."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.manager.launches import hidden, in_child, killed_before, launch
from tests.support.faults import MANIFEST, files_under, names_in, on_nodes, watched_calls
from unified_ckpt import StorageError
from unified_ckpt.comm import RankGroup
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.saving import claims, deletion
from unified_ckpt.storage import open_store

WRITING, COMMITTING = ("replace", "committing-0.json"), ("replace", MANIFEST)


def on_machine(name):
    return mock.patch("unified_ckpt.saving.claims._machine", lambda: name)


def data_folders(run):
    return sorted(path.parent.name for path in run.glob("*/unified-*"))


def meanwhile(call, place, action):
    """Run `action` once, ahead of a system call on a path that ends in `place`."""
    left, stock = [action], getattr(os, call)

    def paused(*paths):
        if paths[-1].endswith(place) and left:
            left.pop()()
        return stock(*paths)

    return mock.patch.object(os, call, paused)


@pytest.mark.parametrize("moment", [WRITING, COMMITTING], ids=["writing", "committing"])
@pytest.mark.parametrize("step", [2, 3])
def test_a_dead_saves_space_is_free_before_the_next_one_writes(tmp_path, moment, step):
    launch(tmp_path, saves=[1], keep_last=2)
    assert launch(tmp_path, resume="", saves=[2], keep_last=2, during=[killed_before(*moment)]) is None
    (dead,) = tmp_path.glob("step-2/unified-*")

    def check():
        assert not dead.exists()

    checking = meanwhile("replace", "writing-0.json", check)
    assert launch(tmp_path, resume="", saves=[step], keep_last=2, during=[checking])[0] == 1
    assert names_in(tmp_path) == ["step-1", f"step-{step}"] and len(files_under(tmp_path)) == 4


@pytest.mark.parametrize("resume", ["", None], ids=["resuming", "not resuming"])
def test_a_job_that_is_killed_on_ever_new_machines_does_not_fill_the_disk(tmp_path, resume):
    for number in range(12):
        launch(tmp_path, resume, [number], keep_last=2, during=[on_machine(str(number)), killed_before(*WRITING)])
        assert 1 <= len(data_folders(tmp_path)) <= 2
    launch(tmp_path, resume, [20], keep_last=2)
    assert names_in(tmp_path) == ["step-20"]


def test_a_save_whose_writer_lives_is_left_to_commit(tmp_path):
    def second_job():
        (warning,) = launch(tmp_path, resume="", saves=[7], keep_last=1)[1]
        assert "unified-ckpt clean" in warning

    paused = meanwhile(*WRITING, second_job)
    assert launch(tmp_path, saves=[1], keep_last=1, during=[paused])[0] is None
    assert launch(tmp_path, resume="step-1")[0] == 1


def test_a_save_that_was_taken_for_dead_never_commits(tmp_path):
    def successor():
        launch(tmp_path, resume="", saves=[7], keep_last=1, during=[on_machine("other")])

    error = launch(tmp_path, saves=[1], keep_last=1, during=[meanwhile(*WRITING, successor)])[0]
    assert type(error) is StorageError and "for dead" in str(error)
    assert names_in(tmp_path) == ["step-7"]


@pytest.mark.parametrize("moment", [WRITING, COMMITTING, ("unlink", "committing-0.json")], ids=str)
@pytest.mark.parametrize("machine", ["the same", "another"])
def test_one_of_two_jobs_on_one_tag_loads(tmp_path, moment, machine):
    launch(tmp_path, saves=[1])
    elsewhere = on_machine("other") if machine == "another" else contextlib.nullcontext()
    second_job = meanwhile(*moment, lambda: launch(tmp_path, saves=[1], during=[elsewhere]))
    launch(tmp_path, saves=[1], during=[second_job])
    assert launch(tmp_path, resume="step-1") == (1, [])
    launch(tmp_path, saves=[1])
    assert data_folders(tmp_path) == ["step-1"]


def test_without_proof_the_files_stay_until_the_user_cleans(tmp_path):
    launch(tmp_path, saves=[1, 2], keep_last=5)
    launch(tmp_path, resume="", saves=[3], keep_last=5, during=[on_machine("gone"), killed_before(*COMMITTING)])
    os.unlink(tmp_path / "step-1" / MANIFEST)
    said = launch(tmp_path, resume="", saves=[4, 5], keep_last=1)[1]
    assert sum(f"unified-ckpt clean {tmp_path}" in warning for warning in said) == 1
    assert data_folders(tmp_path) == ["step-1", "step-3", "step-5"]

    def clean():
        manager = CheckpointManager(RankGroup(alone=True), open_store(tmp_path))
        return sorted((item.folder.name, item.state) for item in manager.leftovers()), manager.clean()

    assert in_child(clean) == ([("step-1", "finished"), ("step-3", "committing")], [])
    assert names_in(tmp_path) == ["step-5"]


@pytest.mark.parametrize("published", [True, False])
def test_a_blind_run_replaces_a_save_that_was_killed_in_its_commit_only_if_it_is_unpublished(tmp_path, published):
    moment = ("unlink", "committing-0.json") if published else COMMITTING
    assert launch(tmp_path, saves=[1], during=[on_machine("gone"), killed_before(*moment)]) is None
    before = files_under(tmp_path)
    blind = hidden(MANIFEST, by_name=True) if published else contextlib.nullcontext()
    error = launch(tmp_path, resume="", saves=[1], during=[blind])[0]
    if published:
        assert "did not find when it started afresh" in str(error) and files_under(tmp_path) == before
    else:
        assert error is None
    assert launch(tmp_path, resume="step-1")[0] == 1


@pytest.mark.parametrize("cause", [OSError(5, "Input/output error"), SystemExit(143), KeyboardInterrupt()], ids=repr)
def test_a_first_save_that_is_interrupted_at_its_commit_does_not_stop_the_restart(tmp_path, cause):
    def interrupt(call, path):
        if call == "replace" and path.endswith(MANIFEST):
            raise cause

    unwinding = [contextlib.suppress(SystemExit, KeyboardInterrupt), watched_calls("", interrupt)]
    launch(tmp_path, resume="", saves=[1], during=unwinding)
    assert data_folders(tmp_path) == ["step-1"] and not (tmp_path / "step-1" / MANIFEST).exists()
    assert launch(tmp_path, resume="", saves=[1])[0] is None
    assert data_folders(tmp_path) == ["step-1"] and len(names_in(tmp_path / "step-1")) == 2
    assert launch(tmp_path, resume="")[0] == 1


def test_a_file_that_another_program_is_writing_stays(tmp_path):
    export = open_store(tmp_path).create("optimizer.pt", 0)
    launch(tmp_path, saves=[1, 2], keep_last=1)
    export.finish()
    export.publish()
    assert names_in(tmp_path) == ["optimizer.pt", "step-2"]


def save_on_two_disks(tmp_path, tag, fault=lambda: None, **options):
    """`fault` is called on each rank first. Returns the data folders on both disks."""

    def work():
        fault()
        try:
            unified_ckpt.save(f"run/{tag}", torch.nn.Linear(2, 2), keep_last=1, timeout=5)
        except unified_ckpt.RankError:
            os._exit(1)  # or the harness would wait for the dead rank

    on_nodes(tmp_path, "ab", work, **options)
    return sorted(str(path.parent.relative_to(tmp_path)) for path in tmp_path.glob("*/run/*/unified-*"))


def die_once_rank_1_has_claimed(victim):
    claim = claims.claim_commit

    def claiming(data, rank):
        if rank == 1 or victim == 1:
            claim(data, rank)
        if rank == victim:
            while not any(Path("../b").rglob(claims.committing_note(1))):
                time.sleep(0.01)
            os._exit(1)

    claims.claim_commit = claiming


@pytest.mark.slow
def test_a_rank_that_gives_up_on_a_dead_peer_leaves_proof_for_the_peers_disk(tmp_path):
    assert "b/run/killed" in save_on_two_disks(tmp_path, "killed", lambda: die_once_rank_1_has_claimed(1), may_die=60)
    assert save_on_two_disks(tmp_path, "next") == ["a/run/next", "b/run/next"]


@pytest.mark.slow
def test_a_kill_between_the_deletions_on_two_disks_leaves_proof_on_the_second(tmp_path):
    def die_before_deleting():
        if dist.get_rank() == 1:
            deletion.remove_data = lambda *_, **__: os._exit(1)

    save_on_two_disks(tmp_path, "killed", lambda: die_once_rank_1_has_claimed(0), may_die=0.2)
    assert save_on_two_disks(tmp_path, "next", die_before_deleting, may_die=0.2) == ["b/run/killed"]
    assert save_on_two_disks(tmp_path, "next") == ["a/run/next", "b/run/next"]


@pytest.mark.slow
def test_a_kill_during_the_expiry_of_a_save_that_only_one_disk_published_leaves_proof_on_the_other(tmp_path):
    def die_before_publishing():
        def once_rank_0_has(*_):
            while not Path("../a/run/half", MANIFEST).exists():
                time.sleep(0.01)
            os._exit(1)

        if dist.get_rank() == 1:
            stock = os.replace
            os.replace = lambda old, new: once_rank_0_has() if new.endswith(MANIFEST) else stock(old, new)

    def die_before_expiring():
        if dist.get_rank() == 1:
            deletion.remove_committed = lambda *_: os._exit(1)

    save_on_two_disks(tmp_path, "half", die_before_publishing, may_die=0.2)
    assert "b/run/half" in (left := save_on_two_disks(tmp_path, "next", die_before_expiring, may_die=0.2))
    assert "a/run/half" not in left
    assert save_on_two_disks(tmp_path, "last") == ["a/run/last", "b/run/last"]
