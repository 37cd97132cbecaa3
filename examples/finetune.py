"""Fine-tune a language model with Trainer. Run it again, on any number of ranks, to go on where it stopped.

torchrun --nproc_per_node 2 examples/finetune.py examples/finetune.yaml --stop_at 4
torchrun --nproc_per_node 3 examples/finetune.py examples/finetune.yaml

The file names a 135M model, which is downloaded. On a CPU, add `--model=tiny` to both.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import common
import deepspeed
import yaml
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import unified_ckpt

unified_ckpt.enable()


@dataclass
class Task:
    model: str = field(metadata={"help": 'A model on the Hub or on disk, or "tiny" for one with random weights.'})
    text: str | None = field(default=None, metadata={"help": "A text file. By default, Python's language reference."})
    block_size: int = 32
    stop_at: int | None = field(default=None, metadata={"help": "Save and stop after this step."})


@dataclass(eq=False)
class Stop(TrainerCallback):
    step: int | None

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def main() -> None:
    settings = {"use_cpu": common.ON_CPU} | yaml.safe_load(Path(sys.argv[1]).read_bytes())
    # As flags, so that those on the command line override them.
    flags = [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}" for key, value in settings.items()]
    task, args = HfArgumentParser([Task, TrainingArguments]).parse_args_into_dataclasses(flags + sys.argv[2:])
    text = Path(task.text).read_text(encoding="utf-8") if task.text else common.python_reference()
    set_seed(args.seed)
    if args.deepspeed:
        # ZeRO-3 shards a model as it is loaded. On a CPU, nothing else has told DeepSpeed of the other ranks by then.
        deepspeed.init_distributed()
    if task.model == "tiny":
        model, tokenizer, tokens = common.tiny_llama(), None, list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(task.model, dtype="float32")
        tokenizer = AutoTokenizer.from_pretrained(task.model)
        tokens = tokenizer(text, verbose=False).input_ids
    data = common.blocks(tokens, task.block_size, count=2400)
    trainer = Trainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[Stop(task.stop_at)])
    trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))


if __name__ == "__main__":
    main()
