"""Runs with PEFT adapters that hold more than one trained LoRA."""

from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

import unified_ckpt
from tests.support import models
from tests.support.stock import command
from tests.support.trainers import assert_same_run, resumed_copy, run_trainer

STOCK = {"unified_checkpoint": False, "num_train_epochs": 1}


def lora_config():
    return peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")


def with_added_tokens(base_folder):
    model = models.LlamaForCausalLM.from_pretrained(base_folder)
    model.resize_token_embeddings(models.VOCABULARY + 5, mean_resizing=False)
    return peft.get_peft_model(model, lora_config())


def with_reference(base_folder, trained="default"):
    model = peft.get_peft_model(models.LlamaForCausalLM.from_pretrained(base_folder), lora_config(), trained)
    model.add_adapter("reference", lora_config())
    model.set_adapter(trained)
    return model


def adapter_files(folder):
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("adapter_model.safetensors")}


@pytest.fixture
def base(tmp_path):
    models.build(models.llama, 5).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("make", [with_added_tokens, with_reference])
@pytest.mark.parametrize(
    "backend, unified", [("plain", True), ("plain", False), pytest.param("zero2", False, marks=pytest.mark.slow)]
)
def test_an_export_holds_all_that_the_adapter_files_hold(make, backend, unified, base, tmp_path):
    run_trainer(1, tmp_path / "run", backend, make_model=partial(make, base), stop=1, unified_checkpoint=unified)
    expected = adapter_files(tmp_path / "run/checkpoint-1")
    assert len(expected) == 2 or any("lm_head" in name for name in expected["adapter_model.safetensors"])
    for name in ("with the base", "without"):
        command("export", tmp_path / "run", "--model", tmp_path / name)
        torch.testing.assert_close(adapter_files(tmp_path / name), expected, rtol=0, atol=0)
        assert len(list((tmp_path / name).rglob("adapter_config.json"))) == len(expected)
        (base / "config.json").unlink(missing_ok=True)


def test_added_tokens_are_exported_from_a_checkpoint_that_has_the_whole_base(base, tmp_path):
    model = with_added_tokens(base)
    model.save_pretrained(tmp_path / "stock")
    unified_ckpt.save(tmp_path / "step", model)
    command("export", tmp_path / "step", "--model", tmp_path / "out", "--config", tmp_path / "stock")
    torch.testing.assert_close(adapter_files(tmp_path / "out"), adapter_files(tmp_path / "stock"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "saved, trained",
    [("plain", "default"), ("plain", "policy"), pytest.param("zero2", "default", marks=pytest.mark.slow)],
)
def test_a_stock_run_resumes_with_its_frozen_adapter(saved, trained, base, tmp_path):
    def reference(trainer):
        return {name: p.detach().clone() for name, p in trainer.model.named_parameters() if ".reference." in name}

    settings = {"make_model": partial(with_reference, base, trained), "after": reference, "stop": 4}
    unbroken = run_trainer(1, tmp_path / "run", saved, **STOCK, **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "plain", num_train_epochs=1, **settings)
    assert_same_run(resumed, unbroken, 3)
    assert len(unbroken.extra) == 2
    torch.testing.assert_close(resumed.extra, unbroken.extra, rtol=0, atol=0)
