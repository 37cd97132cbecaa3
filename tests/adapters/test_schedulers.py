"""Schedulers that hold other schedulers, functions or state of their own go on as if unbroken."""

import json

import pytest
import torch
from accelerate import Accelerator
from torch.optim import lr_scheduler

import unified_ckpt
from tests.differential.loops import WarmupThenDecay
from tests.support.engines import Layout, make_engine, train
from tests.support.faults import MANIFEST
from tests.support.ranks import error_of, logged, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class WarmupBefore(lr_scheduler.LRScheduler):
    """With torch's default `state_dict()`, which lists the inner scheduler and the function themselves."""

    def __init__(self, optimizer, after_scheduler, ramp=lambda step: (step + 1) / 3):
        self.after_scheduler, self.ramp = after_scheduler, ramp
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]

    def step(self):
        if self.last_epoch < 2:
            super().step()
        else:
            self.after_scheduler.step()


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)


SCHEDULERS = {
    "its own state_dict": WarmupThenDecay,
    "torch's default state_dict": lambda optimizer: WarmupBefore(optimizer, cosine(optimizer)),
    "two deep": lambda optimizer: WarmupBefore(optimizer, WarmupBefore(optimizer, cosine(optimizer))),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), cosine(optimizer)], [3]
    ),
}


def build(make, reverse=False):
    model = torch.nn.Linear(1, 1)
    groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.25}]
    optimizer = torch.optim.SGD(groups[::-1] if reverse else groups)
    return model, optimizer, make(optimizer)


def rates(optimizer, scheduler, steps):
    """After each step: the weight's rate and the bias's."""
    found = []
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
        found.append({group["params"][0].ndim: group["lr"] for group in optimizer.param_groups})
    return found


@pytest.mark.parametrize("reverse", [False, True], ids=["same groups", "groups in another order"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_rates_go_on(tmp_path, name, reverse):
    model, optimizer, scheduler = build(SCHEDULERS[name])
    rates(optimizer, scheduler, 6)
    unified_ckpt.save(tmp_path, model, optimizer, scheduler=scheduler)
    expected = rates(optimizer, scheduler, 5)
    model, optimizer, scheduler = build(SCHEDULERS[name], reverse)
    unified_ckpt.load(tmp_path, model, optimizer, scheduler=scheduler)
    assert rates(optimizer, scheduler, 5) == expected
    holds_objects = isinstance(scheduler, WarmupBefore)
    assert json.loads((tmp_path / MANIFEST).read_text())["version"] == (2 if holds_objects else 1)


def test_a_wrapper_inside_accelerates_wrapper_keeps_its_state(tmp_path):
    def prepared():
        accelerator = Accelerator(cpu=True, unified_checkpoint=True)
        return accelerator, *accelerator.prepare(*build(WarmupThenDecay))[1:]

    def work():
        accelerator, optimizer, scheduler = prepared()
        rates(optimizer, scheduler, 4)
        accelerator.save_state(tmp_path)
        expected = rates(optimizer, scheduler, 3)
        accelerator, optimizer, scheduler = prepared()
        accelerator.load_state(tmp_path)
        assert type(scheduler).__name__ == "AcceleratedScheduler"
        assert rates(optimizer, scheduler, 3) == expected

    run_ranks(1, work)


def test_a_scheduler_without_the_saved_inner_one_is_refused(tmp_path):
    model, optimizer, scheduler = build(SCHEDULERS["torch's default state_dict"])
    unified_ckpt.save(tmp_path, model, optimizer, scheduler=scheduler)
    model, optimizer, scheduler = build(lambda optimizer: WarmupBefore(optimizer, None))
    kind, message = error_of(unified_ckpt.load, tmp_path, model, optimizer, scheduler=scheduler)
    assert kind is unified_ckpt.MismatchError and "state_dict()['after_scheduler']" in message


@pytest.mark.slow
def test_another_of_deepspeeds_schedulers_goes_on_from_the_step_as_in_stock(tmp_path):
    def rates(switch):
        def engine(kind, **more):
            scheduler = {"type": kind, "params": {"warmup_num_steps": 2, **more}}
            return make_engine(Layout(1, 1, config={"unified_checkpoint": switch, "scheduler": scheduler}))

        train(first := engine("WarmupLR"), range(4))
        first.save_checkpoint(tmp_path / str(switch))
        second = engine("WarmupDecayLR", total_num_steps=9)
        with logged() as warnings:
            second.load_checkpoint(tmp_path / str(switch))
        train(second, range(4, 6))
        return second.get_lr(), len(warnings)

    (stock, _), ours = run_ranks(1, lambda: [rates(False), rates(True)])[0]
    assert ours == (stock, 1)
