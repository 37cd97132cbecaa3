"""What the examples share: text to train on, and what a machine with no GPU needs."""

import atexit
import os
import time
import warnings
from pydoc_data.topics import topics

import torch

# DeepSpeed calls two collectives that torch has renamed, and torch would say so a hundred times in each step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

ON_CPU = not torch.cuda.is_available()
if ON_CPU:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # An optional speed-up, which would take minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # gloo's threads free their last tensors late, and abort the process if Python is shutting down by then.
    atexit.register(time.sleep, 0.2)


def python_reference() -> str:
    """The Python language reference, which comes with Python."""
    return "\n".join(dict.fromkeys(topics.values()))


def blocks(tokens: list[int], length: int, count: int) -> list[dict[str, torch.Tensor]]:
    rows = torch.tensor(tokens[: min(count, len(tokens) // length) * length]).view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def tiny_llama() -> torch.nn.Module:
    """A model of bytes that needs no download."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 171, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
