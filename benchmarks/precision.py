"""What each lossy precision does to a run: the loss after a resume, beside that after the exact resume.

    python -m benchmarks.precision [--model NAME] [--before 150] [--after 200]

A pretrained model is fine-tuned on Python's own manual (`pydoc_data.topics`) under bf16 ZeRO-2 on two CPU ranks, and
saved in every precision. Each checkpoint is resumed on one rank, on the same batches. Two more runs give the scale:
the unbroken one, and a resume that starts the optimizer afresh.

To fit a small CPU, the vocabulary is cut to the tokens of the text, and the bf16 weights are multiplied in fp32.
"""

import argparse
import copy
import logging
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from tests import conftest  # noqa: F401  (sets up the environment before torch reads it)

# isort: split
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tests.support.engines import Layout, make_engine, micro_step
from tests.support.ranks import run_ranks

SEQUENCES, LENGTH, RATE, WARM_UP = 6, 64, 2e-5, 20
# A loss that exceeds the exact resume's by this much at any step is a spike.
SPIKE = 0.1
SAVES = {
    f"{precision}{'' if masters else ', no masters'}": {
        "optimizer_precision": precision,
        "save_master_weights": masters,
    }
    for masters in (True, False)
    for precision in ("exact", "bf16", "int8", "int4")
}


class Trimmed(torch.nn.Module):
    def __init__(self, name, tokens, mask):
        super().__init__()
        kind = AutoModelForCausalLM if mask is None else AutoModelForMaskedLM
        self.model, self.mask = kind.from_pretrained(name, dtype=torch.float32), mask
        for param in {self.model.get_input_embeddings().weight, *self.model.get_output_embeddings().parameters()}:
            param.data[: len(tokens)] = param.data[tokens]
        self.model.resize_token_embeddings(len(tokens))

    def forward(self, ids):
        weights = {name: param.float() for name, param in self.model.named_parameters()}
        labels = ids
        if self.mask is not None:
            hidden = torch.arange(LENGTH) % 6 == 3
            ids, labels = ids.masked_fill(hidden, self.mask), ids.masked_fill(~hidden, -100)
        return torch.func.functional_call(self.model, weights, (ids,), {"labels": labels})


def batches(name, steps):
    """The text's tokens and, in terms of them, the mask token or None and each step's sequences."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer("\n".join(dict.fromkeys(topics.values())), return_tensors="pt").input_ids
    tokens, text = ids[0].unique(return_inverse=True)
    mask = None if tokenizer.mask_token is None else len(tokens)
    if mask is not None:
        tokens = torch.cat([tokens, torch.tensor([tokenizer.mask_token_id])])
    rows, generator = text.unfold(0, LENGTH, LENGTH), torch.Generator().manual_seed(0)
    order = torch.cat(
        [torch.randperm(len(rows), generator=generator) for _ in range(1 + steps * SEQUENCES // len(rows))]
    )
    print(f"{len(text):,} tokens of text, {len(tokens):,} different ones")
    return tokens, mask, rows[order[: steps * SEQUENCES]].view(steps, SEQUENCES, LENGTH)


def new_engine(make_model):
    world = dist.get_world_size()
    config = {"train_micro_batch_size_per_gpu": SEQUENCES // world, "gradient_clipping": 1.0, "steps_per_print": 10**9}
    layout = Layout(world, 2, "bf16", {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}, config)
    layout.optimizer = partial(torch.optim.AdamW, lr=RATE, weight_decay=0.01, fused=True)
    warm_up = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / WARM_UP))
    return make_engine(
        layout, make_model, groups=lambda model: [{"params": [*model.parameters()]}], lr_scheduler=warm_up
    )


def train(engine, data):
    """Each step's loss, and the largest change of any master weight in one step."""
    (master,), losses, largest = engine.optimizer.single_partition_of_fp32_groups, [], 0
    for batch in data:
        before = master.detach().clone()
        dist.all_reduce(loss := micro_step(engine, {"ids": batch.chunk(dist.get_world_size())[dist.get_rank()]}))
        losses.append(loss.item() / dist.get_world_size())
        largest = max(largest, (master.detach() - before).abs().max().item())
    return losses, largest


def first_run(start, before, after, folder):
    engine = start()
    losses = train(engine, before)[0]
    engine.save_checkpoint(folder, "stock")
    for tag, options in SAVES.items():
        engine.save_unified(folder, tag, **options)
    if dist.get_rank() == 0:
        count = sum(param.numel() for param in engine.parameters())
        means = [statistics.mean(part) for part in (losses[:10], losses[-10:])]
        print(f"{count:,} parameters. The loss fell from {means[0]:.2f} to {means[1]:.2f} before the save.", flush=True)
    return train(engine, after)


def resumed_run(start, data, folder, tag, **options):
    engine = start()
    engine.load_unified(folder, tag, **options)
    return train(engine, data)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def show(name, saving, run, exact):
    gaps = [ours - theirs for ours, theirs in zip(run[0], exact[0], strict=True)]
    figures = statistics.mean(gaps), statistics.mean(map(abs, gaps)), max(gaps, key=abs), gaps[-1]
    print(f"| {name} | {saving} | {' | '.join(f'{x:+.4f}' for x in figures)} | {run[1] / RATE:.2f} |", flush=True)
    return max(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="google/bert_uncased_L-2_H-128_A-2", help="a masked or a causal language model"
    )
    parser.add_argument("--before", type=int, default=150, help="steps before the save")
    parser.add_argument("--after", type=int, default=200, help="steps after it")
    args = parser.parse_args()
    logging.getLogger("unified_ckpt").setLevel(logging.ERROR)  # each lossy load warns
    tokens, mask, data = batches(args.model, args.before + args.after)
    start = partial(new_engine, partial(copy.deepcopy, Trimmed(args.model, tokens, mask)))
    before, after = data.split([args.before, args.after])
    with tempfile.TemporaryDirectory() as folder:
        ranks = partial(run_ranks, seconds=7200)
        unbroken = ranks(2, first_run, start, before, after, folder)
        resume = partial(ranks, 1, resumed_run, start, after, folder)
        exact, spiked = resume("exact")[0], []
        print(f"The exact resume's loss: {statistics.mean(exact[0]):.2f}, deviation {statistics.stdev(exact[0]):.2f}\n")
        print("| Checkpoint | Smaller by | Mean gap | Mean size | Largest | Final | Largest update / rate |")
        print("|---" * 7 + "|")
        show("unbroken, on two ranks", "", (unbroken[0][0], max(run[1] for run in unbroken)), exact)
        for tag in SAVES:
            saving = 1 - size_of(Path(folder, tag)) / size_of(Path(folder, "stock"))
            if not show(tag, f"{saving:.1%}", exact if tag == "exact" else resume(tag)[0], exact) < SPIKE:
                spiked.append(tag)
        show("fresh optimizer", "", resume("exact", load_optimizer_states=False)[0], exact)
    sys.exit(f"These runs spiked: {spiked}" if spiked else 0)


if __name__ == "__main__":
    main()
