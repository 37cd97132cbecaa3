"""Stock DeepSpeed checkpoints of tensor-, pipeline- and expert-parallel jobs."""

from dataclasses import replace

import pytest

import unified_ckpt
from tests.adapters.test_model_parallel import FUSED_3D, MOE
from tests.support.engines import assert_continues
from tests.support.models import VOCABULARY
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.split_jobs import FP32, HALF, Grid, Hand, Job
from tests.support.split_models import (
    QKV,
    WIDTH,
    deepseek,
    deepseek_with_a_module_each,
    llama,
    mixtral,
    phi3,
    tied_llama,
)
from tests.support.stock import command, opened_state

PATTERNS = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": VOCABULARY,
    "vocabulary_parameter_patterns": [r".*embed\.weight"],
    "tp_replicated_parameter_patterns": [r".*norm\.weight", r".*(out|down)\.bias"],
    "parameter_to_average_patterns": [r".*norm\.bias"],
    "parameter_with_row_parallelism_patterns": [r".*(out|down)\.weight"],
    "parameter_with_2_sub_params_cat_dim_0": [r".*gate_up\."],
    "parameter_with_sub_params": [
        {"patterns": [r".*qkv\.weight"], "shape": (QKV, WIDTH), "partition_dim": 0},
        {"patterns": [r".*qkv\.bias"], "shape": (QKV,), "partition_dim": 0},
    ],
}
HAND = Hand(out_bias=False)
CASES = {
    "autotp": (llama, Grid(tp=3), Grid(2, dp=2)),
    "pipeline": (Hand(), Grid(pp=2), Grid(pp=1)),
    "moe": (MOE, Grid(2, dp=2, ep=2), Grid(dp=2, ep=1)),
    "autoep": (mixtral, Grid(2, dp=2, ep=2), Grid()),
}
MORE_CASES = {
    "autotp-z3-tied": (tied_llama, Grid(3, dp=2, tp=2), Grid(0)),
    "autotp-idle-ranks": (llama, Grid(tp=5), Grid()),
    "autotp-z0-fused": (phi3, Grid(0, tp=2, tp_config=FUSED_3D), Grid()),
    "patterns-pipeline": (HAND, Grid(tp=2, pp=2), Grid(2)),
    "patterns-one-bias": (Hand(), Grid(tp=2), Grid()),
    "pipeline-bf16": (Hand(), Grid(dp=2, pp=2, precision="bf16"), Grid(2, precision="bf16")),
    "moe-dp": (MOE, Grid(dp=4, ep=2), Grid(ep=1)),
    "moe-pipeline": (Hand(experts=6), Grid(dp=2, pp=2, ep=2), Grid(ep=1)),
    "autoep-z3": (mixtral, Grid(3, dp=4, ep=2), Grid()),
    "autoep-shared": (deepseek, Grid(dp=2, ep=2), Grid()),
    "autoep-modules": (deepseek_with_a_module_each, Grid(2, dp=2, ep=2), Grid(ep=1)),
}


def stock_save(grid, make_model, folder, info=None):
    job = Job(grid, make_model, seed=1)
    job.train(range(3))
    job.engine.save_checkpoint(folder, client_state={"universal_checkpoint_info": info} if info else {})
    return job


@pytest.mark.parametrize(
    "make_model, saved, resumed",
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [pytest.param(*case, id=name, marks=pytest.mark.slow) for name, case in MORE_CASES.items()],
)
def test_a_stock_checkpoint_resumes_on_another_split(make_model, saved, resumed, tmp_path):
    info = PATTERNS if isinstance(make_model, Hand) and saved.tp > 1 else None
    unbroken = run_ranks(saved.world, lambda: stock_save(saved, make_model, tmp_path, info).carry_on())[0]

    def work():
        job = Job(resumed, make_model, seed=2)
        job.engine.load_checkpoint(tmp_path)
        return job.carry_on()

    assert_continues(run_ranks(resumed.world, work)[0], unbroken, FP32 if saved.precision == "fp32" else HALF)
    if make_model in (llama, mixtral):
        assert_same_state(opened_state(tmp_path), unbroken.state, skip=["live/"])
    for pattern in ("layer_*1*model_states.pt", "*mp_rank_01_optim_states.pt"):
        if lost := next(tmp_path.glob(f"*/{pattern}"), None):
            lost.unlink()
            assert f"{lost.name} is missing" in command("inspect", tmp_path, code=4)
            break


@pytest.mark.parametrize(
    "grid, said", [(Grid(tp=2), "does not say how"), (Grid(0, pp=2), "pipeline at ZeRO stage 0")], ids=str
)
@pytest.mark.slow
def test_files_that_do_not_say_how_they_are_split_are_refused_and_left_to_deepspeed(grid, said, tmp_path):
    def work():
        unbroken = stock_save(grid, HAND, tmp_path).train([3])
        job = Job(replace(grid, config={"unified_checkpoint": True}), HAND, seed=2)
        job.engine.load_checkpoint(tmp_path)
        assert job.train([3]) == unbroken

    run_ranks(2, work)
    with pytest.raises(unified_ckpt.UnsupportedError, match=said):
        unified_ckpt.open(tmp_path)


@pytest.mark.slow
def test_experts_at_stage_0_keep_their_state_on_their_layout_and_never_get_anothers(tmp_path):
    grid = Grid(0, dp=2, ep=2, config={"unified_checkpoint": True})

    def work():
        unbroken = stock_save(replace(grid, config={}), MOE, tmp_path)
        job = Job(grid, MOE, seed=2)
        kind, message = error_of(job.engine.load_unified, tmp_path)
        assert kind is unified_ckpt.MismatchError and "state of experts" in message
        job.engine.load_checkpoint(tmp_path)
        assert job.train([3, 4]) == unbroken.train([3, 4])

    run_ranks(2, work)
