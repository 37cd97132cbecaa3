"""The README's main job on devices: train, stop, resume on another rank count, and open optimizer.pt."""

import re
import sys

import torch

from tests.support.gpus import needs_gpus, needs_standin
from tests.support.launchers import run
from tests.support.oracle import assert_same_state
from tests.support.trainers import assert_same_run, resumed_copy, run_trainer

pytestmark = needs_gpus


def test_trainer_with_loader_workers_moves_from_two_ranks_to_three(tmp_path):
    settings = {
        "max_steps": 8,  # a new epoch, and so new workers, after the first save
        "dataloader_num_workers": 1,
        "unified_checkpoint_config": {"gather_optimizer": True},
    }
    unbroken = run_trainer(2, tmp_path / "run", "zero3", **settings)
    resumed = resumed_copy(tmp_path, 3, 3, "zero2", **settings)
    assert_same_state(resumed.states["start"], unbroken.states[3])
    assert_same_run(resumed, unbroken, after=3)
    state = torch.load(tmp_path / "resumed/checkpoint-8/optimizer.pt", weights_only=True)["state"]
    found = {f"{slot}/{name}": value for name, slots in state.items() for slot, value in slots.items()}
    assert_same_state(found, resumed.states[8], skip=["weight/", "live/"])


@needs_standin  # the demo wants three devices
def test_the_demo():
    printed = run(sys.executable, "examples/demo.py", "--dataloader_num_workers=1", STANDIN_DEVICES="3")
    assert "on 2 GPUs" in printed and "Keeping the global batch of 12" in printed
    assert "equal to the checkpoint's: True" in printed
    assert float(re.search(r"Largest gap: (\S+)", printed)[1]) < 1e-3
