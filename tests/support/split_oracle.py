"""A model-parallel job's whole state, found without the package's geometry or anybody's metadata.

Every element of the unsplit model starts with a value of its own. Whatever then splits, renames or transposes the
model, the value that a local element starts with says which element of the whole it is.
"""

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


class Atlas:
    def __init__(self, whole, seed):
        """Gives the unsplit model its distinct values."""
        self.shapes = {name: param.shape for name, param in whole.named_parameters()}
        sizes = [shape.numel() for shape in self.shapes.values()]
        values = (torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(seed)) + 0.25) / sum(sizes) - 0.5
        for (name, param), mine in zip(whole.named_parameters(), values.split(sizes)):
            mine += name.endswith("norm.weight") * 1.5
            param.data.copy_(mine.view(param.shape))
        self.values, self.order = values.sort()
        assert len(values.unique()) == len(values)

    def survey(self, model):
        """Look up each local element, before any step. Padding gets -1."""
        self.places = {}
        for name, param in model.named_parameters():
            mine = _live(param).flatten()
            found = torch.searchsorted(self.values, mine).clamp(max=len(self.values) - 1)
            self.places[name] = torch.where(self.values[found] == mine, self.order[found], -1)

    def state(self, model, optimizer):
        """{"weight/NAME", "SLOT/NAME", "live/NAME"} under the unsplit model's names, the same on every rank."""
        names, mine = {param: name for name, param in model.named_parameters()}, {}
        for param, name in names.items():
            mine[name, "live"] = mine[name, "weight"] = _live(param)
        mine |= {(names[param], slot): _local(value) for param, slot, value in _optimizer_state(optimizer)}
        wholes = {}
        for places, held in _everyones((self.places, mine)):
            for (name, slot), value in held.items():
                true = places[name] >= 0
                where, value = places[name][true], torch.as_tensor(value).flatten().expand(len(true))[true].float()
                whole = wholes.setdefault(slot, torch.full_like(self.values, torch.nan))
                assert torch.equal(whole[where].where(~whole[where].isnan(), value), value), f"copies of {name} differ"
                whole[where] = value
        state, sizes = {}, [shape.numel() for shape in self.shapes.values()]
        for slot, whole in wholes.items():
            for (name, shape), value in zip(self.shapes.items(), whole.split(sizes)):
                if not value.isnan().all():
                    assert not value.isnan().any(), f"no rank holds a part of {slot} of {name}"
                    state[f"{slot}/{name}"] = value.unique().squeeze(0) if slot == "step" else value.view(shape)
                    if slot == "live" and next(model.parameters()).dtype != torch.float32:
                        state[f"live/{name}"] = value.view(shape).to(next(model.parameters()).dtype)
        return state


def _local(value):
    return (value.to_local() if isinstance(value, DTensor) else torch.as_tensor(value)).detach().to("cpu", copy=True)


def _live(param):
    with deepspeed.zero.GatheredParameters([param]):
        return _local(param)


def _everyones(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, tree_map_only(torch.Tensor, torch.Tensor.cpu, value), group)
    return values


def _optimizer_state(wrapper):
    """Each local parameter's master and state in its local shape, joined over its data-parallel ranks."""
    kind = type(wrapper).__name__
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        for params, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat):
            state = wrapper.optimizer.state.get(master, {})
            for param in params:
                for slot in ["weight", *state]:
                    if slot == "step":
                        yield param, slot, _local(state[slot])
                        continue
                    share = wrapper.get_local_fp32_param(param, None if slot == "weight" else slot).detach().clone()
                    yield param, slot, torch.cat(_everyones(share, param.ds_process_group))[: param.ds_numel]
    elif kind in ("DeepSpeedZeroOptimizer", "BF16_Optimizer"):
        groups = wrapper.bf16_groups if kind == "BF16_Optimizer" else wrapper.bit16_groups
        for params, settings, ranks in zip(groups, wrapper.optimizer.param_groups, wrapper.real_dp_process_group):
            (master,) = settings["params"]
            shares = _everyones({"weight": master.detach(), **wrapper.optimizer.state.get(master, {})}, ranks)
            for slot, value in shares[0].items():
                flat = None if slot == "step" else torch.cat([share[slot] for share in shares])
                for param in params:
                    yield param, slot, value if flat is None else flat[param.storage_offset() :][: param.numel()]
    elif kind == "FP16_UnfusedOptimizer":
        for param, master in (
            pair for groups in zip(wrapper.fp16_groups, wrapper.fp32_groups) for pair in zip(*groups)
        ):
            for slot, value in {"weight": master, **wrapper.optimizer.state.get(master, {})}.items():
                yield param, slot, _local(value)
    else:
        yield from ((p, slot, _local(value)) for p, state in wrapper.state.items() for slot, value in state.items())
