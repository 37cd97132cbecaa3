"""Engine resumes that go wrong in other tools."""

import argparse
import functools

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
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
from tests.support.memory import extra_memory
from tests.support.oracle import assert_same_state, engine_state
from tests.support.plain import following, train_plain
from tests.support.ranks import error_of, logged, run_ranks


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
    assert step == 3 and len(warnings) == 2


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


class Noisy(nn.Module):
    """BatchNorm, dropout and extra state, all of which differ by rank."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(53, 5), nn.BatchNorm1d(5), nn.Linear(5, 53, bias=False)
        self.head.weight = self.embed.weight
        self.tokens = 0

    def get_extra_state(self):
        return {"tokens": self.tokens}

    def set_extra_state(self, state):
        self.tokens = state["tokens"]

    def forward(self, input_ids, labels):
        self.tokens += int(input_ids.sum())
        x = nn.functional.dropout(self.norm(self.embed(input_ids).flatten(0, 1)), 0.3)
        return {"loss": nn.functional.cross_entropy(self.head(x) * (1 + np.random.rand()), labels.flatten())}


def test_what_differs_by_rank_returns_to_its_rank_or_comes_from_the_first(tmp_path):
    def view(engine):
        model = engine.module
        assert model.head.weight is model.embed.weight and model.norm.num_batches_tracked.dtype == torch.int64
        return model.norm.running_mean.tolist(), int(model.norm.num_batches_tracked), model.tokens

    def saving():
        engine = make_engine(Layout(2, 3), Noisy, seed=1)
        torch.manual_seed(dist.get_rank())
        np.random.seed(dist.get_rank())
        train(engine, range(3))
        engine.save_unified(tmp_path, client_state={"rank": dist.get_rank()})
        return view(engine), train(engine, range(3, 6))

    def resuming(world):
        engine = make_engine(Layout(world, 3), Noisy, seed=2)
        with logged() as warnings:
            client_state = engine.load_unified(tmp_path)[1]
        return (
            view(engine),
            train(engine, range(3, 6)),
            client_state,
            warnings,
            (torch.rand(1).item(), np.random.rand()),
        )

    saved = run_ranks(2, saving)
    assert saved[0][0] != saved[1][0]
    for rank, (seen, losses, client_state, warnings, _) in enumerate(run_ranks(2, resuming, 2)):
        assert (seen, losses) == saved[rank] and client_state == {"rank": rank} and not warnings
    moved = run_ranks(3, resuming, 3)
    assert all((seen, client_state) == (saved[0][0], {"rank": 0}) for seen, _, client_state, *_ in moved)
    assert "client_state" in moved[0][3][0] and "norm.running_mean" in moved[0][3][0]
    assert len({draw for *_, draws in moved for draw in draws}) == 6


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("only", [{"load_module_only": True}, {"load_optimizer_states": False}])
def test_a_weights_only_load_sets_the_masters(tmp_path, stage, only):
    saved = save_run(Layout(1, 2, "bf16"), tmp_path)

    def work():
        engine = make_engine(Layout(2, stage, "bf16"), seed=2)
        engine.load_unified(tmp_path, **only)
        for group in engine.optimizer.param_groups:
            group["lr"] = 0.0
        train(engine, [0])
        return engine_state(engine), engine.global_steps

    state, steps = run_ranks(2, work)[0]
    assert_same_state(state, saved.state, skip=["exp_avg", "step"])
    assert steps == (1 if "load_module_only" in only else 4)


@pytest.mark.parametrize(
    "saved, resumed", [(Layout(2, 2, "bf16"), Layout(3, 3, "bf16")), (Layout(2, 3, "bf16"), Layout(3, 1, "bf16"))]
)
def test_a_weight_edited_in_place_is_kept_beside_its_master(tmp_path, saved, resumed):
    def saving():
        engine = make_engine(saved, seed=1)
        train(engine, range(3))
        with torch.no_grad(), deepspeed.zero.GatheredParameters([engine.up.weight], modifier_rank=0):
            engine.up.weight[0].zero_()
        engine.save_unified(tmp_path)
        return engine_state(engine)

    state = run_ranks(2, saving)[0]
    assert not state["live/up.weight"][0].any() and state["weight/up.weight"][0].all()
    assert_same_state(resume_run(resumed, tmp_path).state, state)


def test_adam_costs_twelve_bytes_a_parameter_and_replicas_are_spread(tmp_path):
    def wide():
        return models.llama(hidden_size=128, intermediate_size=200, num_hidden_layers=3)

    count = sum(param.numel() for param in wide().parameters())
    save_run(Layout(3, 0, "bf16"), tmp_path, wide, steps=1)
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*/*.safetensors")]
    assert 12 * count < sum(sizes) < 12.2 * count and max(sizes) < 1.1 * min(sizes)


def test_frozen_weights_can_be_left_out(tmp_path):
    def lora():
        return models.lora(base_seed=5)

    unbroken = save_run(Layout(2, 3), tmp_path, lora, save={"exclude_frozen_parameters": True})
    assert all(".lora_" in name for name in unified_ckpt.open(tmp_path).weights)
    assert_continues(resume_run(Layout(3, 2), tmp_path, lora), unbroken, 1e-4)


@pytest.mark.parametrize(
    "stage, precision, wrapper",
    [(0, "fp32", "NoneType"), (0, "bf16", "BF16_Optimizer"), (3, "bf16", "DeepSpeedZeRoOffload")],
)
def test_an_engine_with_no_optimizer(tmp_path, stage, precision, wrapper):
    saved = save_run(Layout(2, 2, "bf16"), tmp_path / "trained")

    def work():
        engine = make_engine(Layout(3, stage, precision, optimizer=None, wrapper=wrapper), seed=2)
        with torch.no_grad():
            engine(**models.batch(0))
            engine.load_unified(tmp_path / "trained")
            loss = engine(**models.batch(3))["loss"].item()
        engine.save_unified(tmp_path / "weights")
        return loss

    assert run_ranks(3, work)[0] == pytest.approx(saved.losses[0], abs=1e-2)
    weights = unified_ckpt.open(tmp_path / "weights").weights
    assert torch.equal(
        weights["up.weight"], saved.state["weight/up.weight" if precision == "fp32" else "live/up.weight"]
    )
    kind, message = run_ranks(1, lambda: error_of(make_engine(Layout(1, 2)).load_unified, tmp_path / "weights"))[0]
    assert kind is unified_ckpt.MismatchError and "no optimizer state" in message


def test_a_model_that_does_not_fit_is_refused_whole_and_untouched(tmp_path):
    saved = save_run(Layout(2, 2), tmp_path)

    def grown():
        model = models.Odd(vocabulary=60)
        model.extra = nn.Linear(2, 2)
        del model.shift
        model.shift = torch.zeros(7)
        return model

    def work():
        engine = make_engine(Layout(3, 3), grown, seed=2)
        before = engine_state(engine)
        refusal = error_of(engine.load_unified, tmp_path)
        assert_same_state(engine_state(engine), before)
        engine.load_unified(tmp_path, strict=False)
        after = engine_state(engine)
        assert torch.equal(after["weight/embed.weight"], before["weight/embed.weight"])
        assert torch.equal(after["exp_avg/up.weight"], saved.state["exp_avg/up.weight"])
        assert not after["exp_avg/embed.weight"].any()
        return refusal

    for kind, message in run_ranks(3, work):
        assert kind is unified_ckpt.ShapeMismatchError
        assert "embed.weight: saved (53, 7), model has (60, 7)" in message
        assert "extra.weight: in the model, not" in message and "shift: in the checkpoint, not" in message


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


def test_ulysses_resumes_without_sequence_parallelism_and_back(tmp_path):
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    def ulysses(stage, seed):
        deepspeed.init_distributed()
        model = models.build(models.llama, seed)
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=1, seq_length=6)
        layout = Layout(2, stage, config={"sequence_parallel_size": 2, "train_micro_batch_size_per_gpu": 1})
        engine = make_engine(layout, lambda: model, mpu=mpu)
        assert engine.sequence_parallel_size == 2
        return engine

    def step(engine, number):
        half = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
        ids = models.batch(number)["input_ids"][:1, half]
        return micro_step(engine, {"input_ids": ids, "labels": ids, "position_ids": torch.arange(6)[None, half]}).item()

    def saving():
        engine = ulysses(3, seed=1)
        step(engine, 0)
        engine.save_unified(tmp_path / "a")
        return engine_state(engine), [step(engine, n) for n in (1, 2)]

    def plain():
        engine = make_engine(Layout(3, 2), models.llama, seed=2)
        engine.load_unified(tmp_path / "a")
        engine.save_unified(tmp_path / "b")
        return engine_state(engine)

    def back():
        engine = ulysses(3, seed=3)
        engine.load_unified(tmp_path / "b")
        return [step(engine, n) for n in (1, 2)]

    state, losses = run_ranks(2, saving)[0]
    assert_same_state(run_ranks(3, plain)[0], state)
    assert run_ranks(2, back)[0] == losses


def test_a_resume_under_cpu_offload_needs_only_the_staging_buffers(tmp_path):
    def large():
        return models.llama(hidden_size=1024, intermediate_size=7001)

    def work(stage, saving):
        engine = make_engine(Layout(2, stage, zero=OFFLOAD | {"reduce_bucket_size": 10**7}), large, seed=stage)
        train(engine, [0])
        return extra_memory(engine.save_unified if saving else engine.load_unified, tmp_path)

    # Each rank has 150 MiB of masters and moments.
    assert max(run_ranks(2, work, 3, True) + run_ranks(2, work, 2, False)) < 64
