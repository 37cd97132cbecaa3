"""The model that the benchmarks save, as a DeepSpeed engine and under FSDP2."""

import gc

import deepspeed
import torch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BUCKETS = {"reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7}


def llama(millions):
    hidden = max(round((millions * 1e6 / 160.5) ** 0.5 / 64), 1) * 64
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "vocab_size": hidden * 125 // 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=hidden // 64))
    # Much faster than a real initialisation, and neither checksums nor disks care.
    for tensor in (*model.to_empty(device=DEVICE).parameters(), *model.buffers()):
        tensor.detach().view(-1, tensor.shape[-1]).copy_(torch.randn(tensor.shape[-1]) / 50)
    return model


def new_engine(millions, stage, **config):
    gc.collect()
    model, zero = llama(millions), {"stage": stage, **BUCKETS}
    config |= {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def new_fsdp_job(millions):
    gc.collect()
    model = llama(millions)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def batch_shape(tokens):
    tokens = tokens or (16 if DEVICE == "cpu" else 8192)
    return -(-tokens // 2048), min(tokens, 2048)


def step(engine, tokens):
    ids = torch.randint(1000, batch_shape(tokens), device=DEVICE)
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
