"""What only a GPU has: streams that run ahead of the host, pinned buffers, a device budget and its own generator."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unified_ckpt
from tests.conftest import ON_GPUS
from tests.support import models
from tests.support.engines import OFFLOAD, Layout, assert_continues, make_engine, resume_run, save_run, train
from tests.support.gpus import device
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not ON_GPUS, reason="needs TEST_ON_GPUS=1 and a GPU")


def wide():
    """38M parameters, so that each rank's state fills many buffers."""
    return models.llama(hidden_size=1024, intermediate_size=11001)


def large(world, stage, zero=()):
    return Layout(world, stage, "bf16", {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7, **dict(zero)})


def stored(path):
    checkpoint = unified_ckpt.open(path)
    state = {f"weight/{name}": weight for name, weight in checkpoint.weights.items()}
    return state | {f"{s}/{name}": v for name, values in checkpoint.optimizer_state.items() for s, v in values.items()}


@pytest.mark.parametrize("layout", [large(1, 2), large(2, 3), large(2, 2, OFFLOAD)], ids=str)
@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"async_save": True, "async_memory": "64MiB"}], ids=str)
def test_a_save_through_pinned_buffers_holds_its_own_step(tmp_path, layout, options):
    def work():
        engine = make_engine(layout, wide)
        assert engine.device.type == "cuda" and dist.get_backend() == "nccl"
        train(engine, range(2))
        expected = engine_state(engine)
        saved = engine.save_unified(tmp_path, **options)
        train(engine, range(2, 5))
        saved.wait()
        return expected if dist.get_rank() == 0 else None

    expected = run_ranks(layout.world, work)[0]
    assert_same_state(stored(tmp_path), expected, skip=["live/"])


@pytest.mark.parametrize("async_save", [False, True])
def test_kernels_that_are_still_queued_come_before_a_save_and_a_load(tmp_path, async_save):
    def fill_late(model, value):
        torch.cuda._sleep(10**9)
        nn.init.constant_(model.weight, value)

    def work():
        model = nn.Linear(4096, 4096, device=device())
        with torch.cuda.stream(torch.cuda.Stream()):
            fill_late(model, 1)
            saved = unified_ckpt.save(tmp_path, model, async_save=async_save)
            nn.init.constant_(model.weight, 2)
            saved.wait()
            fill_late(model, 3)
            unified_ckpt.load(tmp_path, model)
        torch.cuda.synchronize()
        return model.weight.unique().tolist()

    assert run_ranks(1, work) == [[1]]


def test_a_reshard_and_a_gather_stay_within_a_device_budget(tmp_path):
    def extra_mib(call, *args):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(*args)
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def work(layout, seed):
        engine = make_engine(layout, wide, seed)
        train(engine, [seed])
        moved = extra_mib(engine.load_unified if seed else engine.save_unified, tmp_path)
        gathered = extra_mib(unified_ckpt.gather_optimizer, tmp_path / f"{seed}.pt", engine)
        assert max(moved, gathered) < 100, (moved, gathered)
        return engine_state(engine)

    saved, resumed = run_ranks(2, work, large(2, 2), 0)[0], run_ranks(3, work, large(3, 3), 1)[0]
    assert_same_state(resumed, saved)
    for file in ("0.pt", "1.pt"):
        state = torch.load(tmp_path / file, weights_only=True)["state"]
        found = {f"{slot}/{name}": value for name, values in state.items() for slot, value in values.items()}
        assert_same_state(found, saved, skip=["live/", "weight/"])


def test_dropout_on_the_device_goes_on_bit_for_bit(tmp_path):
    def make_model():
        return models.llama(attention_dropout=0.3)

    unbroken = save_run(Layout(2, 2, "bf16"), tmp_path, make_model)
    assert_continues(resume_run(Layout(2, 2, "bf16"), tmp_path, make_model), unbroken, tolerance=0)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_the_device_encodes_alike_in_the_background_and_decodes_as_the_host_does(tmp_path, precision):
    def work():
        engine, fresh = (make_engine(large(1, 2), wide, seed) for seed in (1, 2))
        train(engine, range(2))
        exact = engine_state(engine)
        engine.save_unified(tmp_path / "blocking", optimizer_precision=precision)
        engine.save_unified(tmp_path / "background", optimizer_precision=precision, async_save=True)
        train(engine, range(2, 4))
        fresh.load_unified(tmp_path / "background")
        return exact, engine_state(fresh)

    exact, loaded = run_ranks(1, work)[0]
    assert_same_state(stored(tmp_path / "blocking"), loaded, skip=["live/"])
    for key in (key for key in exact if key.startswith("exp_avg")):
        assert (loaded[key] - exact[key]).norm() <= (0.4 if precision == "int4" else 0.03) * exact[key].norm(), key
