"""Engine resumes that go wrong in other tools: optimizers, groups, schedules and counters."""

import argparse
import functools

import numpy as np
import pytest
import torch
from deepspeed.utils import safe_get_full_optimizer_state
from torch import nn
from transformers.optimization import Adafactor

import unified_ckpt
from tests.support import models
from tests.support.engines import (
    OFFLOAD,
    Layout,
    adamw,
    assert_continues,
    make_engine,
    micro_step,
    resume_run,
    save_run,
    train,
)
from tests.support.oracle import assert_same_state, engine_state
from tests.support.plain import following, train_plain
from tests.support.ranks import error_of, logged, run_ranks


@pytest.mark.slow
def test_a_group_with_fewer_elements_than_ranks(tmp_path):
    def groups(model):
        return [{"params": [model.gain], "lr": 0.1}, {"params": [p for p in model.parameters() if p is not model.gain]}]

    unbroken = save_run(Layout(4, 2), tmp_path, groups=groups)
    assert_continues(resume_run(Layout(3, 3), tmp_path, groups=groups), unbroken, 1e-4)
    unbroken = save_run(Layout(3, 3), tmp_path, groups=groups)
    assert_continues(resume_run(Layout(2, 1), tmp_path, groups=groups), unbroken, 1e-4)


def test_each_group_gets_its_settings_back_in_whatever_order_it_is_listed(tmp_path):
    def other_groups(model):
        return [{**group, "lr": 1.0, "weight_decay": 0.7} for group in reversed(models.two_groups(model))]

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

    layout = Layout(2, 3, zero={"sub_group_size": 10})
    unbroken = save_run(layout, tmp_path, lr_scheduler=schedule)
    assert_continues(resume_run(layout, tmp_path, groups=other_groups, lr_scheduler=schedule), unbroken, 1e-6)


def test_parameters_that_disagree_cannot_share_a_flat_tensor(tmp_path):
    class Sometimes(models.Odd):
        def forward(self, **inputs):
            # No gradient in the first step.
            self.gain.requires_grad_(bool(calls))
            calls.append(True)
            return super().forward(**inputs)

    calls = []
    save_run(Layout(1, 0), tmp_path, Sometimes)

    def work():
        merged = make_engine(Layout(2, 2), groups=lambda model: [{"params": list(model.parameters())}])
        before = engine_state(merged)
        refusal = error_of(merged.load_unified, tmp_path)
        assert_same_state(engine_state(merged), before)
        with logged() as warnings:
            merged.load_unified(tmp_path, strict=False)
        return refusal, warnings, engine_state(merged)["step/gain"]

    (kind, message), warnings, step = run_ranks(2, work)[0]
    assert kind is unified_ckpt.MismatchError
    assert "has step 3.0 and gain has 2.0" in message and "weight_decay" in message
    assert step == 3 and len([warning for warning in warnings if "share one" in warning]) == 2


class StepInGroups(torch.optim.Optimizer):
    """Adam as Apex keeps it."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-2, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + bool(group["params"])
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state.update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                mean = state["exp_avg"].lerp_(param.grad, 0.1) / (1 - 0.9 ** group["step"])
                square = state["exp_avg_sq"].lerp_(param.grad**2, 0.001) / (1 - 0.999 ** group["step"])
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * mean / (square.sqrt() + 1e-8))


StepInGroups.__name__ = "FusedAdam"


@pytest.mark.slow
def test_a_step_that_is_kept_in_the_groups(tmp_path):
    layout = Layout(2, 0, "bf16", optimizer=StepInGroups)
    unbroken = save_run(layout, tmp_path / "a")
    assert_continues(resume_run(layout, tmp_path / "a"), unbroken, 0)

    unbroken = save_run(Layout(2, 2, optimizer=StepInGroups), tmp_path / "b")
    assert_continues(resume_run(Layout(3, 3, optimizer=StepInGroups), tmp_path / "b"), unbroken, 1e-4)
    as_adamw = resume_run(Layout(3, 2), tmp_path / "b")
    assert as_adamw.state["step/gain"] == 3 and as_adamw.losses == pytest.approx(unbroken.losses, abs=1e-4)
    unbroken = save_run(Layout(2, 2), tmp_path / "c")
    back = resume_run(Layout(1, 1, optimizer=StepInGroups), tmp_path / "c", used=False)
    assert back.losses == pytest.approx(unbroken.losses, abs=1e-4)


@pytest.mark.slow
def test_fused_adam_at_stage_0_counts_on_its_last_parameter_only(tmp_path):
    fused = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
    unbroken = save_run(Layout(2, 0, config=fused), tmp_path)
    assert resume_run(Layout(2, 0, config=fused), tmp_path).losses == unbroken.losses
    sharded = resume_run(Layout(3, 2, config=fused), tmp_path)
    assert sharded.state["step/gain"] == 3 and sharded.losses == pytest.approx(unbroken.losses, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_adafactor_is_exact_where_it_is_cut_alike_and_refused_elsewhere(tmp_path, stage):
    adafactor = functools.partial(Adafactor, lr=1e-2, relative_step=False)
    layout = Layout(2, stage, optimizer=adafactor)
    unbroken, resumed = save_run(layout, tmp_path), resume_run(layout, tmp_path)
    assert resumed.losses == unbroken.losses
    assert_same_state(resumed.final, unbroken.final)

    def work():
        return error_of(make_engine(Layout(3, 2, optimizer=adafactor)).load_unified, tmp_path)

    for kind, message in run_ranks(3, work):
        assert kind is unified_ckpt.MismatchError and "Adafactor keeps RMS, exp_avg_sq" in message


def test_another_kind_of_optimizer_is_refused(tmp_path):
    save_run(Layout(1, 2, optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9)), tmp_path)
    kind, message = run_ranks(1, lambda: error_of(make_engine(Layout(1, 2)).load_unified, tmp_path))[0]
    assert kind is unified_ckpt.MismatchError and "SGD wrote the optimizer state" in message


def test_a_layer_that_never_gets_a_gradient_starts_fresh(tmp_path):
    class WithSpare(models.Odd):
        def __init__(self):
            super().__init__()
            self.spare = nn.Linear(3, 3)

    def plain():
        # DeepSpeed would give the layer zero gradients, and so some state.
        model = models.build(WithSpare, 1)
        optimizer = adamw(models.two_groups(model))
        train_plain(model, optimizer, range(3))
        unified_ckpt.save(tmp_path, model, optimizer)
        return following(model, optimizer)

    unbroken = run_ranks(1, plain)[0]
    assert "exp_avg/spare.weight" not in unbroken.state
    resumed = resume_run(Layout(2, 2), tmp_path, WithSpare)
    assert not resumed.state["exp_avg/spare.weight"].any() and not resumed.state["exp_avg_sq/spare.bias"].any()
    assert_same_state(resumed.state, unbroken.state, skip=["exp_avg/spare", "exp_avg_sq/spare", "step/spare"])
    assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-4)


@pytest.mark.parametrize("saved, resumed", [(Layout(2, 2), Layout(3, 3)), (Layout(2, 3), Layout(1, 1))])
def test_a_save_before_the_first_step_clears_a_used_optimizer(tmp_path, saved, resumed):
    unbroken = save_run(saved, tmp_path, steps=0)
    assert_continues(resume_run(resumed, tmp_path), unbroken, 1e-4)


class HoldsGroups:
    def __init__(self, optimizer):
        self.groups, self.count = optimizer.param_groups, 0

    def step(self):
        self.count += 1
        for group in self.groups:
            group["lr"] = 1e-2 / (1 + self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_scheduler_that_holds_the_groups_keeps_moving_them(tmp_path):
    unbroken = save_run(Layout(2, 2), tmp_path, lr_scheduler=HoldsGroups)
    assert_continues(resume_run(Layout(3, 3), tmp_path, lr_scheduler=HoldsGroups), unbroken, 1e-5)


def test_counters_loss_scale_and_client_state_return_through_the_stock_methods(tmp_path):
    config = {"unified_checkpoint": True, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}
    client_state = {"args": argparse.Namespace(rate=0.1), "seen": np.arange(3), "best": np.float32(2), "tags": {"a"}}

    def view(engine):
        scaler = engine.optimizer.loss_scaler
        counters = engine.global_steps, engine.global_samples, engine.skipped_steps
        return counters, scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter, engine.get_lr()

    def saving():
        engine = make_engine(Layout(2, 2, "fp16", config=config), seed=1)
        assert engine.load_checkpoint(tmp_path) == (None, None)
        assert error_of(engine.load_unified, tmp_path)[0] is unified_ckpt.CheckpointNotFoundError
        engine.backward(engine(**models.batch(0))["loss"] * float("inf"))
        engine.step()
        train(engine, range(6))
        assert engine.save_checkpoint(tmp_path, client_state=client_state) is True
        return view(engine)

    def resuming():
        engine = make_engine(Layout(3, 3, "fp16", config=config | {"unified_checkpoint": False}), seed=2)
        path, loaded = engine.load_checkpoint(tmp_path)
        assert path == f"{tmp_path}/global_step7" and engine.loaded_checkpoint_dp_world_size == 2
        assert loaded.keys() == client_state.keys() and all(np.all(loaded[k] == v) for k, v in client_state.items())
        return view(engine)

    saved = run_ranks(2, saving)[0]
    assert saved[0] == (7, 84, 1) and saved[1] != 2**6
    assert run_ranks(3, resuming)[0] == saved
    assert (tmp_path / "latest").read_text() == "global_step7"


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        Layout(2, 0),
        Layout(2, 1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}, wrapper="BF16_Optimizer"),
        Layout(2, 1),
        Layout(2, 2),
        Layout(2, 2, zero=OFFLOAD),
        Layout(2, 3),
        Layout(2, 3, zero=OFFLOAD),
    ],
    ids=str,
)
def test_half_accumulated_gradients_stop_a_save_and_are_dropped_by_a_load(tmp_path, layout):
    layout.config["gradient_accumulation_steps"] = 3

    def work():
        engine = make_engine(layout)
        train(engine, range(2))
        engine.save_unified(tmp_path)
        expected = train(engine, range(2, 4))
        micro_step(engine, models.batch(9, 0, 6))
        refusal = error_of(engine.save_unified, tmp_path)
        engine.load_unified(tmp_path)
        assert train(engine, range(2, 4)) == expected
        return refusal

    for kind, message in run_ranks(2, work):
        assert kind is unified_ckpt.JobStateError and "half accumulated" in message


def test_deepspeeds_own_getters_see_the_loaded_state(tmp_path):
    saved = save_run(Layout(3, 3), tmp_path, groups=lambda model: [{"params": list(model.parameters())}])

    def work():
        engine = make_engine(Layout(2, 2), groups=lambda model: [{"params": list(model.parameters())}])
        engine.load_unified(tmp_path)
        return safe_get_full_optimizer_state(engine.up.weight, "exp_avg")

    assert torch.equal(run_ranks(2, work)[0], saved.state["exp_avg/up.weight"])
