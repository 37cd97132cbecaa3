"""Saves, resumes and gathers of a live job, side by side with DeepSpeed's and torch's own.

    python -m benchmarks.live [--stage 2] [--rounds 3] [--folder DIR] [speed | memory]

Contenders take turns within one job, and each figure is the median of the slowest rank's times. Every save is
synced to the disk, and every load starts with the checkpoint dropped from the page cache.
"""

import argparse
import fcntl
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from tests import conftest  # noqa: F401  (sets up the environment before torch reads it)

# isort: split
import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_optimizer_state
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import unified_ckpt
from tests.support.memory import extra_memory
from tests.support.ranks import run_ranks
from unified_ckpt.storage import LocalStore

LARGE, SMALL = (1024, 2816, 32000), (320, 896, 10000)  # hidden, intermediate and vocabulary: 168M and 16.6M


def llama(size):
    hidden, intermediate, vocabulary = size
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=8))
    # Much faster than a real initialisation, and neither checksums nor disks care.
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.detach().view(-1, tensor.shape[-1]).copy_(torch.randn(tensor.shape[-1]) / 50)
    return model


def engine_of(size, stage, **config):
    model = llama(size)
    zero = {"stage": stage, "reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7, **config.pop("zero", {})}
    config |= {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    config["zero_force_ds_cpu_optimizer"] = False
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), config=config
    )[0]


def step(engine):
    ids = torch.randint(10000, (1, 16))
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()


def files_of(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def sync(folder, forget=False):
    """Each rank syncs its share of the files."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for path in sorted(files_of(folder))[rank::world]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if forget:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Clock(defaultdict):
    def __init__(self):
        super().__init__(list)

    @contextmanager
    def time(self, name, fresh=None):
        if fresh and dist.get_rank() == 0:
            shutil.rmtree(fresh, ignore_errors=True)
            os.sync()
        dist.barrier()
        start = time.perf_counter()
        yield
        self.note(name, time.perf_counter() - start)

    def note(self, name, value):
        slowest = torch.tensor(float(value))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        self[name].append(slowest.item())


def raw_write(path, nbytes):
    """The disk's ceiling: direct writes of one buffer, with no copy and no checksum."""
    path.parent.mkdir(exist_ok=True)
    buffer = mmap.mmap(-1, 32 << 20)
    buffer.write(os.urandom(1 << 20) * 32)
    start, descriptor = time.perf_counter(), os.open(path, os.O_WRONLY | os.O_CREAT)
    with suppress(OSError):  # a RAM disk has no direct I/O
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    for _ in range(round(nbytes / len(buffer))):
        os.write(descriptor, buffer)
    os.fsync(descriptor)
    os.close(descriptor)
    return time.perf_counter() - start


def stock_gather(engine, file):
    slots = ("exp_avg", "exp_avg_sq")
    state = {n: {s: safe_get_full_optimizer_state(p, s) for s in slots} for n, p in engine.module.named_parameters()}
    if dist.get_rank() == 0:
        file.parent.mkdir(exist_ok=True)
        torch.save({"state": state}, file)
    dist.barrier()
    sync(file.parent)


def saving(folder, stage, rounds):
    engine, clock, waited = engine_of(LARGE, stage), Clock(), []
    step(engine)
    hold = unified_ckpt.adapters.job.Job.hold_steps

    def timed(wait):
        start = time.perf_counter()
        wait()
        waited.append(time.perf_counter() - start)

    unified_ckpt.adapters.job.Job.hold_steps = lambda job, wait: hold(job, lambda: timed(wait))
    for _ in range(rounds):
        with clock.time("save: stock", folder / "stock"):
            engine.save_checkpoint(str(folder / "stock"), "tag")
            sync(folder / "stock")
        with clock.time("save: ours", folder / "ours"):
            engine.save_unified(folder / "ours")
        with clock.time("ignored", folder / "raw"):
            nbytes = sum(path.stat().st_size for path in files_of(folder / "ours")) / 2
            clock.note("save: raw disk", raw_write(folder / "raw" / str(dist.get_rank()), nbytes))
        with clock.time("gather: stock", folder / "whole"):
            stock_gather(engine, folder / "whole" / "optimizer.pt")
        with clock.time("gather: ours", folder / "whole"):
            unified_ckpt.gather_optimizer(folder / "whole" / "optimizer.pt", engine)
        with clock.time("step: alone"):
            step(engine)
        with clock.time("background: call", folder / "raw"):
            saved = engine.save_unified(folder / "raw", async_save=True)
        waited.clear()
        with clock.time("step: beside a background save"):
            step(engine)
        clock.note("background: blocked", clock["background: call"][-1] + sum(waited))
        saved.wait()
    return dict(clock)


def sharded():
    model = llama(LARGE)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def against_dcp(folder, rounds, load):
    """Both on the same FSDP2 job."""
    (model, optimizer), clock = sharded(), Clock()
    for _ in range(rounds):
        if load:
            sync(folder, forget=True)
        with clock.time(f"FSDP2 {'resume' if load else 'save'}: DCP", None if load else folder / "dcp"):
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
            if load:
                dcp.load(state, checkpoint_id=folder / "dcp")
                set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            else:
                dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "dcp", thread_count=4))
        with clock.time(f"FSDP2 {'resume' if load else 'save'}: ours", None if load else folder / "ours"):
            (unified_ckpt.load if load else unified_ckpt.save)(folder / "ours", model, optimizer)
    return dict(clock)


def converting(folder):
    """The work and the command's start-up are timed apart."""
    clock, out = Clock(), folder / "stock" / "universal"
    sys.argv = [
        "",
        "--input_folder",
        str(folder / "stock" / "tag"),
        "--output_folder",
        str(out),
        "--inject_missing_state",
    ]
    sync(folder / "stock", forget=True)
    with (
        open(os.devnull, "w") as null,
        redirect_stdout(null),
        redirect_stderr(null),
        clock.time("resume: stock convert", out),
    ):
        ds_to_universal.main(ds_to_universal.parse_arguments())
    with clock.time("resume: stock start-up"):
        subprocess.run([sys.executable, "-m", ds_to_universal.__name__, "--help"], capture_output=True, check=True)
    return dict(clock)


def resuming(folder, stage, ours):
    engine, clock = engine_of(LARGE, stage, checkpoint={"load_universal": not ours}), Clock()
    sizes, read_into = [], LocalStore.read_into
    LocalStore.read_into = lambda *args: (sizes.append(len(args[3])), read_into(*args))
    if not ours:
        # The converter's output stays in the page cache, as it would for a user.
        unified_ckpt.disable()
        with clock.time("resume: stock load"):
            engine.load_checkpoint(str(folder / "stock"), "universal")
        return dict(clock)
    sync(folder / "ours", forget=True)
    with clock.time("resume: ours"):
        engine.load_unified(folder / "ours")
    dist.all_reduce(total := torch.tensor(sum(sizes)))
    return dict(clock) | {
        "bytes read / checkpoint": [total.item() / sum(p.stat().st_size for p in files_of(folder / "ours"))]
    }


def speed(folder, stage, rounds):
    found = defaultdict(list)

    def run(*args):
        for name, values in run_ranks(*args, seconds=1800)[0].items():
            found[name] += values

    run(2, saving, folder, stage, rounds)
    for _ in range(rounds):
        run(1, converting, folder)
        run(3, resuming, folder, stage, False)
        run(3, resuming, folder, stage, True)
    run(2, against_dcp, folder / "fsdp", rounds, False)
    run(3, against_dcp, folder / "fsdp", rounds, True)
    del found["ignored"]
    median = {name: statistics.median(values) for name, values in found.items()}
    for name, values in sorted(found.items()):
        print(f"{name:32} {median[name]:7.3f}   ({' '.join(f'{value:.3f}' for value in values)})")
    median["resume: stock"] = median["resume: stock convert"] + median["resume: stock load"]
    median["resume: stock with start-up"] = median["resume: stock"] + median["resume: stock start-up"]
    pairs = [(f"{task}: stock", f"{task}: ours") for task in ("save", "resume", "gather")]
    pairs += [("resume: stock with start-up", "resume: ours")]
    pairs += [(f"FSDP2 {task}: DCP", f"FSDP2 {task}: ours") for task in ("save", "resume")]
    for theirs, ours in [*pairs, ("save: raw disk", "save: ours"), ("save: stock", "background: blocked")]:
        print(f"{theirs} / {ours} = {median[theirs] / median[ours]:.2f}")


def cost(call):
    start = time.perf_counter()
    return extra_memory(call), time.perf_counter() - start


def memory_of(folder, size, stage, zero, resume):
    engine = engine_of(size, stage, zero=zero)
    step(engine)
    if resume:
        return {"load": cost(lambda: engine.load_unified(folder))}
    return {
        "save": cost(lambda: engine.save_unified(folder)),
        "gather": cost(lambda: unified_ckpt.gather_optimizer(folder / "optimizer.pt", engine)),
    }


def memory(folder, stage):
    for label, size, zero in [
        ("17M", SMALL, {}),
        ("168M", LARGE, {}),
        ("168M, CPU offload", LARGE, {"offload_optimizer": {"device": "cpu"}}),
    ]:
        for world, resume in ((2, False), (3, True)):
            ranks = run_ranks(world, memory_of, folder / label, size, stage, zero, resume, seconds=1800)
            for task in ranks[0]:
                mib, seconds = (max(rank[task][n] for rank in ranks) for n in (0, 1))
                print(f"{label:18} {task:7} {mib:5.0f} MiB  {seconds:6.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["speed", "memory"])
    parser.add_argument("--stage", type=int, default=2, choices=[2, 3])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; needs 20 GB")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.part != "memory":
            speed(Path(folder), args.stage, args.rounds)
        if args.part != "speed":
            memory(Path(folder), args.stage)


if __name__ == "__main__":
    main()
