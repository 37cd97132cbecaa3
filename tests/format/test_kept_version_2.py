"""The kept checkpoints of format 2, beside what the jobs that saved went on to compute. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import unified_ckpt
from tests.adapters.test_unusual_optimizers import Job
from tests.integrations.test_accelerate_main_process import Loop
from tests.support import optimizers
from tests.support.engines import Layout
from tests.support.oracle import assert_same_state
from tests.support.parts import ActorCritic
from tests.support.ranks import run_ranks

KEPT = Path(__file__).parents[1] / "kept" / "v2"
# By folder: the backend or ZeRO stage, and the optimizer. Two ranks saved each.
OPTIMIZERS = {
    "per-rank": (2, optimizers.NovoGrad),
    "own-state-dict": (2, optimizers.Lookahead),
    "objects": ("ddp", optimizers.Projecting),
}


def losses(name):
    return pytest.approx(json.loads((KEPT / "losses.json").read_text())[name], abs=1e-4, rel=1e-5)


def actor_critic(seed):
    return ActorCritic(Layout(dist.get_world_size(), 2), Layout(dist.get_world_size(), 3), seed)


def narrow_floats():
    module = torch.nn.Module()
    for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"):
        module.register_buffer(name, torch.zeros(8, dtype=torch.uint8).view(getattr(torch, name)))
    return module


@pytest.mark.parametrize("name", ["parts/global_step3", "dtypes", *OPTIMIZERS])
def test_it_has_version_2_and_is_whole(name):
    assert json.loads((KEPT / name / "unified_manifest.json").read_text())["version"] == 2
    unified_ckpt.open(KEPT / name).verify()


def test_the_parts_resume_on_one_rank():
    def work():
        job = actor_critic(2)
        _, client_state = job.load(KEPT / "parts")
        state = job.state()
        for _ in range(2):
            job.advance()
        return state, job.losses, client_state["data"] == Path("data/train")

    state, went_on, has_path = run_ranks(1, work)[0]
    assert_same_state(state, load_file(KEPT / "parts.safetensors"))
    assert went_on == losses("parts") and has_path


def test_the_optimizers_and_the_ranks_own_state_resume():
    def work():
        for name, (backend, make_optimizer) in OPTIMIZERS.items():
            job = Job(backend, make_optimizer, seed=2)
            job.load(KEPT / name)
            assert job.train(range(2, 5)) == losses(name), name
        loop = Loop(2)
        loop.accelerator.load_state(KEPT / "main-process")
        loop.train(2)
        return loop.seen.total

    assert run_ranks(2, work) == losses("main-process")


def test_the_new_dtypes_load():
    unified_ckpt.load(KEPT / "dtypes", module := narrow_floats())
    assert [buffer.view(torch.uint8).tolist() for buffer in module.buffers()] == [list(range(1, 9))] * 4
