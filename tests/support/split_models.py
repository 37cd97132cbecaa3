"""A small transformer split by hand as Megatron does it, as a plain module or a pipeline, and Transformers models."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn
from torch.nn import functional
from transformers import DeepseekV3ForCausalLM, LlamaForCausalLM, MixtralForCausalLM, Phi3ForCausalLM

from tests.support.models import VOCABULARY
from unified_ckpt import Split

WIDTH, HEAD, QKV, INNER = 6, 2, (16, 8, 8), 12
RULES = {
    "*embed.weight": Split(dim=0, size=VOCABULARY),
    "*.qkv.*": Split(dim=0, blocks=QKV),
    "*.down.bias": Split(only_rank=0),
}


class Mpu:
    """Tensor-parallel groups of neighbouring ranks."""

    def __init__(self, size=1):
        self.size, self.rank, self.group = size, 0, None
        if size > 1:
            grid = torch.arange(dist.get_world_size()).view(-1, size)
            self.group = dist.new_subgroups_by_enumeration(grid.tolist())[0]
            self.data_group = dist.new_subgroups_by_enumeration(grid.T.tolist())[0]
            self.rank = dist.get_rank(self.group)

    def __deepcopy__(self, memo):
        return self

    def get_model_parallel_rank(self):
        return self.rank

    def get_model_parallel_world_size(self):
        return self.size

    def get_model_parallel_group(self):
        return self.group

    def get_data_parallel_rank(self):
        return dist.get_rank(self.data_group)

    def get_data_parallel_world_size(self):
        return dist.get_world_size(self.data_group)

    def get_data_parallel_group(self):
        return self.data_group

    get_tensor_model_parallel_rank = get_model_parallel_rank
    get_tensor_model_parallel_world_size = get_model_parallel_world_size
    get_tensor_model_parallel_group = get_model_parallel_group

    def total(self, x):
        """The sum over the group, whose gradient passes through."""
        return _Total.apply(x, self)

    def enter(self, x):
        """The same values, whose gradient is summed over the group."""
        if x.requires_grad:
            x = x.clone()
            x.register_hook(lambda grad: _summed(grad, self))
        return x


def _summed(x, mpu):
    x = x.clone(memory_format=torch.contiguous_format)
    if mpu.size > 1:
        dist.all_reduce(x, group=mpu.group)
    return x


class _Total(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, mpu: _summed(x, mpu))
    backward = staticmethod(lambda ctx, grad: (grad, None))


def mark(tensor, dim, stride=1):
    tensor.tensor_model_parallel, tensor.partition_dim, tensor.partition_stride = True, dim, stride


class Embed(nn.Module):
    """Padded to a multiple of 8 rows a rank, so that the last of four ranks has five true rows."""

    masks_padding = True

    def __init__(self, mpu, pad=True):
        super().__init__()
        self.mpu, self.rows = mpu, -(-VOCABULARY // (8 * mpu.size)) * 8 if pad else VOCABULARY
        self.weight = nn.Parameter(torch.zeros(self.rows, WIDTH))
        mark(self.weight, 0)

    def forward(self, ids):
        local = ids - self.mpu.rank * self.rows
        here = (local >= 0) & (local < self.rows)
        return self.mpu.total(functional.embedding(local * here, self.weight) * here[..., None])

    def logits(self, x):
        before, after = self.mpu.rank * self.rows, (self.mpu.size - 1 - self.mpu.rank) * self.rows
        logits = self.mpu.total(functional.pad(self.mpu.enter(x) @ self.weight.T, (before, after)))
        return logits[..., :VOCABULARY] if self.masks_padding else logits


class Block(nn.Module):
    def __init__(self, mpu, experts=0, ep=1, out_bias=True):
        super().__init__()
        self.mpu, size = mpu, mpu.size
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, sum(QKV) // size)
        # Only the first rank has this bias. The others have a `down.bias`, and leave it unused.
        self.out = nn.Linear(QKV[0] // size, WIDTH, bias=out_bias and mpu.rank == 0)
        self.gate_up = nn.Linear(WIDTH, 2 * INNER // size)
        self.down = nn.Linear(INNER // size, WIDTH)
        for tensor, *how in [
            (self.out.weight, 1),
            (self.down.weight, 1),
            *((p, 0, 2) for p in self.gate_up.parameters()),
        ]:
            mark(tensor, *how)
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        self.moe = MoE(WIDTH, expert, experts, ep, drop_tokens=False, use_rts=False) if experts else None

    def forward(self, x):
        mpu = self.mpu
        fused = self.qkv(mpu.enter(self.norm(x))).split([size // mpu.size for size in QKV], -1)
        heads = [part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in fused]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + mpu.total(self.out(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.gate_up(mpu.enter(x)).chunk(2, -1)
        x = x + mpu.total(functional.linear(gate.sigmoid() * up, self.down.weight, self.down.bias * (mpu.rank == 0)))
        return x if self.moe is None else x + self.moe(x)[0]


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class Stack(nn.Module):
    """With the names that the same layers have in a pipeline."""

    def __init__(self, mpu, layers=2, pad=True, **experts):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"embed": Embed(mpu, pad)})
        for number in range(1, layers + 1):
            self.add_module(str(number), Block(mpu, **experts))

    def forward(self, input_ids, labels):
        embed = self.tied_modules["embed"]
        x = embed(input_ids)
        for block in list(self.children())[1:]:
            x = block(x)
        return {"loss": cross_entropy(embed.logits(x), labels)}


def pipeline(mpu, stages, method="uniform", layers=2, pad=True, **experts):
    specs = [
        TiedLayerSpec("embed", Embed, mpu, pad),
        *(LayerSpec(Block, mpu, **experts) for _ in range(layers)),
        TiedLayerSpec("embed", Embed, mpu, pad, forward_fn=Embed.logits),
    ]
    deepspeed.init_distributed("gloo")
    topology = PipeModelDataParallelTopology(stages, mpu.size, dist.get_world_size() // stages // mpu.size)
    return PipelineModule(specs, topology=topology, loss_fn=cross_entropy, partition_method=method)


@torch.no_grad()
def take_shares(model, whole, mpu, ep_rank):
    """Give a hand-split model its part of the unsplit model's weights."""
    values = dict(whole.named_parameters())
    for name, param in model.named_parameters():
        if ".deepspeed_experts." in name:
            experts, rest = name.split(".deepspeed_experts.")
            count = len(model.get_submodule(experts).deepspeed_experts)
            name = f"{experts}.deepspeed_experts.{ep_rank * count + int(rest[0])}{rest[1:]}"
        value = values[name]
        if "embed" in name:
            value = functional.pad(value, (0, 0, 0, len(param) * mpu.size - VOCABULARY), value=9).chunk(mpu.size)[
                mpu.rank
            ]
        elif ".qkv." in name or ".gate_up." in name:
            value = torch.cat(
                [block.chunk(mpu.size)[mpu.rank] for block in value.split(QKV if "qkv" in name else INNER)]
            )
        elif name.endswith(("out.weight", "down.weight")):
            value = value.chunk(mpu.size, 1)[mpu.rank]
        elif name.endswith("down.bias") and mpu.rank:
            value = torch.full_like(value, 9)
        param.copy_(value)


def _causal(model_class, **sizes):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    common = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4}
    return model_class(model_class.config_class(**tokens | common | {"intermediate_size": 19} | sizes))


def llama(**sizes):
    """Four key-value heads and an odd width, so that three ranks get uneven shares."""
    return _causal(LlamaForCausalLM, mlp_bias=True, attention_bias=True, **sizes)


def tied_llama():
    return _causal(LlamaForCausalLM, tie_word_embeddings=True)


def phi3():
    """With fused query-key-value and gate-up weights."""
    return _causal(Phi3ForCausalLM, intermediate_size=20)


def mixtral():
    return _causal(MixtralForCausalLM, intermediate_size=12, num_local_experts=6, experts_implementation="eager")


def deepseek():
    """With shared experts, and a bias buffer in the router."""
    attention = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}
    experts = {
        "n_routed_experts": 6,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    }
    rest = {"first_k_dense_replace": 0, "num_key_value_heads": 8, "experts_implementation": "eager"}
    return _causal(DeepseekV3ForCausalLM, **attention | experts | rest)


class _Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 8, bias=False), nn.Linear(16, 8, bias=False)
        self.down_proj = nn.Linear(8, 16, bias=False)


def deepseek_with_a_module_each():
    """As the models' own code on the Hub keeps experts. It runs only under AutoEP."""
    model = deepseek()
    model.model.layers[0].mlp.experts = nn.ModuleList(_Expert() for _ in range(6))
    return model


def transposed_mixtral():
    """With the hidden size first, as Llama 4 keeps experts. It runs only under AutoEP."""
    model = mixtral()
    experts = model.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        setattr(experts, name, nn.Parameter(getattr(experts, name).detach().transpose(1, 2).contiguous()))
    return model
