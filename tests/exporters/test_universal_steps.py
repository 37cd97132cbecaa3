"""DeepSpeed's universal loader hands `step` to the optimizer as it finds it: a tensor for torch, or a number."""

from dataclasses import replace

import pytest

import unified_ckpt
from tests.support.engines import OFFLOAD, Layout, Run, assert_continues, make_engine, save_run, train
from tests.support.oracle import engine_state
from tests.support.ranks import run_ranks
from tests.support.stock import command

pytestmark = pytest.mark.slow
# FusedAdam, or DeepSpeedCPUAdam under offload.
THEIRS = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}


def one_group(model):
    return [{"params": list(model.parameters()), "weight_decay": 0.1}]


@pytest.mark.parametrize(
    "resumed",
    [
        Layout(1, 2),
        Layout(1, 1, config=THEIRS),
        Layout(1, 2, zero=OFFLOAD, config=THEIRS),
        # Stage 3 gives one object to all its sub groups, each of which would advance a tensor.
        Layout(1, 3, zero={"sub_group_size": 100}, config=THEIRS),
    ],
    ids=str,
)
def test_stock_deepspeed_continues_fused_adam_from_our_universal_output(resumed, tmp_path):
    unbroken = save_run(Layout(1, 2, config=THEIRS), tmp_path / "run", groups=one_group)
    command("convert", tmp_path / "run", tmp_path / "out/u", "--to", "universal")

    def work():
        unified_ckpt.disable()
        config = resumed.config | {"checkpoint": {"load_universal": True}}
        engine = make_engine(replace(resumed, config=config), seed=2, groups=one_group)
        engine.load_checkpoint(tmp_path / "out")
        return Run(engine_state(engine), train(engine, range(3, 6)), engine_state(engine))

    assert_continues(run_ranks(1, work)[0], unbroken, 1e-5)
