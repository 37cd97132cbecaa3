"""A backend or a device that cannot be served is refused by name, before any training or writing."""

import os

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout, make_engine, train
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import fit
from unified_ckpt import UnsupportedError

SWITCHED_ON = {"unified_checkpoint": True}


@pytest.fixture
def mpi(monkeypatch):
    """No wheel of torch has MPI. So the ranks use gloo, and torch describes their groups as it would MPI's."""
    monkeypatch.setattr(dist, "get_backend_config", lambda group=None: str(dist.BackendConfig("mpi")))


def test_the_mpi_backend_is_refused_when_the_engine_is_made(mpi):
    for kind, message in run_ranks(2, error_of, make_engine, Layout(2, 2, config=SWITCHED_ON)):
        assert kind is UnsupportedError and "'mpi' backend" in message


def test_stock_checkpoints_go_on_working_over_mpi(mpi, tmp_path):
    def work():
        first, second = (make_engine(Layout(2, 2), seed=seed) for seed in (1, 2))
        train(first, range(2))
        first.save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        return train(first, [2]) == train(second, [2])

    assert run_ranks(2, work) == [True, True]


def test_trainer_over_mpi_is_refused_with_the_switch_on_and_resumes_as_stock_with_it_off(mpi, tmp_path):
    def work():
        kind, message = error_of(fit, tmp_path, "zero2")
        assert kind is UnsupportedError and "'mpi' backend" in message and not os.listdir(tmp_path)
        dist.barrier()
        fit(tmp_path, "zero2", unified_checkpoint=False, max_steps=3)
        return list(fit(tmp_path, "zero2", unified_checkpoint=False, max_steps=4, resume=True).losses)

    assert run_ranks(2, work) == [[4], [4]]


def test_a_device_that_torch_accelerator_does_not_drive_is_refused(tmp_path):
    def work():
        from torch._lazy import ts_backend  # the device that XLA is built on

        ts_backend.init()
        return error_of(unified_ckpt.save, tmp_path, torch.nn.Linear(2, 2).to("lazy"))

    kind, message = run_ranks(1, work)[0]
    assert kind is UnsupportedError and "'lazy' devices" in message and not os.listdir(tmp_path)
