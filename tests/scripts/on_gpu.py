"""One leg of the GPU test: `on_gpu.py FOLDER STAGE save|resume`, under torchrun."""

import sys

import deepspeed
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine, micro_step
from tests.support.oracle import assert_same_state, engine_state

folder, stage, leg = sys.argv[1:]
deepspeed.init_distributed("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
engine = make_engine(Layout(world, int(stage), "bf16"), models.llama, seed=1 if leg == "save" else 2)
assert dist.get_backend() == "nccl" and engine.device.type == "cuda"


def train(steps):
    for step in steps:
        loss = micro_step(engine, {key: value.cuda() for key, value in models.batch(step, rank, world).items()})
    dist.all_reduce(loss)
    return loss.item() / world


def state():
    return {key: value.cpu() for key, value in engine_state(engine).items()}


train(range(3))
if leg == "save":
    engine.save_unified(folder, gather_optimizer=True)
    expected = state(), train([3, 4])
    if rank == 0:
        torch.save(expected, f"{folder}/expected.pt")
else:
    engine.load_unified(folder)
    unified_ckpt.gather_optimizer(f"{folder}/again.pt", engine)
    expected, loss = torch.load(f"{folder}/expected.pt")
    assert_same_state(state(), expected)
    assert abs(train([3, 4]) - loss) < 3e-2
dist.destroy_process_group()
