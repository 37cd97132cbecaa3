"""Every dtype that safetensors has is stored, as the library itself would store it."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import unified_ckpt
from tests.support import models, releases
from tests.support.engines import Layout, make_engine, train
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import run_ranks

NAMES = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
ONE_BYTE = [getattr(torch, name) for name in NAMES if hasattr(torch, name)]


def any_bits(dtype, *shape):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def bits(tensors):
    return {name: (tensor.dtype, tensor.view(torch.uint8).tolist()) for name, tensor in tensors.items()}


def quantized(dtype, seed):
    torch.manual_seed(seed)
    model = nn.Module()
    model.codes = nn.Parameter(any_bits(dtype, 5, 6), requires_grad=False)
    model.register_buffer("scales", any_bits(dtype, 3, 7).t())
    return model


@pytest.mark.parametrize("dtype", ONE_BYTE, ids=str)
def test_one_byte_floats_keep_their_bits_on_other_ranks_and_in_the_library(tmp_path, dtype):
    expected = bits(quantized(dtype, 1).state_dict())

    def resume():
        model = quantized(dtype, 2)
        unified_ckpt.load(tmp_path, model)
        return bits(model.state_dict())

    unified_ckpt.save(tmp_path, quantized(dtype, 1), async_save=True).wait()
    assert run_ranks(2, resume) == [expected] * 2
    assert bits(unified_ckpt.open(tmp_path).weights) == expected
    (rank_file,) = tmp_path.glob("*/*.safetensors")
    in_file = bits(load_file(rank_file)).values()
    assert all(tensor in in_file for tensor in expected.values())


@pytest.mark.parametrize("dtype", ONE_BYTE, ids=str)
def test_the_librarys_files_are_read_alike(tmp_path, dtype):
    weights = {"codes": any_bits(dtype, 5, 6)}
    save_file(weights, tmp_path / "model.safetensors")
    assert bits(unified_ckpt.open(tmp_path).weights) == bits(weights)


@releases.needs("float4", torch="2.8")
def test_a_float4_scalar_is_refused_by_name(tmp_path):
    model = nn.Module()
    model.register_buffer("lone", any_bits(torch.float4_e2m1fn_x2))
    with pytest.raises(unified_ckpt.UnsupportedError, match=r"lone.*one dimension"):
        unified_ckpt.save(tmp_path, model)


def test_lora_resumes_on_frozen_scales_that_are_left_out_whatever_their_dtype(tmp_path):
    def work(seed):
        engine = make_engine(Layout(1, 2), lambda: models.lora(base_seed=0), seed)
        scales = [any_bits(dtype, 16) for dtype in (*ONE_BYTE, torch.complex128)]  # safetensors lacks the last
        train(engine, [seed])
        saved = engine_state(engine)
        engine.module.scales = nn.ParameterList(nn.Parameter(scale, requires_grad=False) for scale in scales)
        if seed == 1:
            engine.save_unified(tmp_path, exclude_frozen_parameters=True)
            return saved
        engine.load_unified(tmp_path)
        del engine.module.scales
        return engine_state(engine)

    saved, resumed = (run_ranks(1, work, seed)[0] for seed in (1, 2))
    assert_same_state(resumed, saved)
