"""Tensor, pipeline and expert parallelism may change on resume."""

import pytest
import torch

import unified_ckpt
from tests.support.ranks import run_ranks
from tests.support.split_jobs import Grid, Hand, Job, assert_resumes
from tests.support.split_models import (
    deepseek,
    deepseek_with_a_module_each,
    llama,
    mixtral,
    phi3,
    tied_llama,
    transposed_mixtral,
)
from tests.support.stock import command


def fused(qkv_shape):
    specs = [
        {"patterns": [r".*qkv_proj\.weight"], "partition_type": "column", "shape": qkv_shape, "partition_dim": 0},
        {"patterns": [r".*gate_up_proj\.weight"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
        {"patterns": [r".*(o|down)_proj\.weight"], "partition_type": "row"},
    ]
    return {"partition_config": {"use_default_specs": False, "layer_specs": specs}}


FUSED = fused([[16, 8, 8], -1])
# The same split, as a view with more dimensions.
FUSED_3D = fused([[16, 8, 8], -1])
FUSED_3D["partition_config"]["layer_specs"][1] |= {"shape": [2, [20], 16], "partition_dim": 1}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
MOE = Hand(layers=1, experts=6)

CASES = {
    "autotp": (llama, Grid(tp=2), [Grid(tp=3), Grid(0, tp=4), Grid(2)]),
    "dtensor": (llama, Grid(None, tp=2), [Grid(2, dp=3)]),
    "hand": (Hand(), Grid(tp=2), [Grid(2, tp=4), Grid(0)]),
    "pipeline": (Hand(), Grid(pp=2), [Grid(0, pp=3), Grid(pp=1)]),
    # The first stage has no vectors, and so one parameter group fewer than the scheduler needs.
    "pipeline-groups": (Hand(), Grid(0, pp=4), [Grid()]),
    "moe": (MOE, Grid(2, dp=2, ep=2), [Grid(dp=3, ep=3), Grid(0, ep=1)]),
    "autoep": (mixtral, Grid(2, dp=3, ep=3), [Grid(3, dp=2, ep=2), Grid()]),
    "autoep-from-none": (mixtral, Grid(None), [Grid(0, dp=2, ep=2)]),
    "autotp-dp": (llama, Grid(2, dp=2, tp=2), [Grid(3, dp=3)]),
    "autotp-fused": (phi3, Grid(tp=2, tp_config=FUSED), [Grid(tp=4, tp_config=FUSED_3D), Grid()]),
    "pipeline-tp": (Hand(layers=4), Grid(pp=4, method="type:Block"), [Grid(tp=2, pp=2)]),
    "autotp-tied": (tied_llama, Grid(3, tp=2), [Grid(0)]),
    "dtensor-fsdp": (llama, Grid(None, dp=2, tp=2), [Grid(tp=2)]),
    "autotp-from-none": (llama, Grid(3, dp=2), [Grid(3, dp=2, tp=2), Grid(None, dp=3, tp=2)]),
    "autotp-bf16": (llama, Grid(3, dp=2, tp=2, precision="bf16"), [Grid(2, tp=3, precision="bf16")]),
    "autotp-idle-ranks": (llama, Grid(tp=5), [Grid(0, tp=5), Grid()]),
    "autotp-tied-uneven": (tied_llama, Grid(0, tp=3), [Grid(dp=2, tp=2)]),
    "hand-dp": (Hand(out_bias=False), Grid(3, dp=2, tp=2), [Grid(0, dp=2, tp=2), Grid(None, tp=4), Grid(2, dp=3)]),
    "hand-bf16": (Hand(), Grid(2, dp=2, tp=2, precision="bf16"), [Grid(0, tp=4, precision="bf16")]),
    "hand-torch": (Hand(), Grid(None, tp=2), [Grid(pp=2)]),
    "pipeline-dp": (Hand(), Grid(dp=2, pp=2), [Grid(3, dp=2), Grid(0, dp=2, pp=2, method="parameters")]),
    "pipeline-3d": (Hand(), Grid(dp=2, tp=2, pp=2), [Grid(pp=2, method="type:Block")]),
    "pipeline-bf16": (Hand(), Grid(0, pp=2, precision="bf16"), [Grid(pp=1, precision="bf16", config=FP32_GRADIENTS)]),
    "moe-dp": (MOE, Grid(dp=4, ep=2), [Grid(2, dp=2, ep=1), Grid(0, dp=2, ep=2)]),
    "moe-tp": (MOE, Grid(tp=2, ep=2), [Grid(dp=3, ep=3)]),
    "moe-pipeline": (Hand(experts=6), Grid(dp=2, pp=2, ep=2), [Grid(ep=1)]),
    "autoep-dp": (mixtral, Grid(3, dp=4, ep=2), [Grid(dp=4, ep=2), Grid(None, dp=2)]),
    "autoep-bf16": (mixtral, Grid(2, dp=2, ep=2, precision="bf16"), [Grid(3, dp=3, precision="bf16")]),
    "autoep-tp": (mixtral, Grid(dp=2, tp=2, ep=2), [Grid(2, dp=3, ep=3)]),
    "autoep-shared": (deepseek, Grid(dp=2, ep=2), [Grid()]),
    "autoep-modules": (deepseek_with_a_module_each, Grid(2, dp=2, ep=2), [Grid(0, dp=3, ep=3)]),
    "autoep-transposed": (transposed_mixtral, Grid(2, dp=4, ep=2), [Grid(3, dp=3, ep=3)]),
}
QUICK = {"autotp", "hand", "pipeline", "moe"}
# Close to a case that CI runs.
EXHAUSTIVE = {
    *("autotp-from-none", "autotp-bf16", "autotp-tied-uneven", "hand-dp", "hand-bf16", "pipeline-dp", "pipeline-tp"),
    *("moe-dp", "autoep-dp", "autoep-bf16"),
}


def marks_of(name):
    return [pytest.mark.slow] * (name not in QUICK) + [pytest.mark.exhaustive] * (name in EXHAUSTIVE)


@pytest.mark.parametrize(
    "make_model, saved, others", [pytest.param(*case, id=name, marks=marks_of(name)) for name, case in CASES.items()]
)
def test_resumed_run_matches_the_unbroken_one(tmp_path, make_model, saved, others):
    assert_resumes(tmp_path, make_model, saved, others)


@pytest.mark.parametrize("make_model, saved", [(llama, Grid(tp=2)), (mixtral, Grid(2, dp=2, ep=2))], ids=["tp", "ep"])
def test_diff_and_export_see_the_plain_model(tmp_path, make_model, saved):
    def save():
        job = Job(saved, make_model, seed=1)
        job.train(range(2))
        job.save(tmp_path / "split")
        unified_ckpt.gather_optimizer(tmp_path / "live.pt", job.engine)
        return job.state()

    def save_again():
        job = Job(Grid(3), make_model, seed=2)
        job.load(tmp_path / "split")
        job.save(tmp_path / "plain")

    state = run_ranks(saved.world, save)[0]
    run_ranks(1, save_again)
    command("diff", tmp_path / "split", tmp_path / "plain")
    plain = make_model()
    plain.save_pretrained(tmp_path / "base")
    outputs = "--model", tmp_path / "model", "--optimizer", tmp_path / "exported.pt"
    command("export", tmp_path / "split", *outputs, "--config", tmp_path / "base")
    assert (tmp_path / "model/config.json").exists()
    files = [torch.load(tmp_path / name, weights_only=True)["state"] for name in ("live.pt", "exported.pt")]
    for name, param in type(plain).from_pretrained(tmp_path / "model").named_parameters():
        assert torch.equal(param, state[f"weight/{name}"])
        assert all(torch.equal(file[name]["exp_avg"], state[f"exp_avg/{name}"]) for file in files)
