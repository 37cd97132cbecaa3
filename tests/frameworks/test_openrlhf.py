"""`UNIFIED_CHECKPOINT=1 deepspeed --module openrlhf.cli.train_sft ...`, which calls the engine's `save_checkpoint`."""

import re

import pytest

import unified_ckpt
from tests.frameworks import inputs
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import STEPS, STOP, Workplace, files_in, flags, logits_of, not_in_ci
from tests.support.oracle import assert_same_state
from tests.support.ports import free_port

pytestmark = [pytest.mark.slow, not_in_ci]
JOB = {
    "model.model_name_or_path": "model",
    "data.dataset": "rows.jsonl",
    "data.output_key": "output",
    "train.batch_size": 6,
    "train.micro_batch_size": 1,
    "train.max_epochs": 1,
    "ds.zero_stage": 3,
    "ds.attn_implementation": "eager",
    "adam.lr": 0.01,
    "ckpt.save_steps": STOP,
}


def test_sft_resumes_on_more_ranks(tmp_path):
    workplace = Workplace(tmp_path, programs_of("openrlhf"), on_standin=True)
    inputs.write_rows(tmp_path / "rows.jsonl", ["input", "output"], count=6 * STEPS)
    stock, ours = tmp_path / "stock", tmp_path / "ours"

    def train(ranks, output, switch):
        launcher = ["deepspeed", f"--include=localhost:{','.join(map(str, range(ranks)))}"]
        launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}", "--module", "openrlhf.cli.train_sft"]
        job = JOB | {"ckpt.path": output, "ckpt.output_dir": f"{output}-model"}
        return workplace.run(*launcher, *flags(job), "--ckpt.load_enable", switch=switch)

    train(2, stock, None)
    unbroken_state = workplace.take_state()
    assert any("zero_pp_rank_1" in name for name in files_in(stock))
    workplace.kills_next = True
    train(2, ours, "1")
    assert_same_state(workplace.take_state(), unbroken_state)
    assert re.search(r"consumed_samples: 12\b", train(3, ours, "1"))
    assert_same_state(workplace.take_state(), unbroken_state)
    assert unified_ckpt.open(ours).world_size == 3

    # It trains only in 16 bits, where sums in another order show.
    resumed, unbroken, untrained = (logits_of(tmp_path / name) for name in ("ours-model", "stock-model", "model"))
    gap, learnt = (resumed - unbroken).abs().max(), (unbroken - untrained).abs().max()
    print(f"Largest gap in the outputs: {gap:.1e}. Training moved them by {learnt:.1e}.")
    assert gap < learnt / 20
