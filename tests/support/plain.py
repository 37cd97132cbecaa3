"""Plain PyTorch loops under DDP, FSDP2 and HSDP."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import models
from tests.support.engines import Run, adamw
from tests.support.gpus import device
from tests.support.oracle import torch_state


def wrapped(backend, seed, make_model=models.llama):
    model = models.build(make_model, seed).to(device())
    if backend == "ddp":
        model = DistributedDataParallel(model)
    else:
        shape, names = ((2, 2), ("replicate", "shard")) if backend == "hsdp" else ((dist.get_world_size(),), ("shard",))
        mesh = init_device_mesh(device().type, shape, mesh_dim_names=names)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        assert isinstance(model, FSDPModule)
    return model, adamw(models.two_groups(model))


def train_plain(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = model(**models.batch(step, dist.get_rank(), dist.get_world_size()))["loss"]
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / dist.get_world_size())
    return losses


def following(model, optimizer):
    return Run(torch_state(model, optimizer), train_plain(model, optimizer, range(3, 6)), torch_state(model, optimizer))
