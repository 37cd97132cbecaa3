"""Trains on 2 ranks and resumes on 1, for an environment that has the package and none of the tests' tools."""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import unified_ckpt

assert Path(unified_ckpt.__file__).is_relative_to(sys.prefix), unified_ckpt.__file__
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
unified_ckpt.enable()


def train(rank, world, stage, folder, resume):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group(
        "gloo", Path(f"{folder}.ranks").resolve().as_uri(), rank=rank, world_size=world
    )
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(53, (64, 6))]
    torch.manual_seed(world)
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=53, **sizes))
    config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 5000}
    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "optim": "adamw_torch"}
    args = TrainingArguments(folder, unified_checkpoint=True, deepspeed=config, use_cpu=True, report_to=[], **settings)
    trainer = Trainer(model, args, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    moments = {n: deepspeed.utils.safe_get_full_optimizer_state(p, "exp_avg") for n, p in model.named_parameters()}
    if rank == 0:
        torch.save(moments, f"{folder}.pt")
    torch.distributed.barrier()


for run in [(2, 3, "unbroken", None), (1, 2, "resumed", "unbroken/checkpoint-2")]:
    torch.multiprocessing.start_processes(train, run, nprocs=run[0], start_method="fork")
