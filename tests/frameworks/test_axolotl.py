"""`UNIFIED_CHECKPOINT=1 axolotl train job.yaml`, with its own `auto_resume_from_checkpoints`."""

import pytest
import yaml

from tests.frameworks import inputs
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import (
    STEPS,
    STOP,
    Workplace,
    assert_same_outputs,
    logits_of,
    not_in_ci,
    stop_and_resume,
    torchrun,
)

pytestmark = [pytest.mark.slow, not_in_ci]
JOB = {
    "base_model": "model",
    "datasets": [{"path": "rows.jsonl", "ds_type": "json", "type": "completion"}],
    "dataset_prepared_path": "prepared",
    "dataset_num_proc": 1,
    "sequence_len": 64,
    "deepspeed": "zero3.json",
    "bf16": False,
    "fp16": False,
    "float32": True,
    "micro_batch_size": 3,
    "gradient_accumulation_steps": 1,
    "optimizer": "adamw_torch",
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "warmup_steps": 0,
    "max_steps": STEPS,
    "save_steps": STOP,
    "logging_steps": 1,
    "dataloader_num_workers": 0,
    "auto_resume_from_checkpoints": True,
}


def test_a_job_resumes_on_more_ranks_and_ends_with_the_same_model(tmp_path):
    workplace = Workplace(tmp_path, programs_of("axolotl"))
    inputs.write_rows(tmp_path / "rows.jsonl", ["text"])

    def train(ranks, output, switch):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | {"output_dir": str(output)}))
        launcher = ["--launcher", "torchrun", "--", *torchrun(ranks)[1:]]
        return workplace.run("axolotl", "train", "job.yaml", *launcher, switch=switch)

    stock, ours = stop_and_resume(workplace, train)
    assert_same_outputs(logits_of(ours), logits_of(stock), logits_of(tmp_path / "model"))
