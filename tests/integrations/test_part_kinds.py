"""Parts as helpers for weight averages are really built. None may lose state in silence."""

import copy
from types import SimpleNamespace

import deepspeed
import torch
from torch.optim.swa_utils import AveragedModel

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine
from tests.support.ranks import error_of, run_ranks


def linear(seed):
    return models.build(lambda: torch.nn.Linear(2, 2), seed)


class WithOnlineModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.online, self.average = model, copy.deepcopy(model).requires_grad_(False)


class WithOwnStateDict(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.shadow, self.updates = [param.detach().clone() for param in model.parameters()], 0

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadow, self.updates = state["shadow"], state["updates"]


def test_an_average_that_holds_the_trained_model_is_not_taken_for_a_frozen_base(tmp_path):
    saved, loaded = WithOnlineModel(linear(1)), WithOnlineModel(linear(2))
    adapted = linear(3)
    adapted.bias.requires_grad_(False)
    unified_ckpt.save(tmp_path, saved.online, parts={"ema": saved, "lora": adapted}, exclude_frozen_parameters=True)
    unified_ckpt.load(tmp_path, loaded.online, parts={"ema": loaded, "lora": adapted})
    assert torch.equal(loaded.average.weight, saved.average.weight)
    assert list(unified_ckpt.open(tmp_path).parts["lora"].weights) == ["weight"]


def test_a_module_with_a_state_dict_of_its_own_is_asked_for_it(tmp_path):
    saved, loaded = WithOwnStateDict(linear(1)), WithOwnStateDict(linear(2))
    saved.updates = 7
    unified_ckpt.save(tmp_path, linear(1), parts={"ema": saved})
    unified_ckpt.load(tmp_path, linear(2), parts={"ema": loaded})
    assert loaded.updates == 7 and torch.equal(loaded.shadow[0], saved.shadow[0])


def test_torchs_averaged_model_in_bf16_returns_with_its_count(tmp_path):
    saved, loaded = (AveragedModel(linear(seed).bfloat16()) for seed in (1, 2))
    for seed in (3, 4):
        saved.update_parameters(linear(seed).bfloat16())
    unified_ckpt.save(tmp_path, linear(1), parts={"ema": saved})
    unified_ckpt.load(tmp_path, linear(2), parts={"ema": loaded})
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_a_list_of_engines_and_a_wrapper_of_a_partitioned_module_are_refused(tmp_path):
    def work():
        engines = [make_engine(Layout(1, 2)), make_engine(Layout(1, 2))]
        with deepspeed.zero.Init(config_dict_or_path=Layout(1, 3).ds_config()):
            module = torch.nn.Linear(2, 2)
        wrapper = SimpleNamespace(module=module, state_dict=module.state_dict, load_state_dict=module.load_state_dict)
        return [error_of(engines[0].save_unified, tmp_path, parts={"x": part}) for part in (engines, wrapper)]

    listed, wrapped = run_ranks(1, work)[0]
    assert listed[0] is unified_ckpt.OptionError and "'x' is a list" in listed[1]
    assert wrapped[0] is unified_ckpt.UnsupportedError and "ZeRO-3" in wrapped[1]
