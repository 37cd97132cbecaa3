"""Accelerate with several models, optimizers and schedulers."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import unified_ckpt
from tests.support import models
from tests.support.engines import adamw
from tests.support.faults import data_file, flip
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import CorruptCheckpointError, MismatchError, OptionError, StorageError

# Saved in format 1 on two ranks, with the true state of both models beside it.
KEPT = Path(__file__).parents[1] / "kept" / "v1-accelerate"
# For two models and a loose parameter: the parameters of each optimizer.
SETUPS = {
    "one each": lambda first, second, loose: [[*first], [*second]],
    "one for both": lambda first, second, loose: [[*first, *second]],
    "with a loose parameter": lambda first, second, loose: [[*first, loose], [*second]],
    "one with no model": lambda first, second, loose: [[*first], [loose], [*second]],
    "two for one model": lambda first, second, loose: [first[:3], first[3:], [*second]],
}


class Job:
    def __init__(self, seed, setup="one each", unified=True, **keywords):
        self.accelerator = accelerator = Accelerator(cpu=True, unified_checkpoint=unified, **keywords)
        first, second = models.build(models.Odd, seed), models.build(models.Odd, seed + 50)
        self.loose = torch.nn.Parameter(torch.rand(3)) if "loose" in setup or "no model" in setup else torch.ones(3)
        optimizers = [adamw(p) for p in SETUPS[setup](list(first.parameters()), list(second.parameters()), self.loose)]
        first, second, *self.optimizers = accelerator.prepare(first, second, *optimizers)
        self.models, self.schedulers = [first, second], []
        assert isinstance(first, torch.nn.parallel.DistributedDataParallel)

    def train(self, steps):
        losses = []
        for step in steps:
            batch = models.batch(step, dist.get_rank(), dist.get_world_size())
            loss = sum(model(**batch)["loss"] for model in self.models) + self.loose.square().sum()
            self.accelerator.backward(loss)
            for thing in (*self.optimizers, *self.schedulers):
                thing.step()
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            losses.append(self.accelerator.gather(loss.detach()).mean().item())
        return losses

    def state(self):
        pairs = enumerate(zip(self.models, self.optimizers))
        return {f"{key} of {n}": value for n, pair in pairs for key, value in torch_state(*pair).items()}


@pytest.mark.slow
def test_any_arrangement_of_optimizers_goes_from_two_ranks_to_three(tmp_path):
    def work(seed):
        losses = {}
        for setup in SETUPS:
            job = Job(seed, setup)
            if seed == 1:
                job.train(range(3))
                job.accelerator.save_state(tmp_path / setup)
            else:
                job.accelerator.load_state(tmp_path / setup)
            losses[setup] = job.train(range(3, 6))
        return losses

    unbroken, resumed = run_ranks(2, work, 1)[0], run_ranks(3, work, 2)[0]
    for setup in SETUPS:
        assert resumed[setup] == pytest.approx(unbroken[setup], abs=1e-4), setup
    assert list(unified_ckpt.open(tmp_path / "one with no model").parts) == ["model_1", "optimizer_1"]


def test_two_schedulers_on_one_optimizer_and_an_optimizer_alone(tmp_path):
    def work(resume):
        accelerator, param = Accelerator(cpu=True, unified_checkpoint=True), torch.nn.Parameter(torch.rand(3))
        optimizer = adamw([param])
        schedulers = LambdaLR(optimizer, lambda step: 1 / (1 + step)), ExponentialLR(optimizer, 0.9)
        optimizer, *schedulers = accelerator.prepare(optimizer, *schedulers)
        for step in range(3 if resume else 0, 6):
            if step == 3:
                (accelerator.load_state if resume else accelerator.save_state)(tmp_path)
            accelerator.backward(param.square().sum())
            for thing in (optimizer, *schedulers):
                thing.step()
            optimizer.zero_grad()
        return param.tolist(), [scheduler.state_dict()["last_epoch"] for scheduler in schedulers]

    assert run_ranks(1, work, False) == run_ranks(1, work, True)


def test_a_failed_save_leaves_both_models_of_the_one_before(tmp_path):
    def work():
        job = Job(1)
        job.train([0])
        job.accelerator.save_state(tmp_path)
        before, limits = job.state(), resource.getrlimit(resource.RLIMIT_FSIZE)
        job.train([1])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (data_file(tmp_path, 0).stat().st_size * 3 // 4, limits[1]))
        assert error_of(job.accelerator.save_state, tmp_path)[0] is StorageError
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        job.accelerator.load_state(tmp_path)
        assert_same_state(job.state(), before)
        return before

    weight = run_ranks(1, work)[0]["weight/up.weight of 1"]
    assert torch.equal(unified_ckpt.open(tmp_path / "model_1").weights["up.weight"], weight)


def test_after_a_fallback_automatic_names_go_on_and_stock_can_list_the_folder(tmp_path):
    def job(seed, **keywords):
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        return Job(seed, project_config=project, **keywords)

    def first():
        saver = job(1)
        for step in range(2):
            saver.train([step])
            saver.accelerator.save_state()
        flip(data_file(tmp_path / "checkpoints" / "checkpoint_1", 0))

    def second():
        assert error_of(job(2).accelerator.save_state)[0] is OptionError
        resumed = job(2)
        with logged() as said:
            resumed.accelerator.load_state()
        resumed.train([1])
        resumed.accelerator.save_state()
        assert "checkpoint_1" in said[0] and sorted(os.listdir(tmp_path / "checkpoints")) == [
            "checkpoint_0",
            "checkpoint_2",
        ]
        (stock := job(3, unified=False)).accelerator.load_state()
        assert_same_state(stock.state(), resumed.state())
        stock.accelerator.save_state()

    run_ranks(1, first)
    run_ranks(1, second)


def test_format_one_with_a_folder_for_the_second_model_loads_opens_and_is_replaced(tmp_path):
    true, folder = load_file(KEPT / "state.safetensors"), shutil.copytree(KEPT / "checkpoint", tmp_path / "last")
    unified_ckpt.open(folder).verify()
    for second in (unified_ckpt.open(folder).parts["model_1"], unified_ckpt.open(folder / "model_1")):
        assert torch.equal(second.weights["up.weight"], true["weight/up.weight of 1"])

    def work():
        job = Job(2)
        job.accelerator.load_state(folder)
        assert_same_state(job.state(), true)
        job.train([3])
        job.accelerator.save_state(folder)
        return job.state()["weight/up.weight of 1"]

    weight = run_ranks(3, work)[0]
    assert not (folder / "model_1").exists()
    assert torch.equal(unified_ckpt.open(folder / "model_1").weights["up.weight"], weight)


def test_verify_covers_the_second_models_folder(tmp_path):
    folder = shutil.copytree(KEPT / "checkpoint", tmp_path / "last")
    flip(data_file(folder / "model_1", 1))
    assert error_of(lambda: unified_ckpt.open(folder).verify())[0] is CorruptCheckpointError


def test_a_model_that_was_not_saved_is_named(tmp_path):
    def work():
        Job(1).accelerator.save_state(tmp_path)
        job = Job(2)
        job.accelerator.prepare(models.Odd())
        return error_of(job.accelerator.load_state, tmp_path)

    kind, message = run_ranks(1, work)[0]
    assert kind is MismatchError and "'model_2'" in message and "'model_1'" in message


@pytest.mark.parametrize("setup", ["one for both", "with a loose parameter"])
def test_a_script_with_no_optimizer_loads_the_models_that_one_stepped(tmp_path, setup):
    def work():
        job = Job(1, setup)
        job.train(range(1))
        job.accelerator.save_state(tmp_path)
        accelerator = Accelerator(cpu=True, unified_checkpoint=True)
        evaluated = accelerator.prepare(models.build(models.Odd, 2), models.build(models.Odd, 3))
        accelerator.load_state(tmp_path)
        for model, trained in zip(evaluated, job.models):
            torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)

    run_ranks(1, work)
