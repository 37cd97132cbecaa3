"""Where an engine's stock save does or allows something that scripts rely on."""

from functools import partial

import pytest
import torch
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine, micro_step, train
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.releases import before

ON = {"unified_checkpoint": True}


@pytest.mark.slow
def test_save_checkpoint_in_mid_accumulation_holds_the_last_step(tmp_path):
    def work():
        for stage in (0, 2, 3):
            layout = Layout(2, stage, config=ON | {"gradient_accumulation_steps": 2})
            engine, undisturbed, resumed = (make_engine(layout, seed=seed) for seed in (1, 1, 2))
            for each in (engine, undisturbed):
                train(each, range(2))
                micro_step(each, models.batch(8, 0, 4))
            at_last_step = engine_state(engine)
            with logged() as warnings:
                engine.save_checkpoint(tmp_path / str(stage))
            for each in (engine, undisturbed):
                micro_step(each, models.batch(9, 0, 4))
            assert_same_state(engine_state(engine), engine_state(undisturbed))
            resumed.load_checkpoint(tmp_path / str(stage))
            assert_same_state(engine_state(resumed), at_last_step)
            yield warnings

    for (warning,) in run_ranks(2, lambda: list(work()))[0]:
        assert "half accumulated" in warning and "as of step 2" in warning


def test_a_save_gathers_the_small_parameters_again_as_stock_does(tmp_path):
    def work():
        for switch in (False, True):
            engine = make_engine(Layout(2, 3, config={"unified_checkpoint": switch}), seed=1)
            train(engine, range(2))
            engine.empty_partition_cache()
            assert engine.module.norm.weight.numel() == 0
            engine.save_checkpoint(tmp_path / str(switch))
            yield engine.module.norm.weight.detach().clone()

    for stock, ours in run_ranks(2, lambda: list(work())):
        assert stock.shape == (11,) and torch.equal(ours, stock)


def test_load_checkpoint_advises_its_own_arguments_and_takes_options_from_the_config(tmp_path):
    def work():
        make_engine(Layout(1, 2, config=ON)).save_checkpoint(tmp_path)
        _, message = error_of(make_engine(Layout(1, 2, config=ON), models.llama).load_checkpoint, tmp_path)
        rates = []
        with logged() as warnings:
            for options in ({}, {"optimizer_settings": "new"}):
                config = ON | {"unified_checkpoint_config": options}
                engine = make_engine(Layout(1, 2, config=config, optimizer=partial(torch.optim.AdamW, lr=0.5)))
                engine.load_checkpoint(tmp_path)
                rates.append(engine.get_lr()[0])
        return message, warnings, rates

    message, (warning,), rates = run_ranks(1, work)[0]
    assert "pass load_module_strict=False" in message and rates == [0.01, 0.5]
    assert 'set "optimizer_settings" to "new" in the config\'s unified_checkpoint_config' in warning


@pytest.mark.skipif(before(deepspeed="0.16.9"), reason="DeepCompile came later")
def test_deepcompile_with_zero_3_is_refused_at_start_up():
    def work():
        return error_of(make_engine, Layout(1, 3, config=ON | {"compile": {"deepcompile": True}}))

    kind, message = run_ranks(1, work)[0]
    assert kind is unified_ckpt.UnsupportedError and "DeepCompile with ZeRO-3" in message


def test_the_buffers_of_a_quantized_layer_are_left_out_with_the_frozen_weights(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"base": nn.Module(), "adapter": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
        model.base.register_buffer("qweight", torch.randint(99, (4, 2), dtype=torch.int32))
        model.base.register_buffer("scales", torch.rand(2))
        return model

    def work():
        first, second = build(1), build(2)
        unified_ckpt.save(tmp_path, first, exclude_frozen_parameters=True)
        unified_ckpt.load(tmp_path, second)
        assert torch.equal(second.adapter.weight, first.adapter.weight)
        assert torch.equal(second.base.qweight, build(2).base.qweight)

    run_ranks(1, work)
    saved = unified_ckpt.open(tmp_path).weights
    assert "norm.running_mean" in saved and not [name for name in saved if name.startswith("base.")]
