"""What the tests of the Megatron-DeepSpeed and InternLM importers share."""

import re

import torch
from safetensors.torch import load_file

import unified_ckpt
from tests.support.stock import SAMPLES
from tests.support.writers import EMBEDDING, SLOTS

BLOOM, INTERNLM = SAMPLES / "megatron-a" / "checkpoint", SAMPLES / "internlm-a" / "checkpoint"


def expected(sample):
    flat = load_file(sample.parent / "expected.safetensors")
    return {slot: {k.partition("/")[2]: v for k, v in flat.items() if k.startswith(f"{slot}/")} for slot in SLOTS}


def assert_holds(path, model, step, **options):
    checkpoint = unified_ckpt.open(path, **options)
    assert checkpoint.weights.keys() - checkpoint.aliases.keys() == model["master"].keys()
    for name, master in model["master"].items():
        state = checkpoint.optimizer_state[name]
        assert torch.equal(checkpoint.weights[name], master) and state["step"] == step, name
        assert all(torch.equal(state[slot], model[slot][name]) for slot in SLOTS[1:]), name
    assert sorted(name for group in checkpoint.param_groups for name in group["params"]) == sorted(model["master"])
    return checkpoint


def unpadded(model, vocab=19):
    return {slot: values | {EMBEDDING: values[EMBEDDING][:vocab]} for slot, values in model.items()}


def as_bloom(tensors):
    def name(old):
        new = old.replace("tied_modules.embed.", "").replace("embeddings.norm", "embeddings_layernorm")
        new = re.sub(r"^\d+\.(weight|bias)", r"ln_f.\1", new)
        return "transformer." + re.sub(r"^\d+", lambda match: f"h.{int(match[0]) - 3}", new)

    return {name(old): value for old, value in tensors.items()}


def as_llama(tensors):
    words = {"blocks": "layers", "mixer": "self_attn", "out_proj": "o_proj", "embedding": "embed_tokens"}
    words |= {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}
    words |= {"w1": "gate_proj", "w2": "up_proj", "w3": "down_proj"}
    renamed = {}
    for old, value in tensors.items():
        new = ".".join(words.get(word, word) for word in old.split(".")).replace("model.head", "lm_head")
        fused = {new.replace("Wqkv", f"{kind}_proj"): part for kind, part in zip("qkv", value.chunk(3))}
        renamed |= fused if "Wqkv" in new else {new: value}
    return renamed


def renamed(model, rename):
    return {slot: rename(tensors) for slot, tensors in model.items()}
