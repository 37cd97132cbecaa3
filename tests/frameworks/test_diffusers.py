"""An Accelerate loop in the manner of diffusers' examples. It runs under DDP: an engine holds only one model."""

import json

import pytest
import torch

import unified_ckpt
from tests.frameworks import inputs
from tests.frameworks.jobs import (
    PROGRAMS,
    Workplace,
    assert_same_losses,
    assert_same_outputs,
    files_in,
    torchrun,
)

pytestmark = pytest.mark.slow


def denoised_by(folder):
    from diffusers import UNet2DModel

    image, caption = torch.linspace(-1, 1, 48).view(1, 3, 4, 4), torch.ones(1, 20)
    with torch.no_grad():
        return UNet2DModel.from_pretrained(folder)(image, 500, caption).sample


def test_a_job_resumes_on_more_ranks_and_ends_with_the_same_average(tmp_path):
    workplace = Workplace(tmp_path)
    inputs.write_bert(tmp_path / "encoder")
    stock, ours = tmp_path / "stock", tmp_path / "ours"

    def train(ranks, output, steps, switch):
        workplace.run(*torchrun(ranks), PROGRAMS / "train_diffusion.py", output, steps, switch=switch)
        return json.loads((output / "losses.json").read_text())

    unbroken = train(2, stock, 6, None)
    before = train(2, ours, 2, "1")
    after = train(3, ours, 6, "1")
    assert list(after) == ["3", "4", "5", "6"]
    assert_same_losses((before | after).values(), unbroken.values())
    unified_ckpt.open(ours / "checkpoint-6").verify()
    hooks_files = {name for name in files_in(stock / "checkpoint-6") if "/" in name}
    assert hooks_files and hooks_files <= files_in(ours / "checkpoint-6")
    assert_same_outputs(*map(denoised_by, [ours / "unet", stock / "unet", stock / "checkpoint-2/unet_ema"]))
