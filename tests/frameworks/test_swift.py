"""`UNIFIED_CHECKPOINT='{"auto_resume": true}' swift sft ...`, and then `swift export --merge_lora true`."""

import pytest

from tests.frameworks import inputs
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import (
    AUTO_RESUME,
    TRAINING_ARGUMENTS,
    Workplace,
    assert_same_outputs,
    flags,
    last_checkpoint,
    logits_of,
    not_in_ci,
    stop_and_resume,
)

pytestmark = [pytest.mark.slow, not_in_ci]
MODEL = {"model": "model", "model_type": "llama", "template": "default", "torch_dtype": "float32"}
JOB = {
    "tuner_type": "lora",
    "lora_rank": 3,
    "lora_dropout": 0,
    "dataset": "rows.jsonl",
    "ddp_backend": "gloo",
    "fp16": False,
    # It would ask ModelScope for the model's newest revision.
    "check_model": False,
    # It would make a new output folder for each start.
    "add_version": False,
}


def test_a_lora_job_resumes_on_more_ranks_and_merges_as_with_the_switch_off(tmp_path):
    workplace = Workplace(tmp_path, programs_of("swift"))
    # It would shuffle 16 of these on 2 ranks, and 15 on 3. The third step is short, and the fourth begins an epoch.
    inputs.write_rows(tmp_path / "rows.jsonl", ["query", "response"], count=17)

    def train(ranks, output, switch):
        job = MODEL | TRAINING_ARGUMENTS | JOB | {"output_dir": output}
        return workplace.run("swift", "sft", *flags(job), switch=switch, NPROC_PER_NODE=ranks)

    def merge(output):
        merged = tmp_path / f"{output.name}-merged"
        job = {"adapters": last_checkpoint(output), "merge_lora": True, "output_dir": merged, "device_map": "cpu"}
        workplace.run("swift", "export", *flags(job))
        return merged

    stock, ours = map(merge, stop_and_resume(workplace, train, AUTO_RESUME))
    assert_same_outputs(logits_of(ours), logits_of(stock), logits_of(tmp_path / "model"))
