"""`save` and `load` for plain PyTorch loops, and moving between those and DeepSpeed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, assert_continues, resume_run, save_run
from tests.support.oracle import assert_same_state, torch_state
from tests.support.plain import following, train_plain, wrapped
from tests.support.ranks import error_of, run_ranks


def saving(backend, folder):
    model, optimizer = wrapped(backend, seed=1)
    train_plain(model, optimizer, range(3))
    unified_ckpt.save(folder, model, optimizer, step=3).wait()
    unified_ckpt.gather_optimizer(folder / "whole.pt", model, optimizer)
    return following(model, optimizer)


def resuming(backend, folder):
    model, optimizer = wrapped(backend, seed=2)
    train_plain(model, optimizer, [9])
    with torch.no_grad():
        model(**models.batch(8))
    unified_ckpt.load(folder, model, optimizer)
    return following(model, optimizer)


@pytest.mark.parametrize(
    "saved, others",
    [
        ((2, "ddp"), [(3, "fsdp2")]),
        pytest.param((3, "fsdp2"), [(4, "hsdp"), (1, "ddp")], marks=pytest.mark.slow),
        pytest.param((4, "hsdp"), [(2, "fsdp2")], marks=pytest.mark.slow),
    ],
)
def test_any_backend_resumes_on_any_other(tmp_path, saved, others):
    unbroken = run_ranks(saved[0], saving, saved[1], tmp_path)[0]
    for world, backend in [saved, *others]:
        resumed = run_ranks(world, resuming, backend, tmp_path)[0]
        assert_continues(resumed, unbroken, 0 if (world, backend) == saved else 1e-4)
    assert_continues(resume_run(Layout(2, 3), tmp_path, models.llama), unbroken, 1e-4)
    for name, values in torch.load(tmp_path / "whole.pt", weights_only=True)["state"].items():
        assert torch.equal(values["exp_avg"], unbroken.state[f"exp_avg/{name}"])


def test_a_zero_checkpoint_resumes_without_deepspeed(tmp_path):
    unbroken = save_run(Layout(2, 2), tmp_path, models.llama)
    assert_continues(run_ranks(3, resuming, "fsdp2", tmp_path)[0], unbroken, 1e-4)


def test_one_process_with_no_group_keeps_every_dtype_shape_and_memory_format(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5)).to(memory_format=torch.channels_last)
        model.scale, model.nothing = nn.Parameter(torch.rand(())), nn.Parameter(torch.empty(0, 3))
        model.register_buffer("mask", torch.rand(9) > 0.5)
        model.register_buffer("odd", torch.rand(5, 4).to(torch.float8_e4m3fn).t())
        model.register_buffer("phase", torch.rand(3, dtype=torch.complex64))
        optimizer = torch.optim.NAdam(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        return model, optimizer, scheduler, torch.amp.GradScaler("cpu", growth_interval=2)

    def run(model, optimizer, scheduler, scaler):
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale((model(torch.randn(2, 3, 4, 4)) * model.scale).sin().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return torch_state(model, optimizer) | {"scale": torch.tensor(scaler.get_scale())}

    def work():
        dist.destroy_process_group()
        first, second = build(1), build(2)
        run(*first)
        unified_ckpt.save(tmp_path / "step-3", *first[:2], {"epoch": 1}, scheduler=first[2], scaler=first[3])
        expected = run(*first)
        path, client_state = unified_ckpt.load(tmp_path, *second[:2], scheduler=second[2], scaler=second[3])
        assert (path, client_state) == (f"{tmp_path}/step-3", {"epoch": 1})
        got = run(*second)
        assert torch.equal(got.pop("weight/odd").float(), expected.pop("weight/odd").float())
        assert_same_state(got, expected)
        assert second[0][0].weight.is_contiguous(memory_format=torch.channels_last)

    run_ranks(1, work)


def test_a_missing_schedule_is_an_error_and_a_half_load_blocks_the_optimizer(tmp_path):
    def work():
        model, optimizer = wrapped("ddp", seed=1)
        train_plain(model, optimizer, [0])
        unified_ckpt.save(tmp_path, model, optimizer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        assert "no scheduler state" in error_of(unified_ckpt.load, tmp_path, model, optimizer, scheduler=scheduler)[1]
        file = next(tmp_path.glob("*/rank-00000.safetensors"))
        whole = file.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        file.write_bytes(whole[:start] + bytes([whole[start] ^ 1]) + whole[start + 1 :])
        assert error_of(unified_ckpt.load, tmp_path, model, optimizer)[0] is unified_ckpt.CorruptCheckpointError
        assert error_of(optimizer.step)[0] is unified_ckpt.JobStateError
        file.write_bytes(whole)
        unified_ckpt.load(tmp_path, model, optimizer)
        optimizer.step()

    run_ranks(1, work)


def test_fsdp1_is_refused(tmp_path):
    def work():
        return error_of(
            unified_ckpt.save, tmp_path, FullyShardedDataParallel(models.Odd(), device_id=torch.device("cpu"))
        )

    for kind, message in run_ranks(2, work):
        assert kind is unified_ckpt.UnsupportedError and "Use FSDP2" in message


def test_state_that_belongs_to_no_parameter_returns(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
            super().step()

    def work():
        first, second = models.llama(), models.llama()
        optimizers = [Counting(model.parameters(), momentum=0.9) for model in (first, second)]
        train_plain(first, optimizers[0], range(3))
        unified_ckpt.save(tmp_path, first, optimizers[0])
        unified_ckpt.load(tmp_path, second, optimizers[1])
        return optimizers[1].state["k"].item()

    assert run_ranks(1, work) == [3]


def test_equal_steps_are_stored_once_and_come_back_as_separate_tensors(tmp_path):
    def work():
        model, optimizer = wrapped("ddp", seed=1)
        train_plain(model, optimizer, range(2))
        unified_ckpt.save(tmp_path, model, optimizer)

    run_ranks(1, work)
    steps = [state["step"] for state in unified_ckpt.open(tmp_path).optimizer_state.values()]
    assert len(steps) > 1 and {step.add_(1).item() for step in steps} == {3}
