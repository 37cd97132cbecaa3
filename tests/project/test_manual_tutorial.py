"""The tutorial, followed from its first launch to its end as it is written."""

import shlex

import pytest
import torch

import unified_ckpt
from tests.support.launchers import launcher, run
from tests.support.manual import ROOT, blocks
from tests.support.stock import command


def printed_by(line):
    """Both streams. Only the launcher's address is added, to keep it on loopback."""
    program, *words = shlex.split(line)
    if program == "unified-ckpt":
        return command(*words)
    assert [program, words[0]] == ["torchrun", "--nproc_per_node"], line
    return run("sh", "-c", '"$@" 2>&1', "sh", *launcher("torchrun", words[1]), *words[2:], cwd=".")


@pytest.mark.slow
def test_each_step_prints_and_leaves_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    setup, *steps, reading = (block for block in blocks() if block.page == "tutorial")
    assert "scripts/setup.sh" in setup.text  # which made the environment that this test runs in

    printed = ""
    for block in steps:
        if block.language == "text":
            assert set(block.text.splitlines()) <= set(printed.splitlines()), printed
        else:
            printed = "".join(map(printed_by, block.text.splitlines()))
            assert len(printed.splitlines()) < 60, f"the losses are lost in this much output:\n{printed}"

    names, checkpoint = reading.run(), unified_ckpt.open("runs/finetune")
    assert (checkpoint.step, checkpoint.world_size) == (8, 3)
    assert f"# {names['state']['step']!r} {names['state']['exp_avg'].shape}" in reading.text
    assert torch.equal(names["state"]["exp_avg"], checkpoint.optimizer_state["lm_head.weight"]["exp_avg"])
    assert torch.equal(names["model"].lm_head.weight, checkpoint.weights["lm_head.weight"])
