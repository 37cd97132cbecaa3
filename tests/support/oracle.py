"""An engine's whole state, found without the package's geometry.

Below stage 3, a parameter's place in a flat master is read from where it points in memory. In stage 3, DeepSpeed's
own getters join the shards.
"""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


def engine_state(engine):
    """{"weight/NAME", "SLOT/NAME", "live/NAME"}, the same on every rank."""
    state = {}
    names = {param: name for name, param in engine.module.named_parameters()}
    for param, name in names.items():
        with deepspeed.zero.GatheredParameters([param]):
            state[f"live/{name}"] = state[f"weight/{name}"] = _copy("weight", param)
    persistent = engine.module.state_dict().keys()
    state |= {f"weight/{n}": _copy("weight", b) for n, b in engine.module.named_buffers() if n in persistent}
    found = optimizer_values(engine)
    return state | {f"{slot}/{names[param]}": _copy(slot, value) for param, slot, value in found}


def optimizer_values(engine):
    """(parameter, slot, value) for the masters and all state. What is not elementwise is one shard's."""
    wrapper = engine.optimizer
    kind = type(wrapper).__name__
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        found = _stage3(wrapper)
    elif kind == "DeepSpeedZeroOptimizer":
        found = _flat(wrapper, wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups, sharded=True)
    elif kind == "BF16_Optimizer":
        found = _flat(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition, sharded=True)
    elif kind == "FP16_Optimizer":
        found = _flat(wrapper, wrapper.fp16_groups, wrapper.fp32_groups_flat, sharded=False)
    elif kind == "FP16_UnfusedOptimizer":
        pairs = [pair for groups in zip(wrapper.fp16_groups, wrapper.fp32_groups) for pair in zip(*groups)]
        found = [(p, s, v) for p, m in pairs for s, v in {"weight": m, **wrapper.optimizer.state.get(m, {})}.items()]
    else:
        found = [(p, s, v) for p, values in getattr(wrapper, "state", {}).items() for s, v in values.items()]
        if kind == "FusedAdam":  # it counts on a group's last parameter, and uses that step for all
            groups = [group["params"] for group in wrapper.param_groups]
            found += [(p, "step", wrapper.state[params[-1]]["step"]) for params in groups for p in params]
    return found


def torch_state(model, optimizer):
    """The same for a plain, DDP or FSDP2 model."""
    model = getattr(model, "module", model)
    state = {}
    for name, param in model.named_parameters():
        state[f"weight/{name}"] = state[f"live/{name}"] = _copy("weight", param)
        state |= {f"{slot}/{name}": _copy(slot, value) for slot, value in optimizer.state.get(param, {}).items()}
    persistent = model.state_dict().keys()
    return state | {f"weight/{name}": _copy("weight", b) for name, b in model.named_buffers() if name in persistent}


def _copy(slot, value):
    if slot == "step":
        return torch.tensor(int(value))
    whole = value.full_tensor() if isinstance(value, DTensor) else torch.as_tensor(value)
    return whole.detach().to("cpu", copy=True)


def _everyones(value):
    """Every rank's value. Tensors travel on the host, since they would arrive on their sender's device."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, tree_map_only(torch.Tensor, torch.Tensor.cpu, value))
    return values


def _flat(wrapper, groups, masters, sharded):
    for params, master, settings in zip(groups, masters, wrapper.optimizer.param_groups):
        mine = {"weight": master.detach(), **wrapper.optimizer.state.get(master, {})}
        shares = _everyones(mine) if sharded else [mine]
        if settings.get("use_muon") and getattr(wrapper, "cpu_offload", True) is False:
            yield from _whole_momenta(wrapper, params, shares)
        for slot, value in shares[0].items():
            elementwise = torch.is_tensor(value) and value.shape == master.shape and slot != "step"
            flat = torch.cat([share[slot] for share in shares]) if elementwise else None
            for param in params:
                yield (
                    param,
                    slot,
                    flat[param.storage_offset() :][: param.numel()].view(param.shape) if elementwise else value,
                )


def _whole_momenta(wrapper, params, shares):
    group = next(n for n, members in enumerate(wrapper.bit16_groups) if members is params)
    offsets = {param.storage_offset(): param for param in params}
    for share, held in zip(shares, _everyones([p.storage_offset() for p in wrapper.params_in_partition[group]])):
        if (buffer := share.pop("momentum_buffer", None)) is not None:
            for offset, piece in zip(held, buffer.split([offsets[offset].numel() for offset in held])):
                yield offsets[offset], "momentum_buffer", piece.view(offsets[offset].shape)


def _stage3(wrapper):
    for params, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat):
        for param in params:
            yield param, "weight", safe_get_full_fp32_param(param)
            for slot, value in wrapper.optimizer.state.get(master, {}).items():
                elementwise = torch.is_tensor(value) and value.shape == master.shape and slot != "step"
                yield param, slot, safe_get_full_optimizer_state(param, slot) if elementwise else value


def assert_same_state(got, expected, skip=()):
    """Bit for bit, but for the precision in which each job keeps a value."""
    got, expected = ({k: v for k, v in state.items() if not k.startswith(tuple(skip))} for state in (got, expected))
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(got[key], value.to(got[key])), key
