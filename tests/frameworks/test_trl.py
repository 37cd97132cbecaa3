"""`UNIFIED_CHECKPOINT='{"auto_resume": true}' trl sft ...`, and its other commands."""

import pytest

from tests.frameworks import inputs
from tests.frameworks.jobs import (
    AUTO_RESUME,
    PROGRAMS,
    TRAINING_ARGUMENTS,
    Workplace,
    assert_same_outputs,
    flags,
    logits_of,
    not_in_ci,
    stop_and_resume,
    torchrun,
)

pytestmark = pytest.mark.slow
JOBS = {
    "sft": (["prompt", "completion"], {}),
    "dpo": (
        ["prompt", "chosen", "rejected"],
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.6},
    ),
    "grpo": (
        ["prompt"],
        {"reward_funcs": "rewards.by_word_numbers", "num_generations": 3, "max_completion_length": 3},
    ),
}


@pytest.mark.parametrize("name", [name if name == "dpo" else pytest.param(name, marks=not_in_ci) for name in JOBS])
def test_a_job_resumes_on_more_ranks_and_ends_with_the_same_model(tmp_path, name):
    workplace = Workplace(tmp_path)
    columns, settings = JOBS[name]
    inputs.write_rows(tmp_path / "data/train.jsonl", columns)
    (tmp_path / "rewards.py").symlink_to(PROGRAMS / "rewards.py")
    job = TRAINING_ARGUMENTS | {"model_name_or_path": "model", "dataset_name": "data", "dtype": "float32"} | settings

    def train(ranks, output, switch):
        return workplace.run("trl", name, *flags(job), "--output_dir", output, *torchrun(ranks)[1:], switch=switch)

    # Each rank samples GRPO's completions with its own generator, so other ranks draw others.
    stock, ours = stop_and_resume(workplace, train, AUTO_RESUME, same_losses=name != "grpo")
    if name == "grpo":
        stock, ours = stock / "checkpoint-2", ours / "checkpoint-2"
    assert_same_outputs(logits_of(ours), logits_of(stock), logits_of(tmp_path / "model"))
