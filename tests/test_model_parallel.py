"""Tensor, pipeline and expert parallelism may change on resume."""

import pytest

from tests.support.split_jobs import Grid, Hand, assert_resumes
from tests.support.split_models import (
    deepseek,
    deepseek_with_a_module_each,
    llama,
    mixtral,
    phi3,
    tied_llama,
    transposed_mixtral,
)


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
    "autotp-dp": (llama, Grid(2, dp=2, tp=2), [Grid(3, dp=3)]),
    "autotp-fused": (phi3, Grid(tp=2, tp_config=FUSED), [Grid(tp=4, tp_config=FUSED_3D), Grid()]),
    "autotp-tied": (tied_llama, Grid(3, tp=2), [Grid(0)]),
    "dtensor": (llama, Grid(None, tp=2), [Grid(2, dp=3)]),
    "dtensor-fsdp": (llama, Grid(None, dp=2, tp=2), [Grid(tp=2)]),
    "hand": (Hand(), Grid(tp=2), [Grid(2, tp=4), Grid(0)]),
    "pipeline": (Hand(), Grid(pp=2), [Grid(0, pp=3), Grid(pp=1)]),
    "pipeline-tp": (Hand(layers=4), Grid(pp=4, method="type:Block"), [Grid(tp=2, pp=2)]),
    "moe": (MOE, Grid(2, dp=2, ep=2), [Grid(dp=3, ep=3), Grid(0, ep=1)]),
    "autoep": (mixtral, Grid(2, dp=3, ep=3), [Grid(3, dp=2, ep=2), Grid()]),
    "autoep-from-none": (mixtral, Grid(None), [Grid(0, dp=2, ep=2)]),
}
MORE_CASES = {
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


@pytest.mark.parametrize(
    "make_model, saved, others",
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [pytest.param(*case, id=name, marks=pytest.mark.slow) for name, case in MORE_CASES.items()],
)
def test_resumed_run_matches_the_unbroken_one(tmp_path, make_model, saved, others):
    assert_resumes(tmp_path, make_model, saved, others)
