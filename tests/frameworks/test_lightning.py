"""A Lightning script with `DeepSpeedStrategy` and `ckpt_path="last"`, and then Lightning's own conversion."""

import json

import pytest
import torch

import unified_ckpt
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import PROGRAMS, TOLERANCE, Workplace, assert_same_losses, files_in, not_in_ci
from tests.support.oracle import assert_same_state

pytestmark = [pytest.mark.slow, not_in_ci]
SCRIPT = "python", PROGRAMS / "train_lightning.py"


def test_a_job_resumes_on_more_ranks_and_converts_as_with_the_switch_off(tmp_path):
    workplace = Workplace(tmp_path, programs_of("lightning"))
    stock, ours = tmp_path / "stock", tmp_path / "ours"

    def train(ranks, output, epochs, switch):
        workplace.run(*SCRIPT, ranks, output, epochs, switch=switch)
        return json.loads((output / "losses.json").read_text())

    def export(output, switch):
        workplace.run(*SCRIPT, "export", output, switch=switch)
        return torch.load(output / "outputs.pt")

    unbroken = train(2, stock, 3, None)
    unbroken_state = workplace.take_state()
    assert any("zero_pp_rank_1" in name for name in files_in(stock))
    # An epoch has two steps. Lightning keeps no position within one.
    before = train(2, ours, 1, "1")
    after = train(3, ours, 3, "1")
    assert_same_state(workplace.take_state(), unbroken_state)
    assert list(after) == ["3", "4", "5", "6"]
    assert_same_losses((before | after).values(), unbroken.values())
    assert unified_ckpt.open(ours / "last.ckpt").world_size == 3
    assert {file.name for file in ours.iterdir()} == {file.name for file in stock.iterdir()}
    torch.testing.assert_close(export(ours, "1"), export(stock, None), rtol=0, atol=TOLERANCE)
