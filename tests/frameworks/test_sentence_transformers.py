"""A training script for sentence-transformers, which saves and loads its models in a way of its own."""

import pytest
import torch

from tests.frameworks import inputs
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import (
    PROGRAMS,
    STOP,
    TRAINING_ARGUMENTS,
    Workplace,
    assert_same_outputs,
    flags,
    last_checkpoint,
    not_in_ci,
    stop_and_resume,
    torchrun,
)

pytestmark = [pytest.mark.slow, not_in_ci]
BEST_AT_THE_END = {
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "eval_strategy": "steps",
    "eval_steps": STOP,
}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_job_resumes_on_more_ranks_and_ends_on_the_best_model(tmp_path, lora):
    workplace = Workplace(tmp_path, programs_of("sentence_transformers"))
    inputs.write_bert(tmp_path / "encoder")
    inputs.write_rows(tmp_path / "data/train.jsonl", ["anchor", "positive", "negative"])
    job = TRAINING_ARGUMENTS | BEST_AT_THE_END | {"lora": lora}
    del job["deepspeed"]  # under ZeRO the library itself cannot save this model

    def train(ranks, output, switch):
        script = PROGRAMS / "train_embeddings.py"
        return workplace.run(*torchrun(ranks), script, *flags(job), "--output_dir", output, switch=switch)

    stock, ours = stop_and_resume(workplace, train, sharded=False)
    folders = [ours / "final", stock / "final", last_checkpoint(ours), last_checkpoint(stock)]
    workplace.run("python", PROGRAMS / "embed.py", *folders)
    our_best, stock_best, our_last, stock_last = torch.load(tmp_path / "embeddings.pt")
    assert_same_outputs(our_best, stock_best, stock_last)
    assert_same_outputs(our_last, stock_last, stock_best)
