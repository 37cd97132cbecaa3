"""A plain DeepSpeed loop. Run it again, on another number of ranks, for ten more steps.

torchrun --nproc_per_node 2 examples/engine_loop.py runs/engine
torchrun --nproc_per_node 3 examples/engine_loop.py runs/engine
"""

import sys

import common
import deepspeed
import torch

import unified_ckpt

unified_ckpt.enable()

BATCH = 12
folder = sys.argv[1]
data = torch.stack([row["input_ids"] for row in common.blocks(list(common.python_reference().encode()), 32, 6000)])
config = {
    "train_batch_size": BATCH,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
    "unified_checkpoint": {"keep_last": 2},
}
engine, *_ = deepspeed.initialize(model=common.tiny_llama(), config=config)

path, client_state = engine.load_checkpoint(folder)  # (None, None) on the first launch
position = client_state["position"] if path else 0
for _ in range(10):
    batch = data[position : position + BATCH].chunk(engine.world_size)[engine.global_rank].to(engine.device)
    loss = engine(input_ids=batch, labels=batch).loss
    engine.backward(loss)
    engine.step()
    position = (position + BATCH) % len(data)
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")
    if engine.global_steps % 5 == 0:
        engine.save_checkpoint(folder, client_state={"position": position})
torch.distributed.destroy_process_group()
