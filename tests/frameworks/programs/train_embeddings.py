"""Trains a sentence-transformers model of three modules. It knows nothing of unified_ckpt."""

import os
from dataclasses import dataclass

import peft
import torch
import transformers
from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.base.evaluation import BaseEvaluator
from sentence_transformers.sentence_transformer import losses, modules
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class ModelArguments:
    lora: bool = False


def build(lora):
    torch.manual_seed(0)
    encoder = modules.Transformer("encoder")
    model = SentenceTransformer(modules=[encoder, modules.Pooling(20), modules.Dense(20, 7)], device="cpu")
    if lora:
        model.add_adapter(peft.LoraConfig(r=3, target_modules=["query", "value"]))
    return model


class FallingScore(BaseEvaluator):
    """Makes the first checkpoint the best, so that the last weights are the wrong ones to end on."""

    def __call__(self, model, output_path=None, epoch=-1, steps=-1):
        return {"score": 1 / (1 + steps)}


args, model_args = transformers.HfArgumentParser(
    [SentenceTransformerTrainingArguments, ModelArguments]
).parse_args_into_dataclasses()
model = build(model_args.lora)
rows = load_dataset("data", split="train")
trainer = SentenceTransformerTrainer(
    model, args, train_dataset=rows, loss=losses.TripletLoss(model), evaluator=FallingScore()
)
os.makedirs(args.output_dir, exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
trainer.save_model(f"{args.output_dir}/final")
