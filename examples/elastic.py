"""A Trainer job that saves to memory after every step, and goes on when a node dies or joins.

torchrun --nproc-per-node 2 examples/elastic.py

Stop it at any moment, and run it again. docs/fast-recovery.md starts it on several nodes, and so does examples/slurm/.
"""

import argparse
from pathlib import Path

import common
from transformers import Trainer, TrainingArguments, set_seed

import unified_ckpt

unified_ckpt.enable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output_dir", default="runs/elastic", help="a folder that all nodes share")
    parser.add_argument("--local_dir", default="/dev/shm/elastic", help="a folder on each node")
    parser.add_argument("--max_steps", type=int, default=200)
    given = parser.parse_args()
    set_seed(0)
    model = common.tiny_llama()
    args = TrainingArguments(
        given.output_dir,
        unified_checkpoint=True,
        unified_checkpoint_config={"local_dir": given.local_dir, "peer_copies": 1, "auto_resume": True},
        save_steps=50,
        save_total_limit=2,
        # The global batch of the first start is kept. Six for each rank of three can also be split among two.
        per_device_train_batch_size=6,
        max_steps=given.max_steps,
        deepspeed=str(Path(__file__).with_name("zero3.json")),
        use_cpu=common.ON_CPU,
        optim="adamw_torch",
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    data = common.blocks(list(common.python_reference().encode()), length=32, count=2400)
    Trainer(model, args, train_dataset=data).train()


if __name__ == "__main__":
    main()
