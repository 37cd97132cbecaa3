"""TRL's trainers on another rank count: a reference model that moves, and GRPO's prompts."""

import shutil
from collections import Counter

import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import unified_ckpt
from tests.support import models
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import command
from tests.support.trainers import arguments, assert_backend

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow
# Asked for here, so that the forked ranks find them imported.
DPOTrainer, GRPOTrainer = trl.DPOTrainer, trl.GRPOTrainer
COMMON = {"bf16": False, "gradient_checkpointing": False}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(models.VOCABULARY - 2))]
    core = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def resume_folder(tmp_path, step, name="resumed"):
    shutil.copytree(tmp_path / "run" / f"checkpoint-{step}", tmp_path / name / f"checkpoint-{step}")
    return tmp_path / name


def dpo(folder, backend, resume=False, **settings):
    """The losses by step, and the warnings."""
    pairs = [{"prompt": f"w{n} w1", "chosen": f" w{n % 5} w2", "rejected": f" w{n % 7} w3"} for n in range(48)]
    model, reference = models.build(models.llama, 2 if resume else 1), models.build(models.llama, 1)
    moving = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.6, "beta": 1.0}
    args = arguments(folder, backend, trl.DPOConfig, max_steps=5, learning_rate=3e-2, **COMMON | moving | settings)
    data = datasets.Dataset.from_list(pairs)
    with logged() as warnings:
        trainer = DPOTrainer(model, reference, args=args, train_dataset=data, processing_class=tokenizer())
        trainer.train(resume_from_checkpoint=resume)
    assert_backend(trainer, backend)
    return {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}, warnings


@pytest.mark.parametrize("backend", ["ddp", "zero3"])
def test_a_moving_reference_is_a_part(tmp_path, backend):
    unbroken, _ = run_ranks(2, dpo, tmp_path / "run", backend)[0]
    assert list(unified_ckpt.open(tmp_path / "run" / "checkpoint-3").parts) == ["ref_model"]
    resumed, _ = run_ranks(3, dpo, resume_folder(tmp_path, 3), backend, resume=True)[0]
    assert resumed == pytest.approx(unbroken, abs=1e-4)


def test_a_checkpoint_without_the_reference_resumes_with_a_warning(tmp_path):
    unbroken, _ = run_ranks(1, dpo, tmp_path / "run", "plain", unified_checkpoint=False)[0]
    resumed, warnings = run_ranks(1, dpo, resume_folder(tmp_path, 3), "plain", resume=True)[0]
    assert any("does not hold the reference model" in warning for warning in warnings)
    assert abs(resumed[4] - unbroken[4]) > 1e-2


def grpo(folder, resume=False, **settings):
    """By step, the prompts that this rank generated for. Also the warnings."""
    prompts_by_step = {}

    def reward(prompts, completions, trainer_state, **_):
        prompts_by_step.setdefault(trainer_state.global_step + 1, Counter()).update(prompts)
        return [float(len(completion)) for completion in completions]

    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_generations": 2}
    sizes |= {"max_completion_length": 2, "max_steps": 5, "save_steps": 1}
    args = arguments(folder, "ddp", trl.GRPOConfig, **COMMON | sizes | settings)
    # Three steps an epoch.
    data = datasets.Dataset.from_list([{"prompt": f"w{number}"} for number in range(36)])
    configured = args.generation_batch_size, args.steps_per_generation
    with logged() as warnings:
        model = models.build(models.llama, 1)
        trainer = GRPOTrainer(model, reward, args=args, train_dataset=data, processing_class=tokenizer())
        trainer.train(resume_from_checkpoint=resume)
    assert_backend(trainer, "ddp")
    assert (args.generation_batch_size, args.steps_per_generation) == configured
    return prompts_by_step, warnings


def prompts_of(ranks, after=0):
    steps = [step for step in ranks[0][0] if step > after]
    return {step: sum((prompts[step] for prompts, _ in ranks), Counter()) for step in steps}


@pytest.mark.parametrize(
    ("settings", "resumes"),
    [({}, [(1, 3), (4, 1)]), ({"steps_per_generation": 1, "per_device_train_batch_size": 6}, [(1, 3)])],
    ids=["a generation for each step", "several"],
)
def test_grpo_gives_each_step_the_same_prompts(tmp_path, settings, resumes):
    unbroken = run_ranks(2, grpo, tmp_path / "run", **settings)
    for step, world in resumes:
        resumed = run_ranks(world, grpo, resume_folder(tmp_path, step, f"from {step}"), resume=True, **settings)
        assert prompts_of(resumed) == prompts_of(unbroken, after=step)
        assert [warning for warning in resumed[0][1] if "Keeping the global batch" not in warning] == []


def test_a_generation_that_the_ranks_cannot_share_is_refused(tmp_path):
    settings = {"steps_per_generation": 1, "max_steps": 2}
    run_ranks(2, grpo, tmp_path / "run", **settings)
    assert "8 completions" in command("inspect", tmp_path / "run", "--ranks", 3, code=5)
    for kind, message in run_ranks(3, error_of, grpo, resume_folder(tmp_path, 1), resume=True, **settings):
        assert kind is unified_ckpt.MismatchError and "8 completions" in message and '"global_batch"' in message
