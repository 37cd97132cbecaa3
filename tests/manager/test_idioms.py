"""Ordinary programs that use one folder for more than a single line of saves."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import unified_ckpt
from tests.manager.launches import in_child
from tests.support.engines import Layout, make_engine
from tests.support.faults import names_in
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import run_trainer


def test_each_rank_may_have_its_own_name_for_the_folder(tmp_path):
    def work():
        model, path = torch.nn.Linear(2, 2), tmp_path / f"worker-{dist.get_rank()}"
        model.load_state_dict({"weight": torch.ones(2, 2), "bias": torch.ones(2)})
        for number in range(3):
            unified_ckpt.save(path, model, client_state=number, async_save=number == 1)
        return unified_ckpt.load(path, model)[1], len(list(path.glob("unified-*/")))

    assert run_ranks(2, work) == [(2, 1), (2, 1)]


def test_the_first_rank_says_whether_latest_moves(tmp_path):
    def work():
        engine = make_engine(Layout(2, 2))
        for tag in "ab":
            engine.save_unified(tmp_path, tag, save_latest=dist.get_rank() == 0, keep_last=1)

    run_ranks(2, work)
    assert names_in(tmp_path) == ["b", "latest"]


def test_a_trainer_that_starts_afresh_may_replace_a_save_that_is_not_one_of_its_checkpoints(tmp_path):
    def save_final(trainer):
        unified_ckpt.save(tmp_path / "final", trainer.model, step=2)

    in_child(lambda: unified_ckpt.save(tmp_path / "final", torch.nn.Linear(2, 2), step=1).path)
    run_trainer(1, tmp_path, "plain", max_steps=2, after=save_final)
    assert unified_ckpt.open(tmp_path / "final").step == 2


def test_a_later_save_beside_numbered_folders_is_named(tmp_path):
    def work():
        model = torch.nn.Linear(2, 2)
        for step, name in enumerate(["best", "checkpoint-1", "interrupted"]):
            unified_ckpt.save(tmp_path / name, model, step=step)
        with logged() as said:
            return unified_ckpt.load(tmp_path, model)[0], said

    taken, (warning,) = in_child(work)
    assert taken.endswith("checkpoint-1") and f"{tmp_path}/interrupted" in warning and "best" not in warning


def test_a_look_at_earlier_weights_does_not_take_the_run_back(tmp_path):
    def work():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1, 6):
            if step == 5:
                unified_ckpt.load(tmp_path / "step-2", torch.nn.Linear(2, 2))
            unified_ckpt.save(tmp_path / f"step-{step}", model, optimizer, keep_last=3)

    in_child(work)
    assert names_in(tmp_path) == ["step-3", "step-4", "step-5"]


@pytest.mark.parametrize("path", [None, "checkpoint_1"])
def test_accelerate_goes_on_from_its_stock_checkpoints(tmp_path, path):
    def launch(unified, values, path=None):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator = Accelerator(cpu=True, project_config=project, unified_checkpoint=unified)
        model = torch.nn.Linear(1, 1)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        if unified:
            accelerator.load_state(path and str(tmp_path / "checkpoints" / path))
        resumed = model.weight.item()
        for value in values:
            torch.nn.init.constant_(model.weight, value)
            accelerator.save_state()
        return resumed

    run_ranks(1, launch, False, [1, 2])
    assert run_ranks(1, launch, True, [3], path) == [2]
    assert run_ranks(1, launch, True, []) == [3]
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_1", "checkpoint_2"]
