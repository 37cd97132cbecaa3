"""What a script's own hooks and functions do in `save_state`, with the switch off and on."""

import math
from dataclasses import dataclass

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

import unified_ckpt
from tests.support.ranks import error_of, logged, run_ranks


def new_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


def step(accelerator, model, optimizer):
    accelerator.backward(model(torch.ones(2, 4)).abs().sum())
    optimizer.step()
    optimizer.zero_grad()


class Restarts:
    """Cycles of a cosine, each twice as long as the last."""

    def __init__(self):
        self.starts, self.length = [0], 4

    def __call__(self, tick):
        while tick >= self.starts[-1] + self.length:
            self.starts.append(self.starts[-1] + self.length)
            self.length *= 2
        return math.cos((tick - self.starts[-1]) / self.length)


def restarts_in_a_closure():
    start, length = 0, 4

    def factor(tick):
        nonlocal start, length
        while tick >= start + length:
            start, length = start + length, length * 2
        return math.cos((tick - start) / length)

    return factor


@dataclass(frozen=True)
class Decay:
    factor: float

    def __call__(self, tick):
        return self.factor**tick


def test_a_save_leaves_the_state_of_a_schedules_function_alone(tmp_path):
    def rates(make_function, switch):
        accelerator, model = Accelerator(cpu=True, unified_checkpoint=switch), new_model()
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, LambdaLR(optimizer, make_function()))
        assert isinstance(model, DistributedDataParallel)
        seen = []
        for _ in range(6):
            step(accelerator, model, optimizer)
            scheduler.step()
            seen += scheduler.get_last_lr()
            if switch:
                accelerator.save_state(tmp_path)
        return seen

    def work():
        for make_function in (Restarts, restarts_in_a_closure, lambda: Restarts().__call__, lambda: Decay(0.9)):
            assert rates(make_function, True) == rates(make_function, False)

    run_ranks(1, work)


def replaces(models, weights, folder):
    weights[0] = {name: tensor.half() for name, tensor in weights[0].items()}


def deletes_a_key(models, weights, folder):
    del weights[0][min(weights[0])]


@pytest.mark.parametrize("hook", [replaces, deletes_a_key])
def test_the_model_file_holds_what_a_hook_leaves_in_the_weights(tmp_path, hook):
    def saved(switch):
        accelerator, model = Accelerator(cpu=True, unified_checkpoint=switch), new_model()
        model[0].requires_grad_(False).peft_config = {"default": None}
        accelerator.prepare(model, torch.optim.AdamW(model[1].parameters()))
        accelerator.register_save_state_pre_hook(hook)
        return load_file(f"{accelerator.save_state(tmp_path / str(switch))}/model.safetensors")

    run_ranks(1, lambda: torch.testing.assert_close(saved(True), saved(False), rtol=0, atol=0))
    unified_ckpt.open(tmp_path / "True").verify()
    assert "0.weight" in unified_ckpt.open(tmp_path / "True").weights


@pytest.mark.parametrize("mark", ["quant_state", "peft_config"])
def test_the_frozen_base_of_a_model_that_a_hook_takes_is_left_out(tmp_path, mark):
    def job(seed):
        accelerator, model = Accelerator(cpu=True, unified_checkpoint=True), new_model(seed)
        model[0].requires_grad_(False)
        setattr(model[0].weight if mark == "quant_state" else model, mark, {"default": None})
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model[1].parameters()))

    def work():
        step(*(first := job(1)))
        first[0].save_state(tmp_path)
        (second := job(2))[0].load_state(tmp_path)
        assert torch.equal(first[1].module[1].weight, second[1].module[1].weight)

    run_ranks(1, work)
    assert sorted(unified_ckpt.open(tmp_path).weights) == ["1.bias", "1.weight"]


def test_auto_resume_is_said_to_do_nothing():
    def work():
        accelerator, model = Accelerator(cpu=True, unified_checkpoint={"auto_resume": True}), new_model()
        with logged() as warnings:
            accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        return warnings

    assert ["'auto_resume' is an option of Trainer" in warning for warning in run_ranks(1, work)[0]] == [True]


def test_a_lazy_module_is_refused_by_name(tmp_path):
    kind, message = error_of(unified_ckpt.save, tmp_path, torch.nn.Sequential(torch.nn.LazyLinear(2)))
    assert kind is unified_ckpt.UnsupportedError and "0.weight has no shape" in message
