"""Trainer with AutoTP and AutoEP."""

import pytest
import torch

import unified_ckpt
from tests.support import split_models, trainers
from tests.support.trainers import resumed_copy, run_trainer


def autotp(size):
    return {"tensor_parallel": {"autotp_size": size, "tp": {"tp_grain_size": 1}}}


def autoep(size):
    experts = {"enabled": True, "autoep_size": size, "preset_model": "mixtral", "use_grouped_mm": False}
    adam = {"lr": "auto", "weight_decay": "auto", "torch_adam": True}
    return {"expert_parallel": experts, "optimizer": {"type": "AdamW", "params": adam}}


def layer_kinds(trainer):
    return {type(module).__name__ for module in trainer.model.modules()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_model, saved, others",
    [
        (split_models.llama, (2, "zero1", autotp(2)), [(4, "zero2", autotp(2)), (3, "ddp", {})]),
        (split_models.mixtral, (2, "zero2", autoep(2)), [(3, "zero3", autoep(3)), (1, "zero1", autoep(1))]),
    ],
    ids=["autotp", "autoep"],
)
def test_the_config_untouched_gives_the_same_run(tmp_path, monkeypatch, make_model, saved, others):
    monkeypatch.setattr(trainers, "trainer_state", lambda trainer: None)  # it knows no model parallelism
    settings = {"make_model": make_model, "max_steps": 6, "max_grad_norm": 0, "after": layer_kinds}
    unbroken = run_trainer(saved[0], tmp_path / "run", saved[1], ds_extra=saved[2], **settings)
    assert unbroken.extra & {"LinearAllreduce", "AutoEPMoELayer"}
    folder, whole = tmp_path / "run/checkpoint-3", make_model()
    opened, weights = type(whole).from_pretrained(folder), unified_ckpt.open(folder).weights
    assert {name: tensor.shape for name, tensor in weights.items()} == {
        n: t.shape for n, t in whole.state_dict().items()
    }
    assert all(torch.equal(tensor, weights[name]) for name, tensor in opened.state_dict().items())
    for world, backend, config in others:
        resumed = resumed_copy(tmp_path, 3, world, backend, ds_extra=config, **settings)
        assert list(resumed.samples) == [4, 5, 6]
        for step in resumed.samples:
            # Tensor-parallel ranks each count the same samples.
            assert resumed.samples[step].keys() == unbroken.samples[step].keys()
            assert resumed.rates[step] == unbroken.rates[step]
            assert resumed.losses[step] == pytest.approx(unbroken.losses[step], abs=2e-4)
