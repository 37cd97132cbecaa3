"""`UNIFIED_CHECKPOINT=1 llamafactory-cli train job.yaml`, and then `llamafactory-cli export`."""

import pytest
import torch
from safetensors.torch import load_file

from tests.frameworks import llamafactory
from tests.frameworks.jobs import (
    AUTO_RESUME,
    TOLERANCE,
    assert_same_outputs,
    last_checkpoint,
    logits_of,
    not_in_ci,
    stop_and_resume,
)

pytestmark = pytest.mark.slow
JOBS = {
    "full": {"stage": "sft", "finetuning_type": "full", "dataset": "instructions"},
    "lora": {"stage": "sft", "finetuning_type": "lora", "lora_rank": 3, "dataset": "instructions"},
    "dpo": {"stage": "dpo", "finetuning_type": "full", "dataset": "preferences"},
    "reward": {"stage": "rm", "finetuning_type": "full", "dataset": "preferences"},
}


@pytest.mark.parametrize("name", [name if name == "reward" else pytest.param(name, marks=not_in_ci) for name in JOBS])
def test_a_job_resumes_on_more_ranks_and_exports_as_with_the_switch_off(tmp_path, name):
    workplace = llamafactory.workplace_in(tmp_path)
    job = JOBS[name]

    def train(ranks, output, switch):
        command = llamafactory.train_command(output, **job)
        return workplace.run(*command, switch=switch, **llamafactory.on_ranks(ranks))

    def export(output):
        source = {"adapter_name_or_path" if name == "lora" else "model_name_or_path": str(last_checkpoint(output))}
        kind = {"stage": job["stage"], "finetuning_type": job["finetuning_type"]}
        return llamafactory.export(workplace, tmp_path / f"{output.name}-export", **source, **kind)

    # LLaMA-Factory never resumes a full reward model by itself.
    switch = AUTO_RESUME if name == "reward" else "1"
    stock, ours = map(export, stop_and_resume(workplace, train, switch))
    assert_same_outputs(logits_of(ours), logits_of(stock), logits_of(tmp_path / "model"))
    if name == "reward":
        heads = [load_file(folder / "value_head.safetensors") for folder in (ours, stock)]
        torch.testing.assert_close(*heads, rtol=0, atol=TOLERANCE)
