"""DeepSpeed's own `zero_to_fp32` functions give for our checkpoint what they give for a stock one."""

import inspect
from pathlib import Path

import pytest
import torch
from deepspeed.utils import zero_to_fp32
from safetensors.torch import load_file

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine, train
from tests.support.ranks import run_ranks
from tests.support.trainers import run_trainer

CLIENT_STATE = {"epoch": 3, "hyper_parameters": {"data": Path("data")}}


def assert_equal(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        # Early releases make integer buffers float.
        assert got[name].dtype == (torch.int64 if name == "order" else torch.float32), name
        assert torch.equal(got[name], tensor.to(got[name].dtype)), name


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero_to_fp32")

    def work():
        engine = make_engine(Layout(2, request.param, "bf16"), models.frozen)
        for step in range(2):
            train(engine, [step])
            engine.save_checkpoint(folder / "stock", client_state=CLIENT_STATE)
            engine.save_unified(folder / "ours", client_state=CLIENT_STATE)

    run_ranks(2, work)
    return folder


@pytest.mark.parametrize("keywords", [{}, {"tag": "global_step1"}, {"exclude_frozen_parameters": True}])
def test_the_state_dict_is_stocks(folder, keywords):
    ours, stock = (
        zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder / name), **keywords)
        for name in ("ours", "stock")
    )
    assert_equal(ours, stock)
    assert ours["head.weight"] is ours["embed.weight"]


def test_the_siblings_and_a_function_imported_before_enable(folder, tmp_path):
    ours = str(folder / "ours")
    get = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    stock = get(str(folder / "stock"))
    assert_equal({name: lazy.contiguous() for name, lazy in get(ours, lazy_mode=True).items()}, stock)
    assert_equal(inspect.unwrap(get)(ours), stock)
    assert_equal(zero_to_fp32.load_state_dict_from_zero_checkpoint(models.Odd(), ours).state_dict(), stock)
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(ours, str(tmp_path), max_shard_size=None)
    assert_equal(torch.load(tmp_path / "pytorch_model.bin"), stock)


def test_the_files_that_lightning_opens_give_the_stage_and_the_client_state(folder):
    found = {}
    for name in ("ours", "stock"):
        tagged = str(folder / name / "global_step2")
        optimizer_state = torch.load(zero_to_fp32.get_optim_files(tagged)[0], weights_only=False)
        stage = optimizer_state["optimizer_state_dict"]["zero_stage"]
        state = torch.load(zero_to_fp32.get_model_state_file(tagged, stage), weights_only=False)
        found[name] = stage, state["global_steps"], {key: state[key] for key in CLIENT_STATE}
    assert found["ours"] == found["stock"]


def test_a_trainer_checkpoint_opens_with_or_without_stocks_tag(tmp_path):
    run_trainer(1, tmp_path, "zero2", max_steps=3)
    checkpoint, get = tmp_path / "checkpoint-3", zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    for tag in (None, "global_step3"):
        assert_equal(get(checkpoint, tag), load_file(checkpoint / "model.safetensors"))
    with pytest.raises(unified_ckpt.CheckpointNotFoundError, match="is at step 3"):
        get(checkpoint, "global_step2")
