"""`Accelerator.save_state` and `load_state`."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils import ProjectConfiguration
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_linear_schedule_with_warmup

import unified_ckpt
from tests.manager.launches import killed_before
from tests.support import models
from tests.support.engines import Layout, adamw
from tests.support.faults import MANIFEST
from tests.support.ranks import error_of, logged, run_ranks


class Epochs:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


SCHEDULES = {
    "steps times processes": lambda optimizer, world: get_linear_schedule_with_warmup(optimizer, 2 * world, 9 * world),
    "fixed": lambda optimizer, world: LambdaLR(optimizer, lambda tick: 1 / (1 + tick)),
    "stateful": lambda optimizer, world: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9 * world),
}


def prepared(backend, seed, schedule="steps times processes", **keywords):
    world = dist.get_world_size()
    PartialState(cpu=True)
    if backend == "ddp":
        accelerator = Accelerator(cpu=True, **{"unified_checkpoint": True} | keywords)
    else:
        config = Layout(world, int(backend[4]), config={"unified_checkpoint": True}).ds_config()
        accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(config | {"gradient_accumulation_steps": 1}), **keywords
        )
    model = models.build(models.llama, seed)
    optimizer = adamw(models.two_groups(model))
    job = accelerator.prepare(model, optimizer, SCHEDULES[schedule](optimizer, world))
    assert type(job[0]).__name__ == ("DistributedDataParallel" if backend == "ddp" else "DeepSpeedEngine")
    return accelerator, *job


def train(accelerator, model, optimizer, scheduler, steps):
    seen = []
    for step in steps:
        loss = model(**models.batch(step, dist.get_rank(), dist.get_world_size())).loss
        seen += [accelerator.gather(loss.detach()).mean().item(), optimizer.param_groups[1]["lr"]]
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_moves_twice_with_its_schedule(tmp_path, schedule):
    def leg(backend, first, last):
        job, epochs = prepared(backend, seed=first + 1, schedule=schedule), Epochs()
        job[0].register_for_checkpointing(epochs)
        if first:
            job[0].load_state(tmp_path / str(first))
        assert epochs.count == first
        seen, epochs.count = train(*job, range(first, last)), last
        job[0].save_state(tmp_path / str(last))
        return seen

    unbroken = run_ranks(2, leg, "zero2", 0, 8)[0]
    legs = [(2, "zero2", 0, 3), (3, "ddp", 3, 5), (1, "zero3", 5, 8)]
    moved = [value for world, *rest in legs for value in run_ranks(world, leg, *rest)[0]]
    assert moved[::2] == pytest.approx(unbroken[::2], abs=1e-4)
    assert moved[1::2] == pytest.approx(unbroken[1::2], rel=1e-9)
    assert sorted(os.listdir(tmp_path / "3"))[-1] == "unified_manifest.json"


def test_a_schedule_that_counts_batches_keeps_its_position_and_accumulation_starts_afresh(tmp_path):
    def work(resume):
        # Flat where it is saved, so that the learning rate does not tell the position.
        SCHEDULES["batches"] = lambda optimizer, world: LambdaLR(optimizer, lambda tick: min(1, (40 - tick) / 10))
        accelerator, model, optimizer, scheduler = prepared(
            "ddp", 1, "batches", gradient_accumulation_steps=2 + 2 * resume
        )
        accelerator.prepare(torch.utils.data.DataLoader(range(64), batch_size=2 if resume else 4))
        if resume:
            accelerator.load_state(tmp_path)
        boundaries = []
        for step in range(4 if resume else 6):
            with accelerator.accumulate(model):
                train(accelerator, model, optimizer, scheduler, [step])
            boundaries.append(accelerator.sync_gradients)
        accelerator.save_state(tmp_path)
        return scheduler.scheduler.last_epoch, boundaries

    assert run_ranks(2, work, False)[0][0] == 6
    assert run_ranks(1, work, True)[0] == (7, [False, False, False, True])


def test_automatic_names_retention_a_second_model_and_the_environment_switch(tmp_path):
    def work(resume):
        os.environ["UNIFIED_CHECKPOINT"] = "1"
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        job = prepared("ddp", 1 + resume, project_config=project, unified_checkpoint=None)
        teacher = job[0].prepare(models.build(models.Odd, 3 + resume))
        if resume:
            job[0].load_state()
        for step in range(3 * resume, 3 + resume):
            train(*job, [step])
            job[0].save_state()
        return teacher.module.up.weight

    assert torch.equal(run_ranks(2, work, False)[0], run_ranks(1, work, True)[0])
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]
    assert unified_ckpt.open(tmp_path / "checkpoints").optimizer_state["lm_head.weight"]["step"] == 4


@pytest.mark.slow
def test_after_a_kill_in_the_first_save_nothing_is_found_and_nothing_is_loaded(tmp_path):
    def work(seed):
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True)
        accelerator, model, *_ = prepared("ddp", seed, project_config=project)
        if seed == 1:
            with killed_before("replace", MANIFEST):
                accelerator.save_state()
        before = model.module.lm_head.weight.clone()
        kind = error_of(accelerator.load_state)[0]
        assert torch.equal(model.module.lm_head.weight, before)
        return kind, os.path.basename(accelerator.save_state())

    assert run_ranks(1, work, 1, may_die=True) == [None]
    assert run_ranks(1, work, 2) == [(unified_ckpt.CheckpointNotFoundError, "checkpoint_0")]


@pytest.mark.slow
def test_a_save_over_a_stock_one_names_the_stale_optimizer_file(tmp_path):
    def work(switch):
        accelerator, *job = prepared("ddp", 1, unified_checkpoint=switch)
        train(accelerator, *job, range(1))
        with logged() as warnings:
            accelerator.save_state(tmp_path)
        return warnings

    assert run_ranks(1, work, False) == [[]]
    assert any(str(tmp_path / "optimizer.bin") in warning for warning in run_ranks(1, work, True)[0])


def test_switched_off_it_is_stock(tmp_path):
    def off():
        job = prepared("ddp", 1, unified_checkpoint=False)
        job[0].save_state(tmp_path)
        job[0].load_state(tmp_path)

    run_ranks(1, off)
    assert {"model.safetensors", "optimizer.bin"} <= set(os.listdir(tmp_path))


def switched(backend, seed, switch, accumulation=1):
    PartialState(cpu=True)
    keywords = {"cpu": True, "gradient_accumulation_steps": accumulation}
    if backend != "ddp":
        config = Layout(1, int(backend[4])).ds_config() | {"gradient_accumulation_steps": accumulation}
        keywords = {"deepspeed_plugin": DeepSpeedPlugin(config)}
    accelerator = Accelerator(unified_checkpoint=switch, **keywords)
    model = models.build(models.llama, seed)
    optimizer = adamw(models.two_groups(model))
    return accelerator, *accelerator.prepare(model, optimizer, SCHEDULES["fixed"](optimizer, 1))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_a_save_in_mid_accumulation_warns_and_resumes_as_stock_does(tmp_path, backend):
    def work(switch, resume):
        job = accelerator, model, *_ = switched(backend, 1 + resume, switch, accumulation=3)
        seen = []
        if resume:
            accelerator.load_state(tmp_path / str(switch))
        for batch in range(4, 10) if resume else range(4):
            with accelerator.accumulate(model):
                seen += [*train(*job, [batch]), accelerator.sync_gradients]
        with logged() as warnings:
            accelerator.save_state(tmp_path / str(switch))
        return seen, warnings

    results = {(switch, resume): run_ranks(1, work, switch, resume)[0] for switch in (False, True) for resume in (0, 1)}
    (stock, _), (ours, warnings) = results[False, 1], results[True, 1]
    assert ours == stock
    assert sum("half accumulated" in warning for warning in warnings) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_load_hooks_get_the_models_that_stock_gives_them(tmp_path, backend):
    def work(switch):
        accelerator, counts = switched(backend, 1, switch)[0], []

        def take_all(models, folder):
            counts.append(len(models))
            models.clear()

        for _ in range(2):
            accelerator.register_load_state_pre_hook(take_all)
        accelerator.save_state(tmp_path / str(switch))
        accelerator.load_state(tmp_path / str(switch))
        return counts

    assert run_ranks(1, work, True) == run_ranks(1, work, False)


def test_without_safe_serialization_the_model_file_is_stocks(tmp_path):
    def work():
        for switch in (False, True):
            accelerator = Accelerator(cpu=True, unified_checkpoint=switch)
            torch.manual_seed(1)
            model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
            model[1].weight = model[0].weight
            accelerator.prepare(model)
            accelerator.save_state(tmp_path / str(switch), safe_serialization=False)

    run_ranks(1, work)
    stock, ours = (torch.load(tmp_path / name / "pytorch_model.bin") for name in ("False", "True"))
    torch.testing.assert_close(dict(ours), dict(stock), rtol=0, atol=0)
    assert not (tmp_path / "True" / "model.safetensors").exists()
