"""`save_state` with nothing sharded: the main process commits alone, and other ranks add their state if they call."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

import unified_ckpt
from tests.support.faults import flip
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import command
from unified_ckpt import CorruptCheckpointError


class Seen:
    """Registered state that differs by rank."""

    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Loop:
    def __init__(self, seed, switch=True, ignored=()):
        self.accelerator = accelerator = Accelerator(cpu=True, unified_checkpoint=switch)
        torch.manual_seed(seed)
        random.seed(seed)  # alike on all ranks
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.3))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(ignored))
        self.model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        assert isinstance(self.model, DistributedDataParallel)
        self.seen = Seen()
        accelerator.register_for_checkpointing(self.seen)
        torch.manual_seed(100 * seed + dist.get_rank())

    def train(self, steps):
        for _ in range(steps):
            loss = self.model(torch.randn(6, 4) * random.random()).pow(3).sum()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.seen.total += loss.item()

    def state(self):
        moments = [state["exp_avg"].tolist() for state in self.optimizer.state.values()]
        return {key: value.tolist() for key, value in self.model.state_dict().items()}, moments, self.seen.total


def test_under_is_main_process_it_waits_for_nobody_and_resumes_as_stock_does(tmp_path):
    def work():
        ends = {}
        for name, switch in (("stock", False), ("ours", {"timeout": 20})):
            loop = Loop(1, switch)
            for step in (1, 2):
                loop.train(1)
                if loop.accelerator.is_main_process:
                    loop.accelerator.save_state(tmp_path / name / f"step-{step}")
            dist.barrier()
            loop = Loop(2, switch)
            with logged() as warnings:
                loop.accelerator.load_state(tmp_path / name / "step-2")
            loop.train(2)
            ends[name] = loop.state()
        return ends, warnings

    results = run_ranks(2, work)
    assert all(ends["ours"] == ends["stock"] for ends, _ in results)
    assert "saved without rank 1" in results[0][1][0]
    stock, ours = (load_file(tmp_path / name / "step-2" / "model.safetensors") for name in ("stock", "ours"))
    assert stock.keys() == ours.keys() and all(torch.equal(stock[key], ours[key]) for key in stock)


@pytest.mark.parametrize("options", [{}, {"async_save": True}], ids=str)
def test_ranks_that_call_get_their_own_state_back(tmp_path, options):
    def work(seed):
        loop = Loop(seed, {"keep_last": 1, **options})
        if seed == 1:
            loop.train(1)
            if loop.accelerator.is_main_process:  # a call that the others miss must not be taken for their next
                loop.accelerator.save_state(tmp_path / "run" / "1")
            for step in (2, 3):
                loop.train(1)
                loop.accelerator.save_state(tmp_path / "run" / str(step))
            assert unified_ckpt.open(tmp_path / "run" / "3").world_size == 2
        with logged() as warnings:
            if seed > 1:
                loop.accelerator.load_state(tmp_path / ("copy" if seed == 2 else "run/3"))
        at_save = loop.state(), random.getstate(), torch.get_rng_state().tolist()
        loop.train(2)
        return at_save, loop.state(), warnings

    unbroken = run_ranks(2, work, 1)
    assert unbroken[0][0] != unbroken[1][0]
    assert [name for name in os.listdir(tmp_path / "run") if (tmp_path / "run" / name).is_dir()] == ["3"]
    command("convert", tmp_path / "run" / "3", tmp_path / "copy")
    assert run_ranks(2, work, 2) == unbroken
    if options:
        return
    moved = run_ranks(3, work, 3)
    assert all(at_save[:2] == unbroken[0][0][:2] for at_save, _, _ in moved)
    assert len({str(at_save[2]) for at_save, _, _ in moved}) == 3
    assert "running_mean" in moved[0][2][0] and "registered object 0" in moved[0][2][0]
    flip(next((tmp_path / "copy").glob("unified-*/added-00001.bin")))
    assert error_of(unified_ckpt.open(tmp_path / "copy").verify)[0] is CorruptCheckpointError
    for kind, message in run_ranks(2, error_of, work, 2):
        assert kind is CorruptCheckpointError and "added-00001.bin" in message


def test_a_hook_gets_real_weights_and_a_parameter_that_ddp_ignores_needs_all_ranks(tmp_path):
    def work():
        loop, given = Loop(1, ignored=["0.weight"]), []
        loop.accelerator.register_save_state_pre_hook(lambda models, weights, folder: given.append(weights.pop()))
        loop.train(2)
        loop.accelerator.save_state(tmp_path)
        assert torch.equal(given[0]["0.bias"], loop.model.module[0].bias)
        resumed = Loop(2, ignored=["0.weight"])
        resumed.accelerator.load_state(tmp_path)
        assert resumed.state() == loop.state()

    run_ranks(2, work)
    assert unified_ckpt.open(tmp_path).world_size == 2 and not (tmp_path / "model.safetensors").exists()
