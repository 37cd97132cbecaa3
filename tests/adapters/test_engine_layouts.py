"""A checkpoint from any layout resumes on any other."""

import pytest
import torch

from tests.support import models
from tests.support.engines import OFFLOAD, Layout, assert_continues, resume_run, save_run
from tests.support.releases import needs

FP32, HALF = 1e-4, 3e-2
ROUND_ROBIN = {"round_robin_gradients": True}
ALIGNED = {"parameter_alignment": True}
SUB_GROUPS = {"sub_group_size": 40}
HPZ = {"zero_hpz_partition_size": 2}
OFFLOAD_ALL = OFFLOAD | {"offload_param": {"device": "cpu"}}
slow = pytest.mark.slow


def bf16_optimizer(world, **extra):
    config = {"data_types": {"grad_accum_dtype": "fp32"}} | extra.pop("config", {})
    return Layout(world, 1, "bf16", config=config, wrapper="BF16_Optimizer", **extra)


def named(kind, **params):
    return {"optimizer": {"type": kind, "params": {"lr": 1e-2, **params}}}


def sgd(groups):
    return torch.optim.SGD(groups, lr=1e-2, momentum=0.9)


def amsgrad(groups):
    return torch.optim.AdamW(groups, lr=1e-2, amsgrad=True)


def nadam(groups):
    return torch.optim.NAdam(groups, lr=1e-2)


def adagrad(groups):
    return torch.optim.Adagrad(groups, lr=1e-2)


MUON = named("Muon", torch_adam=True, momentum=0.9)
NO_SCATTER = {"reduce_scatter": False}
FUSED = named("AdamW")
# DeepSpeed's stage 0 leaves fp16 gradients too small by the loss scale, so only at scale 1 is it the same run.
UNSCALED = {"fp16": {"enabled": True, "loss_scale": 1}}

# Each saved layout is also resumed on itself, where the run must continue bit for bit.
CASES = [
    (
        models.Odd,
        Layout(2, 2),
        [Layout(3, 2), Layout(1, 2), Layout(3, 3), Layout(2, 0), Layout(2, 2, zero=ROUND_ROBIN)],
    ),
    (models.Odd, Layout(2, 1), [Layout(3, 1), Layout(1, 1, zero=ALIGNED)]),
    (models.Odd, Layout(3, 1, zero=ROUND_ROBIN | ALIGNED), [Layout(2, 1), Layout(4, 2, zero=ROUND_ROBIN)]),
    (models.llama, Layout(2, 3), [Layout(3, 3, zero_init=True), Layout(1, 3), Layout(3, 2), Layout(2, 2, "bf16")]),
    (models.Odd, Layout(3, 3, zero=SUB_GROUPS), [Layout(2, 3, zero=SUB_GROUPS), Layout(2, 3, zero=OFFLOAD_ALL)]),
    (models.gpt2, Layout(3, 2, zero=OFFLOAD), [Layout(2, 2), Layout(2, 3, zero=OFFLOAD)]),
    (models.Odd, Layout(2, 0), [Layout(1, 0), Layout(3, 2, zero=OFFLOAD)]),
    (models.frozen, Layout(4, 3, zero=HPZ), [Layout(1, 2)], needs("hpZ of a one-element weight", deepspeed="0.19.9")),
    (models.llama, Layout(2, 2, "bf16"), [Layout(3, 3, "bf16"), bf16_optimizer(3), Layout(1, 0, "bf16"), Layout(2, 2)]),
    (models.gpt2, Layout(2, 3, "bf16", zero=OFFLOAD_ALL, zero_init=True), [Layout(3, 1, "bf16")]),
    (models.Odd, bf16_optimizer(3), [Layout(2, 2, "fp16")]),
    (models.Odd, Layout(2, 0, "bf16"), [Layout(3, 1, "bf16")]),
    (models.llama, Layout(2, 1, "fp16"), [Layout(3, 2, "fp16"), Layout(1, 0, "fp16")]),
    (models.Odd, Layout(2, 3, "fp16"), [Layout(1, 3, "bf16")]),
    (models.Odd, Layout(2, 0, "fp16"), []),
    (models.Odd, Layout(1, 0, "fp16", config=UNSCALED), [Layout(2, 3, "fp16")]),
    (models.mixtral, Layout(2, 2), [Layout(3, 3)]),
    (models.lora, Layout(2, 3, "bf16"), [Layout(3, 2, "bf16")]),
    (models.frozen, Layout(3, 3), [Layout(2, 3)]),
    (models.Odd, Layout(2, 2, optimizer=sgd), [Layout(3, 3, optimizer=sgd)]),
    (models.Odd, Layout(2, 3, optimizer=amsgrad), [Layout(3, 1, optimizer=amsgrad)]),
    (models.Odd, Layout(1, 0, optimizer=nadam), [Layout(2, 2, optimizer=nadam)]),
    (
        models.Odd,
        Layout(2, 1, optimizer=adagrad),
        [Layout(1, 3, optimizer=adagrad)],
        needs("ZeRO-1 with two Adagrad groups", deepspeed="0.20"),
    ),
    (
        models.llama,
        Layout(2, 2, "bf16", config=MUON),
        [Layout(3, 1, "bf16", config=MUON), Layout(3, 3, "bf16", NO_SCATTER, MUON), bf16_optimizer(2, config=MUON)],
    ),
    (
        models.llama,
        Layout(2, 3, "bf16", NO_SCATTER, MUON),
        [Layout(3, 2, "bf16", config=MUON), Layout(1, 0, "bf16", config=MUON)],
    ),
]
COMPILED_CASES = [
    (
        models.Odd,
        Layout(2, 2, config=FUSED),
        [Layout(3, 3, config=FUSED), Layout(3, 2), Layout(1, 2, zero=OFFLOAD, config=FUSED)],
    ),
    (
        models.Odd,
        Layout(2, 2, "bf16", OFFLOAD, FUSED),
        [Layout(3, 3, "bf16", OFFLOAD_ALL, FUSED), Layout(1, 1, "bf16")],
    ),
    (models.Odd, Layout(3, 3, zero=OFFLOAD | SUB_GROUPS, config=FUSED), [Layout(2, 2, config=FUSED)]),
    (models.Odd, Layout(2, 1), [Layout(3, 2, config=FUSED), Layout(3, 3, zero=OFFLOAD, config=FUSED)]),
    (models.llama, Layout(2, 0, "bf16", config=FUSED, wrapper="FP16_Optimizer"), [Layout(3, 2, "bf16", config=FUSED)]),
    (models.Odd, Layout(2, 0, "fp16", config=FUSED, wrapper="FP16_Optimizer"), []),
    (
        models.Odd,
        Layout(2, 3, "fp16", config=FUSED | UNSCALED),
        [Layout(1, 0, "fp16", config=FUSED | UNSCALED, wrapper="FP16_Optimizer")],
    ),
    (models.llama, Layout(2, 2, "bf16", OFFLOAD, named("Muon")), [Layout(3, 2, "bf16", config=named("Muon"))]),
]


def case(make_model, saved, others, *marks):
    optimizer = saved.config.get("optimizer", {}).get("type", saved.optimizer.__name__)
    return pytest.param(make_model, saved, others, id=f"{make_model.__name__}-{saved}-{optimizer}", marks=marks)


@pytest.mark.parametrize(
    "make_model, saved, others", [case(*c) for c in CASES] + [case(*c, slow) for c in COMPILED_CASES]
)
def test_resumed_run_matches_the_unbroken_one(tmp_path, make_model, saved, others):
    unbroken = save_run(saved, tmp_path, make_model)
    assert_continues(resume_run(saved, tmp_path, make_model), unbroken, tolerance=0)
    for number, layout in enumerate(layout for layout in others if not layout.lacking()):
        print("resuming on", layout)
        resumed = resume_run(layout, tmp_path, make_model, used=number % 2 == 1)
        assert_continues(resumed, unbroken, FP32 if saved.precision == layout.precision == "fp32" else HALF)
