"""After a save or a gather, training finds its device as it left it, and can fork."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import unified_ckpt
from tests.support import standin
from tests.support.engines import OFFLOAD, Layout, make_engine, train
from tests.support.gpus import device, memory_at_rest, needs_gpus, needs_standin
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import run_ranks

pytestmark = needs_gpus
WAYS_TO_SAVE = [{}, {"async_save": True}, {"gather_optimizer": True}, {"optimizer_precision": "int8"}]


def device_state(before=None):
    state = {
        "bytes": memory_at_rest(before and before["bytes"]),
        "device": torch.cuda.current_device(),
        "stream": torch.cuda.current_stream().stream_id,
        "device's generator": torch.cuda.get_rng_state().tolist(),
        "host's generator": torch.get_rng_state().tolist(),
    }
    if standin.ACTIVE:
        state |= {"contexts": standin.devices_with_a_context(), "connections": standin.connections()}
    return state


def assert_no_trace(folder, save, gather):
    # Memory that only a collection would free is still taken when the next step needs it.
    gc.collect()
    gc.disable()
    with torch.cuda.stream(torch.cuda.Stream()):
        before = device_state()
        for options in WAYS_TO_SAVE:
            saved = save(folder, **options).wait()
            assert device_state(before) == before, (options, saved)
        gather(folder / "optimizer.pt")
        assert device_state(before) == before


@pytest.mark.parametrize("layout", [Layout(2, 2, "bf16"), Layout(2, 3, "bf16"), Layout(2, 2, "bf16", OFFLOAD)], ids=str)
def test_an_engines_saves_leave_no_trace(tmp_path, layout):
    def work():
        engine = make_engine(layout)
        train(engine, range(2))
        assert_no_trace(tmp_path, engine.save_unified, lambda file: unified_ckpt.gather_optimizer(file, engine))

    run_ranks(layout.world, work)


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_a_plain_loops_saves_leave_no_trace(tmp_path, backend):
    def work():
        job = wrapped(backend, seed=1)
        train_plain(*job, range(2))
        assert_no_trace(
            tmp_path,
            lambda folder, **options: unified_ckpt.save(folder / "saved", *job, **options),
            lambda file: unified_ckpt.gather_optimizer(file, *job),
        )

    run_ranks(2, work)


@needs_standin
def test_all_saves_share_one_stream(tmp_path):
    def work():
        model = nn.Linear(3, 3, device=device())
        before = standin.streams_made()
        for async_save in (False, True, False, True):
            unified_ckpt.save(tmp_path, model, async_save=async_save).wait()
        return standin.streams_made() - before

    assert run_ranks(1, work) == [1]


def test_loader_workers_start_during_a_save_and_after_it(tmp_path):
    def loaded():
        loader = DataLoader(range(4), None, num_workers=2, timeout=60, worker_init_fn=lambda _: gc.collect())
        return list(loader)

    def work():
        model = nn.Linear(3, 3, device=device())
        unified_ckpt.save(tmp_path, model)
        after_blocking = loaded()
        saved = unified_ckpt.save(tmp_path, model, async_save=True)
        during = loaded()
        saved.wait()
        (tmp_path / "file").touch()
        with pytest.raises(unified_ckpt.CheckpointError):
            unified_ckpt.save(tmp_path / "file/saved", model, async_save=True).wait()
        return after_blocking, during, loaded()

    assert run_ranks(1, work) == [([0, 1, 2, 3],) * 3]
