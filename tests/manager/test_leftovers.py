"""What killed saves leave is deleted on proof, and otherwise left with a word."""

import contextlib
import os
from unittest import mock

import pytest

from tests.manager.launches import in_child, killed_before, launch
from tests.support.faults import MANIFEST, files_under, names_in
from unified_ckpt import StorageError
from unified_ckpt.comm import RankGroup
from unified_ckpt.manager.manager import CheckpointManager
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


def test_a_file_that_another_program_is_writing_stays(tmp_path):
    export = open_store(tmp_path).create("optimizer.pt", 0)
    launch(tmp_path, saves=[1, 2], keep_last=1)
    export.finish()
    export.publish()
    assert names_in(tmp_path) == ["optimizer.pt", "step-2"]
