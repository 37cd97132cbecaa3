"""A Trainer's whole state under any optimizer, found without the package's adapters."""

import numbers
from collections import deque

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.support import oracle


def whole_state(trainer):
    """{path: a tensor or a plain value}. All ranks call."""
    weights = trainable_weights(trainer.model)
    optimizer = _base_optimizer(trainer)
    if trainer.is_deepspeed_enabled:
        names = {param: name for name, param in trainer.model.named_parameters()}
        by_parameter = oracle.optimizer_values(trainer.model_wrapped)
        kept = {
            "state": {f"{slot}/{names[param]}": value for param, slot, value in by_parameter},
            "param_groups": optimizer.param_groups,
        }
        # Between steps ZeRO-3 empties the groups, so a schedule-free optimizer's `eval()` moves nothing but this flag.
        if trainer.model_wrapped.zero_optimization_stage() == 3:
            kept["param_groups"] = [group | {"train_mode": None} for group in optimizer.param_groups]
    else:
        kept = optimizer.state_dict()
    kept = kept | {"param_groups": _settings(kept.get("param_groups", []))}
    return weights | dict(_leaves("optimizer", kept)) | dict(_leaves("scheduler", trainer.lr_scheduler.state_dict()))


def trainable_weights(model):
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with deepspeed.zero.GatheredParameters(list(params.values())):
        return dict(_leaves("weights", params))


def bound_to_shards(trainer):
    """The names of the optimizer state that has no meaning on other shards. All ranks call.

    That is whatever differs by rank and is neither a DTensor nor one value for each element of a ZeRO partition.
    """
    if not dist.is_initialized():
        return []
    optimizer, partitioned = _base_optimizer(trainer), trainer.is_deepspeed_enabled
    loose, bound = {"param_groups": _settings(optimizer.param_groups)}, set()
    # ZeRO-3 puts its partitions into the optimizer's groups only for the length of a step.
    stage3 = getattr(getattr(trainer.model_wrapped, "optimizer", None), "fp32_partitioned_groups_flat", None)
    for number, master in enumerate(stage3 or [param for group in optimizer.param_groups for param in group["params"]]):
        for slot, value in optimizer.state.get(master, {}).items():
            is_array = torch.is_tensor(value) and value.numel() > 1
            elementwise = is_array and value.shape == master.shape and type(value) is torch.Tensor
            # A container may describe the partition's shape, as SOAP's list does with an entry for each dimension.
            if partitioned and (isinstance(value, list | deque) or (is_array and not elementwise)):
                bound.add(str(slot))
            elif isinstance(value, DTensor) and type(value.to_local()) is not torch.Tensor:
                bound.add(str(slot))  # quantized in blocks of its shard
            elif not (partitioned and elementwise):
                loose[f"{slot}/{number}"] = value
    if not partitioned:  # LOMO steps within the backward pass, so DDP's replicas drift apart
        loose |= {name: param for name, param in trainer.model.named_parameters() if param.requires_grad}
    everything = {} if stage3 else optimizer.state_dict()
    own = {key: value for key, value in everything.items() if key not in ("state", "param_groups")}
    shared = {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, dict(_leaves("", loose | own | shared)))
    for other in everyones[1:]:
        for path in differences(other, everyones[0]):
            bound.update(name for name in path.split("/") if name and not name.isdigit() and name != "param_groups")
    return sorted(bound)


def differences(got, expected):
    """The paths whose values are not the same, bit for bit."""
    return [path for path in {**expected, **got} if not _same(got.get(path, "absent"), expected.get(path, "absent"))]


def _same(first, second):
    if torch.is_tensor(first) and torch.is_tensor(second):
        alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return alike and torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))
    return repr(first) == repr(second)


def _base_optimizer(trainer):
    """The user's optimizer, inside Accelerate's and DeepSpeed's."""
    optimizer = trainer.optimizer
    while type(optimizer).__module__.startswith(("accelerate.", "deepspeed.runtime.")):
        optimizer = optimizer.optimizer
    return optimizer


def _settings(groups):
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def _leaves(path, value):
    if isinstance(value, DTensor) and type(value.to_local()) is torch.Tensor:
        yield from _leaves(path, value.full_tensor())
    elif hasattr(value, "__tensor_flatten__"):
        yield from _leaves(path, {name: getattr(value, name) for name in value.__tensor_flatten__()[0]})
    elif torch.is_tensor(value) and value.is_floating_point() and value.itemsize == 1:
        yield from _leaves(path, value.view(torch.uint8))  # pickle cannot read these back
    elif torch.is_tensor(value):
        yield path, value.detach().to_dense().to("cpu", copy=True).contiguous()
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield from _leaves(f"{path}/{number if torch.is_tensor(key) else key}", item)
    elif isinstance(value, list | tuple):
        yield from _leaves(path, dict(enumerate(value)))
    elif value is None or isinstance(value, numbers.Number | str):
        yield path, value
    elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.optim.Optimizer):
        yield from _leaves(path, vars(value))
    elif not callable(value):
        yield path, type(value).__name__
