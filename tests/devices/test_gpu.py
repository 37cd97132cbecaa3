"""Saves and loads of jobs on devices: through pinned buffers, behind queued kernels, and within a budget."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import OFFLOAD, Layout, assert_continues, make_engine, resume_run, save_run, train
from tests.support.gpus import device, needs_gpus
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import run_ranks

pytestmark = needs_gpus
WAYS_TO_SAVE = [{}, {"async_save": True}, {"async_save": True, "async_memory": "64MiB"}]


def ballasted(millions):
    """Makes a Llama with one large weight more. It costs no matrix product, and all of its moments differ."""

    def make():
        model = models.llama()
        norm = model.model.norm
        norm.ballast = nn.Parameter(torch.randn(int(millions * 1000), 1001))
        norm.register_forward_hook(lambda norm, _, output: output + norm.ballast.square().mean())
        return model

    return make


def large(world, stage, zero=()):
    return Layout(world, stage, "bf16", {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7, **dict(zero)})


def stored(path):
    checkpoint = unified_ckpt.open(path)
    state = {f"weight/{name}": weight for name, weight in checkpoint.weights.items()}
    return state | {f"{s}/{name}": v for name, values in checkpoint.optimizer_state.items() for s, v in values.items()}


def save_in_every_way(folder, save, step, state):
    """Each save must hold the step that asked for it, though the next follows at once. Returns the last one's state."""
    assert dist.get_backend() == "nccl"
    step(0)
    for number, options in enumerate(WAYS_TO_SAVE, 1):
        expected = state()
        saved = save(folder / str(number), **options)
        step(number)
        saved.wait()
        if dist.get_rank() == 0:
            assert_same_state(stored(folder / str(number)), expected, skip=["live/"])
    return expected


@pytest.mark.parametrize(
    "layout, millions",
    [
        (large(1, 1), 6),  # more than 64 MiB, so that buffers are filled twice
        (large(2, 1), 1),
        (large(2, 2), 1),
        (large(2, 3), 1),
        (large(2, 2, OFFLOAD), 1),
        (large(2, 3, OFFLOAD | {"offload_param": {"device": "cpu", "pin_memory": True}}), 1),
    ],
    ids=str,
)
def test_an_engine_saves_its_own_step_and_resumes_from_it(tmp_path, layout, millions):
    def work():
        engine = make_engine(layout, ballasted(millions))
        assert engine.device.type == "cuda"
        saved = save_in_every_way(
            tmp_path, engine.save_unified, lambda step: train(engine, [step]), lambda: engine_state(engine)
        )
        fresh = make_engine(layout, ballasted(millions), seed=1)
        fresh.load_unified(tmp_path / "3")
        assert_same_state(engine_state(fresh), saved)
        train(fresh, [3])
        assert_same_state(engine_state(fresh), engine_state(engine))

    run_ranks(layout.world, work)


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_a_plain_loop_saves_its_own_step_and_resumes_from_it(tmp_path, backend):
    def work():
        job, fresh = (wrapped(backend, seed, ballasted(1)) for seed in (1, 2))
        saved = save_in_every_way(
            tmp_path,
            lambda folder, **options: unified_ckpt.save(folder, *job, **options),
            lambda step: train_plain(*job, [step]),
            lambda: torch_state(*job),
        )
        unified_ckpt.load(tmp_path / "3", *fresh)
        assert_same_state(torch_state(*fresh), saved)
        train_plain(*fresh, [3])
        assert_same_state(torch_state(*fresh), torch_state(*job))

    run_ranks(2, work)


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
        return [value.item() for value in model.weight.aminmax()]

    assert run_ranks(1, work) == [[1, 1]]


def test_a_reshard_and_a_gather_take_less_device_memory_than_one_tensor(tmp_path):
    def extra_mib(call, *args):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(*args)
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def work(layout, seed):
        engine = make_engine(layout, ballasted(27), seed)  # 103 MiB as a master or a moment
        train(engine, [seed])
        moved = extra_mib(engine.load_unified if seed else engine.save_unified, tmp_path)
        gathered = extra_mib(unified_ckpt.gather_optimizer, tmp_path / f"{seed}.pt", engine)
        assert max(moved, gathered) < 100, (moved, gathered)

    run_ranks(2, work, large(2, 2), 0)
    run_ranks(3, work, large(3, 3), 1)
    saved = stored(tmp_path)
    for file in ("0.pt", "1.pt"):
        state = torch.load(tmp_path / file, weights_only=True, mmap=True)["state"]
        found = {f"{slot}/{name}": value for name, values in state.items() for slot, value in values.items()}
        assert_same_state(found, saved, skip=["weight/"])


def test_dropout_on_the_device_goes_on_bit_for_bit(tmp_path):
    def make_model():
        return models.llama(attention_dropout=0.3)

    unbroken = save_run(Layout(2, 2, "bf16"), tmp_path, make_model)
    assert_continues(resume_run(Layout(2, 2, "bf16"), tmp_path, make_model), unbroken, tolerance=0)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_the_device_encodes_alike_in_the_background_and_decodes_as_the_host_does(tmp_path, precision):
    def work():
        engine, fresh = (make_engine(large(1, 2), ballasted(2.5), seed) for seed in (1, 2))
        train(engine, range(2))
        exact = engine_state(engine)
        engine.save_unified(tmp_path / "blocking", optimizer_precision=precision)
        engine.save_unified(tmp_path / "background", optimizer_precision=precision, async_save=True)
        train(engine, [2])
        fresh.load_unified(tmp_path / "background")
        return exact, engine_state(fresh)

    exact, loaded = run_ranks(1, work)[0]
    assert_same_state(stored(tmp_path / "blocking"), loaded, skip=["live/"])
    for key in (key for key in exact if key.startswith("exp_avg")):
        assert (loaded[key] - exact[key]).norm() <= (0.4 if precision == "int4" else 0.03) * exact[key].norm(), key


def test_a_model_on_two_devices_resumes_with_both_generators(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")

    def make_job(seed):
        torch.manual_seed(seed)
        model = nn.ModuleList(nn.Linear(9, 9, device=f"cuda:{index}") for index in range(2))
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        for layer in model:
            layer(torch.randn(9, device=layer.weight.device)).square().sum().backward()
        optimizer.step()
        return torch_state(model, optimizer)

    def work():
        job = make_job(1)
        step(*job)
        saved = unified_ckpt.save(tmp_path, *job, async_save=True)
        unbroken = step(*job)
        saved.wait()
        fresh = make_job(2)
        unified_ckpt.load(tmp_path, *fresh)
        assert torch.cuda.current_device() == 0
        assert_same_state(step(*fresh), unbroken)

    run_ranks(1, work)
