"""Warm up a LoRA adapter under ZeRO-3, then rank training examples with the gathered Adam state.

An example's score is the cosine between the update that Adam would make for it and the gradient of a target text.
It needs `pip install peft`.

    torchrun --nproc_per_node 2 examples/lora_scores.py train runs/lora
    python examples/lora_scores.py score runs/lora
"""

import sys
from pathlib import Path

import common
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

import unified_ckpt

STEPS = 10
data = common.blocks(list(common.python_reference().encode()), 64, 120)


def base_model() -> torch.nn.Module:
    set_seed(0)  # stands in for pretrained weights, which the checkpoint leaves out
    return common.tiny_llama()


def train(folder: str) -> None:
    unified_ckpt.enable()
    model = get_peft_model(base_model(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    args = TrainingArguments(
        folder,
        deepspeed=str(Path(__file__).with_name("zero3.json")),
        unified_checkpoint=True,
        unified_checkpoint_config={"gather_optimizer": True},
        max_steps=STEPS,
        learning_rate=1e-2,
        optim="adamw_torch",
        use_cpu=common.ON_CPU,
    )
    Trainer(model, args, train_dataset=data).train()


def score(folder: str) -> None:
    checkpoint = Path(folder, f"checkpoint-{STEPS}")
    model = PeftModel.from_pretrained(base_model(), checkpoint, is_trainable=True)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    saved = torch.load(checkpoint / "optimizer.pt", weights_only=True)
    mean, square = (
        torch.cat([saved["state"][n][slot].view(-1) for n in trained]) for slot in ("exp_avg", "exp_avg_sq")
    )
    (beta1, beta2), eps = saved["param_groups"][0]["betas"], saved["param_groups"][0]["eps"]

    def gradient(ids: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids[None], labels=ids[None]).loss
        return torch.cat([grad.view(-1) for grad in torch.autograd.grad(loss, list(trained.values()))])

    def update(grad: torch.Tensor) -> torch.Tensor:
        return grad.lerp(mean, beta1) / (grad.square().lerp(square, beta2).sqrt() + eps)

    target = gradient(torch.tensor(list(b"An assignment statement evaluates the expression list")))
    scores = torch.stack([torch.cosine_similarity(update(gradient(row["input_ids"])), target, 0) for row in data])
    for value, index in zip(*scores.topk(5)):
        print(f"score {value:.3f}  {bytes(data[index]['input_ids'].tolist()).decode(errors='replace')!r}")


if __name__ == "__main__":
    {"train": train, "score": score}[sys.argv[1]](sys.argv[2])
