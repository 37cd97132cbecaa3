"""Dtypes and settings that the files of other programs must hold too."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

import unified_ckpt
from tests.support.stock import command, report

NAMES = "uint16 uint32 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu float4_e2m1fn_x2"
DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.view(torch.uint8).tolist()


def filled(dtype, first=0):
    return torch.arange(first, first + 6 * dtype.itemsize, dtype=torch.uint8).view(dtype).view(2, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_stored_dtype_can_be_exported(dtype, tmp_path):
    model = torch.nn.Linear(3, 2, bias=False)
    model.scale = torch.nn.Parameter(filled(dtype), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight])
    unified_ckpt.save(tmp_path / "weights", model, optimizer)
    command("convert", tmp_path / "weights", tmp_path / "out/u", "--to", "universal")
    assert bits(torch.load(tmp_path / "out/u/mp_rank_00_model_states.pt")["module"]["scale"]) == bits(model.scale)
    command("export", tmp_path / "out", "--model", tmp_path / "model", "--dtype", "bf16")
    assert bits(unified_ckpt.open(tmp_path / "model").weights["scale"]) == bits(model.scale)

    optimizer.state[model.weight]["codes"] = filled(dtype, 1)
    model.scale.data = filled(dtype, 2)
    unified_ckpt.save(tmp_path / "state", model, optimizer)
    command("export", tmp_path / "state", "--optimizer", tmp_path / "offline.pt", "--masters")
    unified_ckpt.gather_optimizer(tmp_path / "live.pt", model, optimizer)
    for file in ("offline.pt", "live.pt"):
        assert bits(torch.load(tmp_path / file, mmap=True)["state"]["weight"]["codes"]) == bits(filled(dtype, 1))
    assert list(report("diff", tmp_path / "weights", tmp_path / "state", code=1)["tensors"]) == ["weight/scale"]


def test_numpy_settings_and_optimizer_wide_state_are_kept(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=np.float64(0.1) / 3, betas=tuple(np.array([0.8, 0.9])))
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.state["k"] = torch.tensor([7])
    optimizer.state[model.bias]["rate"] = np.float32(0.25)
    for name in ("optimizer.pt", "optimizer.safetensors"):
        unified_ckpt.gather_optimizer(tmp_path / name, model, optimizer)

    file = torch.load(tmp_path / "optimizer.pt", weights_only=True)
    assert (file["param_groups"][0]["lr"], file["param_groups"][0]["betas"]) == (0.1 / 3, (0.8, 0.9))
    assert (file["state"]["k"].item(), file["state"]["bias"]["rate"]) == (7, 0.25)
    with safe_open(tmp_path / "optimizer.safetensors", "pt") as flat:
        assert (flat.get_tensor("shared/k").item(), flat.get_tensor("rate/bias").item()) == (7, 0.25)
        assert json.loads(flat.metadata()["param_groups"])[0]["lr"] == 0.1 / 3
