"""A background save holds exactly the step that asked for it, while training goes on."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import unified_ckpt
from tests.adapters import test_nvme
from tests.integrations import test_accelerate
from tests.support import models, split_models
from tests.support.engines import OFFLOAD, Layout, adamw, make_engine, train
from tests.support.faults import names_in, on_nodes
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import error_of, run_ranks
from tests.support.split_jobs import Grid, Hand, Job
from tests.support.trainers import assert_same_run, fit, resumed_copy, run_trainer
from unified_ckpt.format import rank_file, safetensors
from unified_ckpt.manager.search import open_source
from unified_ckpt.saving import pool, snapshot
from unified_ckpt.storage import LocalStore


def with_batch_norm():
    model = models.Odd()
    model.conv = nn.Sequential(model.conv, nn.BatchNorm1d(5))
    # This changes a weight in the forward pass.
    model.embed.max_norm = 2.0
    return model


def slow_down(seconds=0.3):
    """Hold back the copying thread and the writer, so that training gets ahead of both.

    Returns an event. While that is cleared, neither gets any further.
    """
    copy, create, may_go = snapshot.Snapshot._copy_later, LocalStore.create, threading.Event()

    def slow_copy(self):
        may_go.wait(60)
        time.sleep(seconds)
        copy(self)

    def slow_create(self, name, size):
        if "rank" in name:
            may_go.wait(60)
            time.sleep(2 * seconds)
        return create(self, name, size)

    snapshot.Snapshot._copy_later, LocalStore.create = slow_copy, slow_create
    may_go.set()
    return may_go


@contextmanager
def held_back():
    """A background save that begins in the block gets nowhere until its end, and is slow after that."""
    may_go = slow_down()
    may_go.clear()
    yield
    may_go.set()


def assert_same_checkpoint(first, second):
    first, second = open_source(first), open_source(second)
    assert first.catalog.tensors == second.catalog.tensors and first.varies == second.varies
    for key in first.catalog.tensors:
        assert torch.equal(first.read(key), second.read(key)), key
    second.verify()


def race(folder, save, go_on, lazy):
    """Save blocking and in the background from one step, and train on under the second."""
    save(folder / "blocking")
    with held_back():
        saved = save(folder / "background", async_save=True)
        assert not list(folder.glob("background/**/unified_manifest.json"))
    go_on()
    assert saved.wait() is saved
    assert lazy == bool(lazily)


lazily = []


@pytest.fixture(autouse=True)
def note_what_is_copied_lazily(monkeypatch):
    construct = snapshot.Snapshot.__init__

    def noting(self, now, later, *rest):
        lazily[:] = later
        construct(self, now, later, *rest)

    monkeypatch.setattr(snapshot.Snapshot, "__init__", noting)


FUSED = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 1e-2, "torch_adam": True}}}


@pytest.mark.parametrize(
    "layout",
    [
        Layout(2, 0),
        Layout(2, 0, "bf16"),
        Layout(2, 1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}, wrapper="BF16_Optimizer"),
        Layout(2, 1, "fp16"),
        Layout(2, 2, zero=OFFLOAD),
        Layout(2, 3),
        Layout(2, 3, "bf16", zero={"sub_group_size": 40}),
        Layout(2, 2, config=MUON),
        pytest.param(Layout(2, 0, "bf16", config=FUSED, wrapper="FP16_Optimizer"), marks=pytest.mark.slow),
        pytest.param(
            Layout(2, 3, "bf16", OFFLOAD | {"offload_param": {"device": "cpu"}}, FUSED), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_an_engines_background_save_equals_a_blocking_one(tmp_path, layout):
    muon = layout.config == MUON

    def make_model():
        model = models.llama() if muon else with_batch_norm()
        # On a CPU, BatchNorm wants its statistics in the precision of its weights.
        return model.to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(layout.precision, torch.float32))

    def work():
        engine = make_engine(layout, make_model)
        train(engine, range(2))
        race(tmp_path, engine.save_unified, lambda: train(engine, range(2, 5)), lazy=not muon)

    run_ranks(layout.world, work)
    assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_a_pytorch_background_save_equals_a_blocking_one_with_its_optimizer_file(tmp_path, backend):
    def work():
        model, optimizer = wrapped(backend, seed=1)
        train_plain(model, optimizer, range(2))

        def save(folder, **options):
            return unified_ckpt.save(folder, model, optimizer, gather_optimizer=True, **options)

        race(tmp_path, save, lambda: train_plain(model, optimizer, range(2, 5)), lazy=True)

    run_ranks(2, work)
    assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")
    assert (tmp_path / "blocking/optimizer.pt").read_bytes() == (tmp_path / "background/optimizer.pt").read_bytes()


@pytest.mark.parametrize(
    "make_model, grid",
    [(split_models.llama, Grid(tp=2)), (Hand(), Grid(pp=2)), (Hand(layers=1, experts=6), Grid(2, dp=2, ep=2))]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            (split_models.llama, Grid(None, tp=2)),
            (Hand(), Grid(tp=2)),
            (split_models.mixtral, Grid(3, dp=2, ep=2)),
        ]
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_model_parallel_background_save_equals_a_blocking_one(tmp_path, make_model, grid):
    def work():
        job = Job(grid, make_model)
        job.train(range(2))
        race(tmp_path, job.save, lambda: job.train(range(2, 5)), lazy=True)

    run_ranks(grid.world, work)
    assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")


@pytest.mark.slow
def test_state_on_nvme_is_copied_in_the_call(tmp_path):
    def work():
        engine = make_engine(test_nvme.nvme(2, tmp_path / "swap"), test_nvme.Wide)
        train(engine, range(2))
        race(tmp_path, engine.save_unified, lambda: train(engine, range(2, 4)), lazy=False)

    run_ranks(2, work)
    assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")


def test_a_state_larger_than_the_cap_streams_through_reused_buffers(tmp_path):
    def work():
        pool.BUFFER_BYTES = 1 << 17
        snapshot.CHUNK_BYTES = safetensors.CHUNK_BYTES = 1 << 16
        assert rank_file.block_bytes(300 * 301 * 4) <= 1 << 16
        model = nn.Sequential(nn.Linear(300, 301), nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last))
        model.register_buffer("flags", torch.ones(3, dtype=torch.bool))
        optimizer = adamw(model.parameters())

        def step():
            sum(param.sin().sum() for param in model.parameters()).backward()
            optimizer.step()

        buffers, take = set(), pool.StagingPool.borrow
        pool.StagingPool.borrow = lambda self, pinned: (buffers.add(buffer := take(self, pinned=pinned)), buffer)[1]
        pool.StagingPool.affordable_bytes = lambda self, ranks: 2 * pool.BUFFER_BYTES
        for _ in range(2):
            step()
            unified_ckpt.save(tmp_path / "blocking", model, optimizer)
            unified_ckpt.save(tmp_path / "background", model, optimizer, async_save=True)
        step()
        assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")
        return len(buffers)

    assert run_ranks(1, work) == [2]


def test_a_failure_is_raised_on_every_rank_at_wait_or_at_the_next_save_and_loses_nothing(tmp_path):
    def work():
        engine, create = (
            make_engine(Layout(2, 2, config={"unified_checkpoint": {"async_save": True}})),
            LocalStore.create,
        )
        train(engine, [0])
        engine.save_unified(tmp_path, "same", keep_last=1).wait()

        def full(store, name, size):
            raise unified_ckpt.StorageError(f"Cannot write {name}: No space left on device.")

        LocalStore.create = full if dist.get_rank() == 1 else create
        train(engine, [1])
        at_wait = error_of(engine.save_unified(tmp_path, "same").wait)
        engine.save_checkpoint(tmp_path)
        train(engine, [2])
        at_next = error_of(engine.save_checkpoint, tmp_path)
        LocalStore.create = create
        assert unified_ckpt.open(tmp_path).step == 1
        engine.save_checkpoint(tmp_path)
        train(engine, [3])
        # A load waits for the save in flight.
        assert engine.load_checkpoint(tmp_path)[0] == f"{tmp_path}/global_step3"
        return at_wait, at_next

    for errors in run_ranks(2, work):
        assert all(kind is unified_ckpt.StorageError and "No space left" in message for kind, message in errors)


def test_state_that_is_edited_before_it_is_copied_fails_the_save(tmp_path):
    def work():
        model, optimizer = wrapped("ddp", seed=1)
        train_plain(model, optimizer, [0])
        with held_back():
            saved = unified_ckpt.save(tmp_path, model, optimizer, async_save=True)
            for state in optimizer.state.values():
                state["exp_avg"].zero_()
        return error_of(saved.wait)

    for kind, message in run_ranks(2, work):
        assert kind is unified_ckpt.JobStateError and "optimizer.exp_avg/" in message
    assert not list(tmp_path.glob("**/*.*"))


def test_too_little_memory_is_refused_at_start_up():
    config = {"unified_checkpoint": {"async_save": True, "async_memory": "10 MB"}}
    kind, message = run_ranks(1, error_of, make_engine, Layout(1, 2, config=config))[0]
    assert kind is unified_ckpt.OptionError and "'async_memory'" in message and "at least 64MiB" in message


def test_trainer_saves_in_the_background_on_separate_disks(tmp_path):
    settings = {"unified_checkpoint_config": {"async_save": True, "async_memory": "1GiB"}, "save_total_limit": 2}

    def work():
        slow_down(0.1)
        return fit("run", "zero3", max_steps=7, **settings)

    record = on_nodes(tmp_path, "ab", work)[0]
    assert names_in(tmp_path / "a/run") == ["checkpoint-6", "checkpoint-7"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a/run/checkpoint-6")
    assert all(torch.equal(param, record.states[6][f"live/{name}"]) for name, param in model.named_parameters())

    unbroken = run_trainer(2, tmp_path / "run", "zero2", max_steps=7, **settings)
    assert_same_run(resumed_copy(tmp_path, 6, 1, "ddp", max_steps=7, **settings), unbroken, after=6)


def test_accelerates_background_save_equals_a_blocking_one(tmp_path):
    def work(name, options):
        job = test_accelerate.prepared("ddp", 1, unified_checkpoint=options)
        test_accelerate.train(*job, range(2))
        with held_back() if options["async_save"] else nullcontext():
            job[0].save_state(tmp_path / name)
            assert (tmp_path / name / "unified_manifest.json").exists() != options["async_save"]
        test_accelerate.train(*job, range(2, 4))
        job[0].load_state(tmp_path / name)

    for name, in_background in (("blocking", False), ("background", True)):
        run_ranks(2, work, name, {"async_save": in_background})
    first, second = (unified_ckpt.open(tmp_path / name) for name in ("blocking", "background"))
    for part in ("weights", "optimizer_state"):
        torch.testing.assert_close(dict(getattr(first, part)), dict(getattr(second, part)), rtol=0, atol=0)


def test_an_optimizer_that_a_graph_may_step_is_copied_in_the_call(tmp_path):
    def work():
        model, optimizer = wrapped("ddp", seed=1)
        train_plain(model, optimizer, range(2))
        optimizer.param_groups[0]["capturable"] = True

        def step_without_hooks():
            for state in optimizer.state.values():
                state["exp_avg"].data.add_(1)

        race(tmp_path, partial(unified_ckpt.save, model=model, optimizer=optimizer), step_without_hooks, lazy=False)

    run_ranks(1, work)
    assert_same_checkpoint(tmp_path / "blocking", tmp_path / "background")


def test_a_forked_child_reports_the_failure_in_its_status(tmp_path):
    (tmp_path / "file").touch()
    for name, status in (("good", 0), ("file/bad", 1)):
        save = partial(unified_ckpt.save, tmp_path / name, nn.Linear(2, 2), async_save=True)
        child = multiprocessing.get_context("fork").Process(target=save)
        child.start()
        child.join()
        assert child.exitcode == status
    unified_ckpt.open(tmp_path / "good").verify()


def test_a_change_of_the_working_directory_does_not_move_the_save(tmp_path):
    def work():
        for name in ("here", "there"):
            (tmp_path / name).mkdir()
        os.chdir(tmp_path / "here")
        engine = make_engine(Layout(1, 2))
        slow_down(0.1)
        saved = engine.save_unified("run", "tag", async_save=True)
        os.chdir(tmp_path / "there")
        return saved.wait().path

    assert run_ranks(1, work) == ["run/tag"] and not list((tmp_path / "there").iterdir())
    unified_ckpt.open(tmp_path / "here/run").verify()


def test_saves_in_and_out_of_inference_mode_share_their_buffers(tmp_path):
    def work():
        engine = make_engine(Layout(1, 2))
        train(engine, range(2))
        engine.save_unified(tmp_path / "blocking")
        for inference in (True, False):
            with torch.inference_mode(inference):
                engine.save_unified(tmp_path / str(inference), async_save=True).wait()
        with torch.inference_mode():
            # What a blocking save does with the small state of a job on a GPU.
            taken = snapshot.Snapshot([], [("made here", torch.arange(3, dtype=torch.uint8))], 0, pool.StagingPool())
            taken.take()
            return bytes(next(taken.entries[0][1].chunks))

    assert run_ranks(1, work) == [bytes([0, 1, 2])]
    for name in ("True", "False"):
        assert_same_checkpoint(tmp_path / "blocking", tmp_path / name)


@pytest.mark.slow
def test_exit_waits_for_the_save_and_reports_its_failure(tmp_path):
    script = """
import sys, time, torch, unified_ckpt
from unified_ckpt.storage import LocalStore
create = LocalStore.create
LocalStore.create = lambda *args: (time.sleep(0.3), create(*args))[1]
model = torch.nn.Linear(2048, 2048)
unified_ckpt.save(sys.argv[1], model, async_save=True)
"""
    (tmp_path / "file").touch()
    good, bad = (
        subprocess.Popen([sys.executable, "-c", script, tmp_path / name], stderr=subprocess.PIPE, text=True)
        for name in ("good", "file/bad")
    )
    assert "The background save of" in bad.communicate()[1] and bad.returncode == 1
    assert (good.communicate()[1], good.returncode) == ("", 0)
    unified_ckpt.open(tmp_path / "good").verify()
