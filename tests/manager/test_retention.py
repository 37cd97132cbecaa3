"""`keep_last` deletes old saves, and nothing that a save did not write."""

import os
import shutil
import time

import torch

import unified_ckpt
from tests.manager.launches import launch
from tests.support.engines import Layout
from tests.support.faults import files_under, names_in, resumed_step, save_steps, scheduled_engine
from tests.support.ranks import run_ranks


def with_engine(work):
    return run_ranks(1, lambda: work(scheduled_engine(Layout(1, 2), 1)))[0]


def test_the_runs_last_saves_are_kept_whatever_their_names_and_steps(tmp_path):
    def work(engine):
        for tag in ("z", "10", "9", "a"):
            save_steps(engine, tmp_path, 1, tag=tag, keep_last=3)
        engine.load_unified(tmp_path, "10")
        engine.save_unified(tmp_path, "10", keep_last=2)

    with_engine(work)
    assert names_in(tmp_path) == ["10", "a", "latest"]


def test_the_users_files_copies_links_and_stock_checkpoints_stay(tmp_path):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"

    def work(engine):
        states = save_steps(engine, elsewhere, 1) | save_steps(engine, run, 1, gather_optimizer=True)
        engine.save_checkpoint(run, "stock", save_latest=False)
        (run / "global_step1").symlink_to(elsewhere / "global_step1")
        (run / "current").symlink_to("global_step4")
        shutil.copytree(run / "global_step2", run / "best")
        (run / "global_step2" / "notes.txt").write_text("mine")
        (next(run.glob("global_step2/unified-*")) / "rank-notes.txt").write_text("mine")
        states |= save_steps(engine, run, 2, keep_last=1)
        return [resumed_step(engine, run, states, tag=tag) for tag in ("global_step1", "best", "current", None)]

    assert with_engine(work) == [1, 2, 4, 4]
    assert [os.path.basename(name) for name in files_under(run / "global_step2")] == ["notes.txt", "rank-notes.txt"]
    assert files_under(run / "stock") and not (run / "global_step3").exists()


def test_a_pinned_save_is_kept_and_pushes_nothing_out(tmp_path):
    def work(engine):
        states = save_steps(engine, tmp_path, 1, keep_last=1)
        save_steps(engine, tmp_path, 1, tag="best", save_latest=False, keep_last=1)
        assert resumed_step(engine, tmp_path, states) == 1
        save_steps(engine, tmp_path, 2, keep_last=1)

    with_engine(work)
    assert names_in(tmp_path) == ["best", "global_step3", "latest"]


def test_tags_with_a_slash_are_counted_among_their_siblings(tmp_path):
    with_engine(lambda engine: [save_steps(engine, tmp_path, 1, tag=t, keep_last=1) for t in ("a/1", "b/2", "b/3")])
    assert (names_in(tmp_path / "a"), names_in(tmp_path / "b")) == (["1"], ["3"])


def test_order_survives_a_machine_whose_clock_is_behind(tmp_path):
    def a_day_ahead(engine):
        now = time.time_ns
        time.time_ns = lambda: now() + 86400 * 10**9
        save_steps(engine, tmp_path, 2)

    def work(engine):
        engine.load_unified(tmp_path)
        save_steps(engine, tmp_path, 2, keep_last=2)

    with_engine(a_day_ahead)
    with_engine(work)
    assert names_in(tmp_path) == ["global_step3", "global_step4", "latest"]


def test_plain_pytorch_saves_are_counted_among_their_siblings_unless_pinned(tmp_path):
    model = torch.nn.Linear(2, 2)
    for step in range(4):
        unified_ckpt.save(tmp_path / f"step-{step}", model, keep_last=2)
        if step == 0:
            unified_ckpt.save(tmp_path / "best", model, pin=True, keep_last=2)
    assert names_in(tmp_path) == ["best", "step-2", "step-3"]


def test_a_pinned_save_moves_latest_and_outlasts_retention(tmp_path):
    def work(engine):
        states = save_steps(engine, tmp_path, 1, keep_last=1) | save_steps(engine, tmp_path, 1, keep_last=1, pin=True)
        assert names_in(tmp_path) == ["global_step1", "global_step2", "latest"]
        assert resumed_step(engine, tmp_path, states) == 2
        save_steps(engine, tmp_path, 2, keep_last=1)

    with_engine(work)
    assert names_in(tmp_path) == ["global_step2", "global_step4", "latest"]


def test_a_run_that_went_back_keeps_its_own_line_and_expires_the_branch_that_it_left(tmp_path):
    launch(tmp_path, saves=[1, 2, 3])
    launch(tmp_path, resume="step-1", saves=["2b"], keep_last=2)
    assert names_in(tmp_path) == ["step-1", "step-2b"]


def test_the_saves_of_a_job_that_lives_beside_this_one_stay(tmp_path):
    launch(tmp_path, saves=[1])
    said = launch(tmp_path, resume="", then=lambda: launch(tmp_path, resume="", saves=[7]), saves=[2, 3], keep_last=1)[
        1
    ]
    assert names_in(tmp_path) == ["step-3", "step-7"]
    assert [f"Retention leaves {tmp_path}/step-7 alone" in warning for warning in said] == [True]


def test_a_later_save_under_a_pinned_tag_keeps_the_pin(tmp_path):
    launch(tmp_path, saves=[1], keep_last=1, pin=True)
    launch(tmp_path, resume="", saves=[1, 2, 3], keep_last=1)
    assert names_in(tmp_path) == ["step-1", "step-3"]


def test_a_link_that_leads_nowhere_stops_neither_retention_nor_a_resume(tmp_path):
    (tmp_path / "best").symlink_to("best")
    launch(tmp_path, saves=[1, 2], keep_last=1)
    taken, (warning,) = launch(tmp_path, resume="")
    assert taken == 2 and "best, which cannot be read" in warning and not (tmp_path / "step-1").exists()
