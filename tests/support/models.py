"""Tiny models with odd sizes, and batches that do not depend on the rank count."""

import torch
import transformers
from torch import nn
from transformers import GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM

from tests.support.gpus import device

VOCABULARY = 53
GLOBAL_BATCH = 12
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Odd(nn.Module):
    """Tied ends, a 3-d weight, a one-element weight and buffers of two dtypes."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 7)
        self.conv = nn.Conv1d(7, 5, 3, padding=1)
        self.up = nn.Linear(5, 11)
        self.norm = nn.LayerNorm(11)
        self.down = nn.Linear(11, 7)
        self.head = nn.Linear(7, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.register_buffer("shift", torch.randn(7) / 10)
        self.register_buffer("order", torch.randperm(7))

    def forward(self, input_ids, labels):
        x = self.conv(self.embed(input_ids).transpose(1, 2)).transpose(1, 2)
        x = self.down(self.norm(torch.tanh(self.up(x))))
        logits = self.head((x * self.gain + self.shift.to(x.dtype))[..., self.order])
        return {"loss": nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())}


def _decoder(config_class, model_class, **extra):
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
    return model_class(config_class(vocab_size=VOCABULARY, **sizes | {"num_key_value_heads": 2} | extra))


def llama(**extra):
    return _decoder(transformers.LlamaConfig, LlamaForCausalLM, mlp_bias=True, **extra)


def mixtral():
    return _decoder(transformers.MixtralConfig, MixtralForCausalLM, num_local_experts=3, experts_implementation="eager")


def gpt2():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=9, n_embd=15, n_layer=1, n_head=3, **no_dropout)
    return GPT2LMHeadModel(config)


def frozen():
    model = Odd()
    model.up.requires_grad_(False)
    return model


def lora(base_seed=None):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(enabled=base_seed is not None):
        if base_seed is not None:
            torch.manual_seed(base_seed)
        base = llama()
    config = LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(base, config)


def build(make, seed):
    torch.manual_seed(seed)
    return make()


def batch(step, rank=0, world=1):
    """This rank's part of a step's global batch."""
    ids = torch.randint(VOCABULARY, (GLOBAL_BATCH, 6), generator=torch.Generator().manual_seed(step))
    mine = ids.chunk(world)[rank].to(device())
    return {"input_ids": mine, "labels": mine}


def two_groups(model):
    """Matrices with decay, and vectors with none and another rate."""
    params = [param for param in model.parameters() if param.requires_grad]
    matrix = [len(getattr(param, "ds_shape", param.shape)) > 1 for param in params]
    return [
        {"params": [p for p, m in zip(params, matrix) if m], "weight_decay": 0.1},
        {"params": [p for p, m in zip(params, matrix) if not m], "weight_decay": 0.0, "lr": 4e-3},
    ]
