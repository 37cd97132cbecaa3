"""Device tensors travel only on the groups that a training step uses, and by collectives that connect no pairs."""

import errno
import gc
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

import unified_ckpt
from tests.support import standin
from tests.support.engines import Layout, adamw, make_engine, train
from tests.support.faults import on_nodes
from tests.support.gpus import device, memory_at_rest, needs_standin
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.ranks import error_of, run_ranks
from tests.support.split_jobs import Grid, Hand, Job
from tests.support.trainers import fit
from unified_ckpt.storage import LocalStore

pytestmark = needs_standin


@pytest.fixture
def small_windows(monkeypatch):
    """A tiny model then takes several to gather."""
    for module in ("exporters.outputs", "saving.gather"):
        monkeypatch.setattr(f"unified_ckpt.{module}.WINDOW_BYTES", 4096)


@pytest.fixture(autouse=True)
def tiny_replicas_are_sent(monkeypatch):
    monkeypatch.setattr("unified_ckpt.loading.reshard._WORTH_SENDING", 64)


@contextmanager
def recorded():
    """The collectives of the block, as a list that is filled at its end."""
    calls, before = [], len(standin.collectives())
    yield calls
    calls += standin.collectives()[before:]


@contextmanager
def leaving_no_trace():
    gc.collect()
    connections, memory = standin.connections(), memory_at_rest()
    with recorded() as calls:
        yield calls
    assert (standin.connections(), memory_at_rest(memory)) == (connections, memory)


def names(calls):
    return {call.name for call in calls}


def groups(calls):
    return {call.group for call in calls}


def moments_in(file):
    state = torch.load(file, weights_only=True)["state"]
    return {f"{slot}/{name}": value for name, values in state.items() for slot, value in values.items()}


GRIDS = {
    "zero2": (Grid(2, dp=2), Hand()),
    "zero3": (Grid(3, dp=2), Hand(out_bias=False)),
    "pipeline": (Grid(0, dp=2, pp=2), Hand()),
    "tensor parallel": (Grid(0, dp=2, tp=2), Hand()),
    "experts": (Grid(0, dp=4, ep=2), Hand(layers=1, experts=2)),
}


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("grid, make_model", GRIDS.values(), ids=GRIDS)
def test_an_engine_saves_with_no_collective_and_gathers_and_loads_on_its_own_groups(tmp_path, grid, make_model):
    def work():
        job = Job(grid, make_model)
        with recorded() as training:
            job.train([0])
        del training[-1]  # the test's own average of the loss, on the world
        job.train([1])

        with leaving_no_trace() as blocking:
            job.save(tmp_path)
        with leaving_no_trace() as background:
            job.save(tmp_path, async_save=True, gather_optimizer=True).wait()
        with leaving_no_trace() as gather:
            unified_ckpt.gather_optimizer(tmp_path / "optimizer.pt", job.engine)
        state = job.state()
        job.train([2])
        connections = standin.connections()
        with recorded() as load:
            job.load(tmp_path)

        assert not blocking and not background and standin.connections() == connections
        assert names(gather) == {"reduce"} and len(gather) > 1
        assert load and names(load) <= {"broadcast", *names(training)} - {"send", "recv", "alltoall_base"}
        assert groups(gather + load) <= groups(training)
        assert_same_state(moments_in(tmp_path / "optimizer.pt"), state, skip=["live/", "weight/"])
        assert_same_state(job.state(), state)

    run_ranks(grid.world, work)


def test_a_model_built_under_zero_init_is_gathered_without_the_engines_unused_group(tmp_path):
    def work():
        engine = make_engine(Layout(2, 3, zero_init=True))
        train(engine, [0])
        with leaving_no_trace() as calls:
            engine.save_unified(tmp_path, gather_optimizer=True)
        return names(calls)

    assert run_ranks(2, work) == [{"reduce"}] * 2


@pytest.mark.parametrize("grid", [Grid(2, dp=2), Grid(0, dp=2, tp=2)], ids=str)
def test_a_part_with_no_wrapper_travels_on_the_engines_groups(tmp_path, grid):
    def work():
        job = Job(grid, Hand())
        torch.manual_seed(0)
        saved, loaded = (nn.Linear(30, 30, device=device()) for _ in range(2))
        job.save(tmp_path, parts={"ema": saved})
        with recorded() as calls:
            job.load(tmp_path, parts={"ema": loaded})
        assert torch.equal(loaded.weight, saved.weight)
        assert "broadcast" in names(calls) and dist.group.WORLD.group_name not in groups(calls)

    run_ranks(grid.world, work)


@pytest.mark.parametrize("backend", ["hsdp", "ddp on a clone of the world"])
def test_replicas_are_read_once_and_broadcast_on_the_models_groups(tmp_path, backend):
    def build(seed, place):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(4))).to(device())
        if backend == "hsdp":
            fully_shard(model, mesh=place)
        else:
            model = DistributedDataParallel(model, process_group=place)
        optimizer = adamw(model.parameters())
        model(torch.ones(2, 300, device=device())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    def work():
        place = init_device_mesh("cuda", (2, 2), mesh_dim_names=("r", "s")) if backend == "hsdp" else dist.new_group()
        with recorded() as training:
            first, second = build(1, place), build(2, place)
        with leaving_no_trace() as save:
            unified_ckpt.save(tmp_path, *first, gather_optimizer=True)
        sizes, read = [], LocalStore.read_once
        LocalStore.read_once = lambda *args: (sizes.append(len(args[3])), read(*args))
        with leaving_no_trace() as load:
            unified_ckpt.load(tmp_path, *second)
        assert (names(save), names(load)) == ({"reduce"}, {"broadcast"}) and groups(save + load) <= groups(training)
        assert dist.group.WORLD.group_name not in groups(save + load)
        state = torch_state(*first)
        assert_same_state(torch_state(*second), state)
        assert_same_state(moments_in(tmp_path / "optimizer.pt"), state, skip=["live/", "weight/"])
        return sum(sizes)

    read = run_ranks(4 if backend == "hsdp" else 2, work)
    assert sum(read) < 1.2 * sum(file.stat().st_size for file in tmp_path.glob("*/*.safetensors"))


def test_another_nodes_files_come_through_the_host(tmp_path):
    def save():
        engine = make_engine(Layout(2, 2), seed=1)
        train(engine, range(2))
        engine.save_unified("run")
        return engine_state(engine)

    def load():
        engine = make_engine(Layout(2, 2), seed=2)
        train(engine, range(2))
        with leaving_no_trace() as calls:
            engine.load_unified("run")
        assert names(calls) <= {"broadcast", "allgather_base"}
        assert_same_state(engine_state(engine), state)

    state = on_nodes(tmp_path, "ab", save)[0]
    on_nodes(tmp_path, "ba", load)


@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
def test_trainers_model_file_and_its_check_for_a_sigterm_make_no_connection(tmp_path, backend):
    class Watched(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            with leaving_no_trace() as calls:
                super()._save_checkpoint(*args, **kwargs)
            saves.append(names(calls))

    def work():
        record = fit(tmp_path, backend, trainer_class=Watched, max_steps=3, enable_jit_checkpoint=True)
        # The all-gather is Trainer's own count of operations, and the broadcast ends the ranks' wait for each other.
        assert saves and all(used - {"allgather", "barrier"} == {"reduce", "broadcast"} for used in saves), saves
        assert {peer for _, peer in standin.connections()} == {"ring"}
        return record.states[3]

    saves = []
    state = run_ranks(2, work)[0]
    written = load_file(tmp_path / "checkpoint-3/model.safetensors")
    assert written and all(torch.equal(weight, state[f"weight/{name}"]) for name, weight in written.items())


def test_a_gather_waits_for_kernels_that_are_queued_on_the_callers_stream(tmp_path):
    def work():
        model = nn.Linear(40, 40, device=device())
        optimizer = adamw(model.parameters())
        model(torch.ones(40, device=device())).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            optimizer.state[model.weight]["exp_avg"].fill_(7)
            unified_ckpt.gather_optimizer(tmp_path / "optimizer.pt", model, optimizer)

    run_ranks(1, work)
    assert moments_in(tmp_path / "optimizer.pt")["exp_avg/weight"].unique().tolist() == [7]


def test_a_gather_that_fails_half_way_raises_on_all_ranks_and_training_goes_on(tmp_path, monkeypatch, small_windows):
    def render(output, sink, slabs):
        next(slabs)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def work():
        engine = make_engine(Layout(2, 2))
        train(engine, [0])
        _, message = error_of(unified_ckpt.gather_optimizer, tmp_path / "optimizer.pt", engine)
        return "No space left" in message, train(engine, [1])

    monkeypatch.setattr("unified_ckpt.saving.gather.render", render)
    first, second = run_ranks(2, work)
    assert first == second and first[0] and not os.listdir(tmp_path)
