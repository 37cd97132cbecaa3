"""Parameters and moments that look replicated, and are not."""

import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unified_ckpt
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import MismatchError


def build(seed, local=("1.weight",)):
    torch.manual_seed(seed + dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(local))
    return DistributedDataParallel(model), torch.optim.AdamW(model.parameters())


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()


def state_of(model, optimizer):
    weight = model.module[1].weight
    return torch.stack([weight.detach(), optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]])


def test_a_parameter_of_each_rank_returns_to_it_and_is_refused_elsewhere(tmp_path):
    def work():
        first, second = build(1), build(5)
        step(*first)
        unified_ckpt.save(tmp_path, *first, optimizer_precision="int8")
        unified_ckpt.load(tmp_path, *second)
        assert torch.equal(state_of(*second), state_of(*first))
        sharded = fully_shard(build(5)[0].module, mesh=init_device_mesh("cpu", (2,)))
        refusal = error_of(unified_ckpt.load, tmp_path, sharded)
        unified_ckpt.load(tmp_path, sharded, rank_state="first")
        return state_of(*first), refusal, sharded[1].weight.full_tensor().detach()

    def alone():
        job = build(5)
        refusal = error_of(unified_ckpt.load, tmp_path, *job)
        with logged() as warnings:
            unified_ckpt.load(tmp_path, *job, rank_state="first")
        return refusal, warnings, state_of(*job)

    (of_first, sharded_refusal, sharded_weight), (of_second, *_) = run_ranks(2, work)
    assert not torch.equal(of_first, of_second) and torch.equal(sharded_weight, of_first[0])
    refusal, warnings, state = run_ranks(1, alone)[0]
    for kind, message in (refusal, sharded_refusal):
        assert kind is MismatchError and "1.weight" in message and "0.weight" not in message and "rank_state" in message
    assert any("1.weight" in warning for warning in warnings) and torch.equal(state, of_first)
    # The copies add no tensors to the manifest, so it stays small with any number of ranks.
    assert "copy" not in json.loads((tmp_path / "unified_manifest.json").read_text())["tensors"]["slot"]


def test_moments_that_differ_under_equal_weights_count_only_for_a_load_of_the_optimizer(tmp_path):
    def work():
        first, second = build(1), build(5)
        step(*first)
        dist.broadcast(first[0].module[1].weight.data, 0)
        unified_ckpt.save(tmp_path, *first)
        unified_ckpt.load(tmp_path, *second)
        assert torch.equal(state_of(*second), state_of(*first))

    def alone():
        job = build(5)
        unified_ckpt.load(tmp_path, *job, load_optimizer_states=False)
        return error_of(unified_ckpt.load, tmp_path, *job)

    run_ranks(2, work)
    assert "optimizer.exp_avg/1.weight" in run_ranks(1, alone)[0][1]


def test_one_element_of_a_large_table_is_noticed_and_drift_reshards(tmp_path):
    def table(seed):
        torch.manual_seed(seed)
        return nn.Embedding(3001, 33)

    def work():
        for name, change in (("far", 3.0), ("near", 1e-5)):
            first, second = table(1), table(2)
            first.weight.data[1234, 5] += change * dist.get_rank()
            unified_ckpt.save(tmp_path / name, first)
            unified_ckpt.load(tmp_path / name, second)
            assert torch.equal(second.weight, first.weight)

    def alone():
        model = table(2)
        unified_ckpt.load(tmp_path / "near", model)
        assert torch.equal(model.weight, table(1).weight)
        return error_of(unified_ckpt.load, tmp_path / "far", model)[0]

    run_ranks(2, work)
    assert run_ranks(1, alone) == [MismatchError]
