"""Each of two installations resumes, on another rank count, what the other saved.

OTHER_PYTHON names the second interpreter, which runs this file as a script. scripts/oldest.sh installs one.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import tests.conftest  # noqa: F401  the environment of the tests, when this is run as a script
from tests.support import models
from tests.support.engines import Layout, assert_continues, resume_run, save_run
from tests.support.oracle import assert_same_state
from tests.support.trainers import assert_same_run, run_trainer

ENGINES = [(Layout(2, 2), Layout(3, 3), 1e-4), (Layout(2, 3, "bf16"), Layout(1, 1, "bf16"), 3e-2)]
TRAINERS = [((2, "zero2"), (3, "ddp")), ((2, "ddp"), (1, "zero3"))]
# The checkpoint is in the middle of the second epoch.
RUN = {"max_steps": 9, "save_steps": 7, "warmup_steps": 2, "restore_callback_states_from_checkpoint": True}


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def save_all(folder):
    """The oracle's record of each unbroken run is kept beside the checkpoints."""
    engines = [save_run(saved, folder / str(saved), lr_scheduler=schedule) for saved, *_ in ENGINES]
    trainers = [run_trainer(world, folder / backend, backend, **RUN) for (world, backend), _ in TRAINERS]
    torch.save((transformers.__version__, engines, trainers), folder / "unbroken.pt")


def resume_all(folder):
    release, engines, trainers = torch.load(folder / "unbroken.pt", weights_only=False)
    assert release != transformers.__version__
    for (saved, layout, tolerance), unbroken in zip(ENGINES, engines, strict=True):
        assert_continues(resume_run(layout, folder / str(saved), lr_scheduler=schedule), unbroken, tolerance)
    for ((_, saved), (world, backend)), unbroken in zip(TRAINERS, trainers, strict=True):
        checkpoint = folder / saved / "checkpoint-7"
        resumed = run_trainer(world, folder / f"resumed-{saved}", backend, resume=str(checkpoint), **RUN)
        assert_same_state(resumed.states["start"], unbroken.states[7])
        assert_same_run(resumed, unbroken, after=7)
        for name, weight in models.LlamaForCausalLM.from_pretrained(checkpoint).named_parameters():
            assert torch.equal(weight, unbroken.states[7][f"live/{name}"]), name


@pytest.mark.slow
@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="OTHER_PYTHON is not set")
def test_each_resumes_what_the_other_saved(tmp_path):
    save_all(tmp_path / "here")
    command = [os.environ["OTHER_PYTHON"], "-m", __name__, tmp_path / "here", tmp_path / "there"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
    resume_all(tmp_path / "there")


if __name__ == "__main__":
    resume_all(Path(sys.argv[1]))
    save_all(Path(sys.argv[2]))
