"""BLOOM as a tensor-parallel DeepSpeed pipeline, with Megatron-DeepSpeed's layer numbers and names."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn
from torch.nn import functional
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import unified_ckpt
from tests.support.split_models import Mpu, cross_entropy, mark
from tests.support.writers import EMBEDDING

VOCABULARY, HIDDEN, HEADS = 19, 12, 6


class Embedding(nn.Module):
    def __init__(self, mpu, rows, first):
        super().__init__()
        self.mpu, self.word_embeddings = mpu, nn.Embedding(rows // mpu.size, HIDDEN)
        self.rows = rows // mpu.size
        mark(self.word_embeddings.weight, 0)
        if first:
            self.word_embeddings.norm = nn.LayerNorm(HIDDEN)

    def forward(self, ids):
        local = ids - self.mpu.rank * self.rows
        here = (local >= 0) & (local < self.rows)
        return self.word_embeddings.norm(self.mpu.total(self.word_embeddings(local * here) * here[..., None]))

    def logits(self, x):
        margins = self.mpu.rank * self.rows, (self.mpu.size - 1 - self.mpu.rank) * self.rows
        own = self.mpu.enter(x) @ self.word_embeddings.weight.T
        return self.mpu.total(functional.pad(own, margins))[..., :VOCABULARY]


class Block(nn.Module):
    def __init__(self, mpu):
        super().__init__()
        self.mpu, share = mpu, HIDDEN // mpu.size
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        qkv, up = nn.Linear(HIDDEN, 3 * share), nn.Linear(HIDDEN, 4 * share)
        self.self_attention = nn.ModuleDict({"query_key_value": qkv, "dense": nn.Linear(share, HIDDEN)})
        self.mlp = nn.ModuleDict({"dense_h_to_4h": up, "dense_4h_to_h": nn.Linear(4 * share, HIDDEN)})
        for tensor in (*qkv.parameters(), *up.parameters()):
            mark(tensor, 0)
        for layer in (self.self_attention.dense, self.mlp.dense_4h_to_h):
            mark(layer.weight, 1)

    def forward(self, x):
        mpu, length = self.mpu, x.shape[1]
        fused = self.self_attention.query_key_value(mpu.enter(self.input_layernorm(x)))
        q, k, v = fused.unflatten(-1, (-1, 3, HIDDEN // HEADS)).transpose(1, 2).unbind(3)
        alibi = build_alibi_tensor(torch.ones(1, length), HEADS, x.dtype).chunk(mpu.size)[mpu.rank]
        mixed = functional.scaled_dot_product_attention(q, k, v, alibi + torch.full((length, length), -1e9).triu(1))
        x = x + self.joined(self.self_attention.dense, mixed.transpose(1, 2).flatten(2))
        inner = self.mlp.dense_h_to_4h(mpu.enter(self.post_attention_layernorm(x)))
        return x + self.joined(self.mlp.dense_4h_to_h, functional.gelu(inner, approximate="tanh"))

    def joined(self, layer, x):
        return self.mpu.total(functional.linear(x, layer.weight)) + layer.bias


def batch(step):
    return torch.randint(VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(step))


def optimizer_for(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)}
        for ndim in (2, 1)
    ]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))


def make_engine(layers, tp, pp, rows, **config):
    deepspeed.init_distributed("gloo")
    mpu, topology = Mpu(tp), PipeModelDataParallelTopology(pp, tp, 1)
    tied = {"tied_weight_attr": "word_embeddings.weight"}
    first = topology.get_coord(dist.get_rank()).pipe == 0
    specs = [
        *(torch.clone, TiedLayerSpec("embed", Embedding, mpu, rows, first, **tied), torch.clone),
        *(LayerSpec(Block, mpu) for _ in range(layers)),
        *(torch.clone, LayerSpec(nn.LayerNorm, HIDDEN)),
        TiedLayerSpec("embed", Embedding, mpu, rows, first, forward_fn=Embedding.logits, **tied),
    ]
    model = PipelineModule(specs, topology=topology, loss_fn=cross_entropy, partition_method="uniform")
    unified_ckpt.declare_splits(model, {EMBEDDING: unified_ckpt.Split(dim=0, size=VOCABULARY)})
    config |= {"train_batch_size": 4, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 1}}
    config |= {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}, "gradient_clipping": 0}
    engine = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)[0]
    assert (type(engine).__name__, engine.num_stages, engine.mp_world_size) == ("PipelineEngine", pp, tp * pp)
    return engine


def train(engine, steps=3):
    return [engine.train_batch(iter([(ids, ids) for ids in batch(step).chunk(2)])).item() for step in range(steps)]
