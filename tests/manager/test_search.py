"""Which save a resume takes, and that it never passes over a newer one in silence."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator

import unified_ckpt
from tests.manager.launches import hidden, in_child, launch
from tests.support.engines import Layout, make_engine, train
from tests.support.faults import MANIFEST, MARKER, data_file, files_under, flip, names_in, watched_calls
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import command
from tests.support.trainers import run_trainer
from unified_ckpt import CorruptCheckpointError, StorageError

DAY = 86400


def test_descent_decides_over_clocks_and_steps(tmp_path):
    launch(tmp_path, saves=[100, 200, 300], clock=DAY)
    launch(tmp_path, resume="step-100", saves=[150], clock=-DAY)
    taken, said = launch(tmp_path, resume="", saves=[160])
    assert taken == 150
    assert [f"{tmp_path}/step-300" in warning and "gone back" in warning for warning in said] == [True]
    assert launch(tmp_path, resume="")[0] == 160


def test_a_fallback_follows_the_line_and_not_the_branch_that_it_left(tmp_path):
    launch(tmp_path, saves=[100, 200, 300], keep_last=9)
    launch(tmp_path, resume="step-100", saves=[150], keep_last=9)
    flip(tmp_path / "step-150" / MANIFEST)
    assert launch(tmp_path, resume="")[0] == 100


def test_saves_that_no_line_relates_go_by_step(tmp_path):
    launch(tmp_path, saves=[1000])
    launch(tmp_path, saves=[900], clock=DAY)
    taken, (warning,) = launch(tmp_path, resume="")
    assert taken == 1000 and f"{tmp_path}/step-900" in warning


def test_the_clock_decides_last(tmp_path):
    for name in ("b", "c", "a"):
        in_child(lambda name=name: unified_ckpt.save(tmp_path / name, torch.nn.Linear(2, 2), None, {"name": name}))
    assert launch(tmp_path, resume="") == ("a", [])


@pytest.mark.slow
def test_converted_checkpoints_go_by_step(tmp_path):
    launch(tmp_path / "old", saves=[900, 1000])
    for name in ("step-1000", "step-900"):
        paths = [tmp_path / folder / name for folder in ("old", "new")]
        subprocess.run([sys.executable, "-m", "unified_ckpt", "convert", *paths], check=True)
    assert launch(tmp_path / "new", resume="")[0] == 1000


def test_trainer_resumes_its_own_last_save_after_going_back(tmp_path):
    run_trainer(1, tmp_path, "plain", max_steps=6, save_steps=2)
    run_trainer(1, tmp_path, "plain", max_steps=6, save_steps=2, resume=str(tmp_path / "checkpoint-2"), stop=3)
    resumed = run_trainer(1, tmp_path, "plain", max_steps=6, save_steps=2, resume=True, stop=4)
    assert list(resumed.samples) == [4] and "checkpoint-6" in resumed.warnings[0]


@pytest.mark.parametrize("closed, outcome", [("step-200", StorageError), ("newest", StorageError), ("step-50", 100)])
def test_a_folder_that_cannot_be_read_is_an_error_if_it_may_be_the_newest(tmp_path, closed, outcome):
    launch(tmp_path, saves=[100])
    (tmp_path / closed).mkdir()

    def refuse(name, path):
        if closed in path:
            raise PermissionError(13, "Permission denied")

    taken, said = launch(tmp_path, resume="", during=[watched_calls(tmp_path, refuse)])
    assert not said
    assert taken == 100 if outcome == 100 else isinstance(taken, outcome) and closed in str(taken)


def test_the_marker_finds_a_save_that_a_stale_listing_hides(tmp_path):
    launch(tmp_path, saves=[1, 2], keep_last=5)
    stale = hidden("step-1", "step-2", MARKER, MANIFEST)
    assert launch(tmp_path, resume="", saves=[3], keep_last=1, during=[stale])[0] == 2
    assert names_in(tmp_path) == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize("marker", ["whole", "damaged"])
def test_a_run_with_a_marker_never_starts_afresh(tmp_path, marker):
    launch(tmp_path, saves=[1], keep_last=5)
    if marker == "damaged":
        (tmp_path / MARKER).write_text('{"name": "../elsewhere"')
    error = launch(tmp_path, resume="", during=[hidden("step-1", by_name=True)])[0]
    assert type(error) is CorruptCheckpointError and f"{tmp_path}/{MARKER}" in str(error)
    shutil.rmtree(tmp_path / "step-1")
    (tmp_path / MARKER).unlink()
    assert launch(tmp_path, resume="") == (None, [])


@pytest.mark.parametrize("tag", [None, "global_step1"])
def test_load_checkpoint_does_not_answer_none_beside_a_marker(tmp_path, tag):
    def work():
        engine = make_engine(Layout(1, 2))
        train(engine, [0])
        engine.save_unified(tmp_path)
        shutil.rmtree(tmp_path / "global_step1")
        (tmp_path / "latest").unlink()
        return error_of(engine.load_checkpoint, tmp_path, tag)[0]

    assert run_ranks(1, work) == [CorruptCheckpointError]


def test_a_missing_last_save_is_named(tmp_path):
    launch(tmp_path, saves=[1, 2], keep_last=5)
    shutil.rmtree(tmp_path / "step-2")
    taken, (warning,) = launch(tmp_path, resume="")
    assert taken == 1 and f"{tmp_path}/step-2 is missing" in warning


@pytest.mark.parametrize("cache_ends", [False, True])
def test_a_run_that_started_blind_neither_replaces_nor_expires(tmp_path, cache_ends):
    launch(tmp_path, saves=[1, 2], keep_last=5)
    before = set(files_under(tmp_path))
    blind = {"resume": "", "keep_last": 1, "then": cache_ends and (lambda: hidden.clear())}
    error = launch(tmp_path, saves=[1], during=[hidden(MARKER, MANIFEST, by_name=True)], **blind)[0]
    assert type(error) is StorageError and "did not find when it started afresh" in str(error)
    launch(tmp_path, saves=[5, 6], during=[hidden(MARKER, MANIFEST, by_name=True)], **blind)
    assert before <= set(files_under(tmp_path))


def test_two_nodes_saves_outlast_a_restart_on_the_one_that_sees_no_manifest(tmp_path):
    def save():
        for step in (1, 2):
            unified_ckpt.save(tmp_path / f"step-{step}", torch.nn.Linear(2, 2), keep_last=5)

    run_ranks(2, save)
    before = set(files_under(tmp_path))
    stale = hidden(MARKER, MANIFEST, data_file(tmp_path / "step-1", 0).name, by_name=True)
    launch(tmp_path, resume="", saves=[3], keep_last=5, during=[stale])
    assert before <= set(files_under(tmp_path))


@pytest.mark.parametrize("formats", [(True, False), (False, True, False), (True, False, True)], ids=str)
def test_the_later_save_of_an_engine_wins_whichever_format(tmp_path, formats):
    def engine(unified, seed):
        return make_engine(Layout(1, 2, config={"unified_checkpoint": unified}), seed=seed)

    def work():
        for seed, unified in enumerate(formats):
            train(saver := engine(unified, seed), range(seed + 1))
            saver.save_checkpoint(tmp_path, "last")
        for unified in (False, True):
            (loader := engine(unified, 9)).load_checkpoint(tmp_path)
            assert loader.global_steps == len(formats)
            assert_same_state(engine_state(loader), engine_state(saver))

    run_ranks(1, work)
    assert unified_ckpt.open(tmp_path).step == len(formats)


def test_the_later_save_of_an_accelerator_wins_and_deleting_stock_files_changes_nothing(tmp_path):
    def weight(unified, saving=None):
        accelerator, model = Accelerator(cpu=True, unified_checkpoint=unified), torch.nn.Linear(1, 1)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        if saving:
            torch.nn.init.constant_(model.weight, saving)
            accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return model.weight.item()

    def work():
        weights = [weight(value % 2 == 1, saving=value) for value in (1, 2, 3, 4, 5)]
        os.unlink(tmp_path / "optimizer.bin")
        return [*weights, weight(False)]

    assert run_ranks(1, work) == [[1, 2, 3, 4, 5, 5]]


def test_the_later_save_of_a_trainer_wins(tmp_path):
    run_trainer(1, tmp_path, "plain", max_steps=4, stop=2)
    stock = run_trainer(1, tmp_path, "plain", max_steps=4, stop=2, learning_rate=0.1, unified_checkpoint=False)
    resumed = run_trainer(1, tmp_path, "plain", max_steps=4, learning_rate=0.1, resume=True)
    assert_same_state(resumed.states["start"], stock.states[2])


def test_latest_decides_over_a_checkpoint_at_the_top_and_may_be_spelt_as_a_path(tmp_path):
    def work():
        engine = make_engine(Layout(1, 1, config={"unified_checkpoint": True}))
        for step in range(2):
            train(engine, [step])
            engine.save_checkpoint(tmp_path, f"./global_step{step + 1}/")
        shutil.copytree(tmp_path / "global_step1", tmp_path, dirs_exist_ok=True)
        tags = None, "global_step1/", str(tmp_path / "global_step2")
        return [engine.load_checkpoint(tmp_path, tag)[0] for tag in tags]

    assert run_ranks(1, work)[0] == [str(tmp_path / f"global_step{step}") for step in (2, 1, 2)]


def test_an_exported_model_at_the_top_does_not_hide_the_run_in_silence(tmp_path):
    launch(tmp_path, saves=[1, 2], keep_last=2)
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "pytorch_model.bin")
    with logged() as warnings:
        assert unified_ckpt.open(tmp_path).path == str(tmp_path)
    assert str(tmp_path / "step-2") in warnings[0]


@pytest.mark.slow
def test_a_universal_export_inside_the_run_does_not_roll_it_back(tmp_path):
    launch(tmp_path, saves=[1])
    command("convert", tmp_path, tmp_path / "for_stock", "--to", "universal")
    launch(tmp_path, resume="step-1", saves=[2])
    assert (tmp_path / "latest_universal").exists() and launch(tmp_path, resume="") == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize("switch", [False, True])
def test_load_checkpoint_starts_afresh_beside_an_archived_run_as_stock_does(tmp_path, switch):
    def work():
        train(engine := make_engine(Layout(1, 1, config={"unified_checkpoint": switch})), [0])
        engine.save_checkpoint(tmp_path / "old")
        return engine.load_checkpoint(tmp_path), engine.load_checkpoint(tmp_path / "old")[0]

    fresh, archived = run_ranks(1, work)[0]
    assert fresh == (None, None) and "global_step1" in archived
