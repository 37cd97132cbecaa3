"""Whatever stops a save, a whole checkpoint is left, every rank is told why, and the job can save again."""

import itertools
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout, make_engine
from tests.support.faults import (
    MANIFEST,
    MARKER,
    advance,
    everyones,
    files_under,
    names_in,
    no_space,
    on_first_rank,
    restore,
    resumed_step,
    save_steps,
    scheduled_engine,
    watched_calls,
    whole_state,
)
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import stock_run
from unified_ckpt import CheckpointError, StorageError

TWO = Layout(2, 2)
OPTIONS = {"keep_last": 1, "gather_optimizer": True}
NOBODY = 65534


def assert_holds_only(folder, tag, world):
    names = [name.partition("/unified-")[0] for name in files_under(folder)]
    assert sorted(names) == sorted(["latest", f"{tag}/{MANIFEST}", f"{tag}/optimizer.pt", *[tag] * world])


@pytest.mark.parametrize(
    "tag, victim",
    [
        ("old", 1),
        pytest.param("old", 0, marks=pytest.mark.slow),
        pytest.param("new", 0, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_each_storage_operation_fails_in_turn(tmp_path, tag, victim):
    folder, copy = tmp_path / "run", tmp_path / "copy"

    def work():
        engine, other = scheduled_engine(TWO, 1), scheduled_engine(TWO, 2)
        states = save_steps(engine, copy, 1, tag="old", **OPTIONS)
        states |= {advance(engine): whole_state(engine)}
        outcomes = []
        for turn in itertools.count():
            on_first_rank(restore, copy, folder)
            calls, raised = [], None

            def before(*call, calls=calls, turn=turn):
                calls.append(call)
                if dist.get_rank() == victim and len(calls) == turn + 1:
                    no_space()

            try:
                with watched_calls(folder, before):
                    engine.save_unified(folder, tag, {"step": 2}, **OPTIONS)
            except CheckpointError as error:
                raised = type(error), str(error)
            reports = everyones((raised, calls[turn:]))
            if not reports[victim][1]:
                return outcomes
            assert reports[0][0] == reports[1][0]
            assert raised is None or (raised[0] is StorageError and "No space left" in raised[1]), raised
            outcomes.append((raised is None, resumed_step(other, folder, states)))
            engine.save_unified(folder, "next", **OPTIONS)
            on_first_rank(assert_holds_only, folder, "next", 2)

    outcomes = run_ranks(2, work)[0]
    print(len(outcomes), "operations")
    assert (False, 1) in outcomes and (True, 1) not in outcomes
    assert victim or {(False, 2), (True, 2)} <= set(outcomes)


@pytest.mark.parametrize(
    "tag, gather", [pytest.param("old", True, marks=pytest.mark.slow), ("old", False), ("new", True)]
)
def test_a_kill_before_any_storage_operation_leaves_one_whole_save(tmp_path, tag, gather):
    """The folder as it stands before a system call is what a kill there would leave."""
    folder, options = tmp_path / "run", OPTIONS | {"gather_optimizer": gather}

    def work():
        engine, other, stills = scheduled_engine(Layout(1, 2), 1), scheduled_engine(Layout(1, 3), 2), []
        states = save_steps(engine, folder, 1, tag="old", **OPTIONS)

        def keep_still(name, path):
            if name in ("pwrite", "replace", "unlink", "mkdir", "rmdir"):
                stills.append(shutil.copytree(folder, tmp_path / f"still-{len(stills)}"))

        with watched_calls(folder, keep_still):
            states |= save_steps(engine, folder, 1, tag=tag, **options)
        steps = [resumed_step(other, still, states) for still in stills]
        for still in stills:
            other.save_unified(still, "next", **OPTIONS)
            assert_holds_only(still, "next", 1)
        return steps

    steps = run_ranks(1, work)[0]
    assert steps == sorted(steps) and set(steps) == {1, 2}


def test_files_and_folders_are_synced_before_anything_depends_on_them(tmp_path):
    folder = tmp_path / "a" / "run"

    def work():
        engine, calls = scheduled_engine(Layout(1, 2), 1), []
        with watched_calls(tmp_path, lambda *call: calls.append(call)):
            save_steps(engine, folder, 2, **OPTIONS)
        return calls

    unsynced, published = set(), []
    for name, path in run_ranks(1, work)[0]:
        if name == "replace":
            assert not unsynced, (path, unsynced)
            published.append(Path(path).name)
        if name == "unlink" and "global_step1" in path and published.count("latest") and "unified-tmp" not in path:
            assert published.count("latest") == 2 and str(folder) not in unsynced
        if name in ("pwrite", "replace", "mkdir"):
            unsynced.add(path if name == "pwrite" else os.path.dirname(path))
        if name == "fsync":
            unsynced.discard(path)
    one_save = ["writing-0.json", "rank-00000.safetensors", "copies.json", "committing-0.json", "optimizer.pt"]
    assert published == [*one_save, MANIFEST, MARKER, "latest"] * 2 + ["dead"]


def test_a_disk_that_takes_no_more_is_one_error_and_gets_its_space_back(tmp_path):
    def work():
        engine = scheduled_engine(TWO, 1)
        states, before = save_steps(engine, tmp_path, 1, **OPTIONS), files_under(tmp_path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000 if dist.get_rank() else limits[0], limits[1]))
        error = error_of(save_steps, engine, tmp_path, 1, **OPTIONS)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert files_under(tmp_path) == before
        assert resumed_step(scheduled_engine(TWO, 2), tmp_path, states) == 1
        assert resumed_step(engine, tmp_path, save_steps(engine, tmp_path, 1, **OPTIONS)) == 3
        return error

    first, second = run_ranks(2, work)
    assert first == second and first[0] is StorageError
    assert "rank-00001.safetensors: File too large" in first[1] and "on rank 1 of 2" in first[1]


def test_a_read_only_folder_is_one_error_and_still_loads():
    def work(folder):
        engine = scheduled_engine(TWO, 1)
        states = save_steps(engine, folder, 1)
        resumed_step(engine, folder, states)
        on_first_rank(lambda: [path.chmod(0o555) for path in (folder, *folder.rglob("*"))])
        user = os.geteuid()
        os.seteuid(user or NOBODY)  # root may write anywhere
        errors = [error_of(engine.save_unified, folder, tag) for tag in ("global_step1", "other")]
        advance(engine)
        assert resumed_step(engine, folder, states) == 1
        os.seteuid(user)
        return errors

    with tempfile.TemporaryDirectory() as folder:
        first, second = run_ranks(2, work, Path(folder))
    assert first == second
    assert all(issubclass(kind, StorageError) and "Permission denied" in message for kind, message in first), first


def test_a_folder_that_cannot_be_listed_stops_neither_retention_nor_a_resume(tmp_path):
    (tmp_path / "lost+found").mkdir()

    def refuse(name, path):
        if "lost+found" in path:
            raise PermissionError(13, "Permission denied")

    def work():
        engine = scheduled_engine(Layout(1, 2), 1)
        with watched_calls(tmp_path, refuse), logged() as warnings:
            states = save_steps(engine, tmp_path, 2, keep_last=1)
            (tmp_path / "latest").unlink()
            return resumed_step(engine, tmp_path, states), warnings

    assert run_ranks(1, work) == [(2, [])]
    assert names_in(tmp_path) == ["global_step2", "lost+found"]
    assert unified_ckpt.open(tmp_path).step == 2


def test_a_kill_while_saving_over_a_stock_checkpoint_leaves_that_one(tmp_path):
    def die(name, path):
        if name == "replace" and path.endswith(MANIFEST):
            os.kill(os.getpid(), signal.SIGKILL)

    def save_over():
        with watched_calls(tmp_path, die):
            save_steps(scheduled_engine(Layout(1, 2), 3), tmp_path, 1, tag="last")

    def resume():
        engine = make_engine(Layout(1, 2), seed=2)
        with logged() as warnings:
            engine.load_checkpoint(tmp_path)
        return engine_state(engine), warnings

    stock = stock_run(Layout(1, 2), tmp_path, save={"tag": "last"})
    assert run_ranks(1, save_over, may_die=True) == [None]
    state, warnings = run_ranks(1, resume)[0]
    assert_same_state(state, stock.state)
    assert "stock checkpoint" in warnings[0]
