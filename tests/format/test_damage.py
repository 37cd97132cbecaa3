"""Damage is named on every rank, and a resume from the latest goes back to the save before."""

import os
import random

import pytest
import torch

import unified_ckpt
from tests.support.engines import Layout, train
from tests.support.faults import (
    MANIFEST,
    data_file,
    flip,
    on_first_rank,
    restore,
    resumed_step,
    save_steps,
    scheduled_engine,
)
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import CheckpointNotFoundError, CorruptCheckpointError, JobStateError

HARMS = {
    "flip": flip,
    "flip the first byte": lambda path: flip(path, 0),
    "flip the last byte": lambda path: flip(path, -1, 7),
    "cut one byte": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "delete": os.unlink,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(2, lambda: save_steps(scheduled_engine(Layout(2, 2), 1), folder, 2))[0]


def needed_files(folder):
    return [folder / MANIFEST, data_file(folder, 0), data_file(folder, 1)]


@pytest.mark.parametrize("layout", [Layout(2, 2), pytest.param(Layout(3, 3), marks=pytest.mark.slow)], ids=str)
def test_any_harm_to_any_file_is_named_and_the_latest_falls_back(saved, tmp_path, layout):
    copy, states = saved

    def work():
        engine, errors = scheduled_engine(layout, 2), []
        for name in (path.relative_to(copy) for path in needed_files(copy / "global_step2")):
            for harm in HARMS.values():
                on_first_rank(restore, copy, tmp_path)
                on_first_rank(harm, tmp_path / name)
                errors.append(error_of(engine.load_unified, tmp_path, "global_step2"))
                assert errors[-1][0] is CorruptCheckpointError and str(tmp_path / name) in errors[-1][1]
                with logged() as warnings:
                    assert resumed_step(engine, tmp_path, states) == 1
                assert torch.distributed.get_rank() or [w for w in warnings if str(tmp_path / name) in w]
        return errors

    errors = run_ranks(layout.world, work)
    assert all(theirs == errors[0] for theirs in errors) and len(errors[0]) == 18


def test_no_flipped_bit_gets_past_a_check(saved, tmp_path):
    restore(saved[0] / "global_step2", tmp_path)
    chance = random.Random(0)
    for path in needed_files(tmp_path):
        for at in chance.sample(range(path.stat().st_size), 40):
            bit = chance.randrange(8)
            flip(path, at, bit)
            kind, message = error_of(lambda: unified_ckpt.open(tmp_path).verify())
            assert kind is CorruptCheckpointError and str(path) in message
            flip(path, at, bit)
    unified_ckpt.open(tmp_path).verify()


def test_with_nothing_whole_the_first_error_is_raised_and_a_half_loaded_job_is_stopped(saved, tmp_path):
    copy, states = saved
    restore(copy, tmp_path)
    damaged = data_file(tmp_path / "global_step2", 1)
    flip(damaged, 8 + int.from_bytes(damaged.read_bytes()[:8], "little"))
    (tmp_path / "global_step1" / MANIFEST).write_text("{")

    def work():
        engine = scheduled_engine(Layout(2, 2), 2)
        errors = [error_of(call, tmp_path) for call in (engine.load_unified, engine.load_checkpoint)]
        assert all(kind is CorruptCheckpointError and str(damaged) in message for kind, message in errors)
        assert error_of(engine.save_unified, tmp_path)[0] is error_of(train, engine, [0])[0] is JobStateError
        return resumed_step(engine, copy, states)

    assert run_ranks(2, work) == [2, 2]


def test_a_checkpoint_named_by_its_path_never_falls_back(saved, tmp_path):
    restore(saved[0], tmp_path)
    flip(tmp_path / "global_step2" / MANIFEST)

    def work():
        engine = scheduled_engine(Layout(1, 2), 2)
        return [error_of(engine.load_unified, tmp_path / tag)[0] for tag in ("global_step2", "global_step3")]

    assert run_ranks(1, work) == [[CorruptCheckpointError, CheckpointNotFoundError]]


def test_a_harmed_latest_file_never_sets_the_run_back_in_silence(saved, tmp_path):
    copy, states = saved
    cases = [
        (None, 2, None),
        (b"\xef\xbb\xbfglobal_step2\r\n", 2, None),
        (b"", 2, "latest is damaged"),
        (b"global\x1fstep2", 2, "latest is damaged"),
        (b"../global_step2", 2, "latest is damaged"),
        (b"global_st", 2, "latest names it"),
        (b"global_step1", 1, "global_step2, which was saved later"),
    ]

    def work():
        engine = scheduled_engine(Layout(1, 2), 2)
        for text, step, said in cases:
            restore(copy, tmp_path)
            (tmp_path / "latest").unlink() if text is None else (tmp_path / "latest").write_bytes(text)
            with logged() as warnings:
                assert resumed_step(engine, tmp_path, states) == step
            passing = [warning for warning in warnings if "differed among" not in warning]
            assert said in passing[0] if said else not passing, (text, warnings)
        (tmp_path / "latest").unlink()
        (tmp_path / "global_step2" / MANIFEST).unlink()
        with logged() as warnings:
            return resumed_step(engine, tmp_path, states), warnings[0]

    step, warning = run_ranks(1, work)[0]
    assert step == 1 and "global_step2" in warning and MANIFEST in warning
