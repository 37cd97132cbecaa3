"""A small job whose state at any step can be worked out afresh, and ways to harm its saves."""

import errno
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.engines import make_engine, train
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import run_ranks

MANIFEST = "unified_manifest.json"
MARKER = "_unified_run.json"


def scheduled_engine(layout, seed):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 20))

    return make_engine(layout, seed=seed, lr_scheduler=schedule)


def whole_state(engine):
    """Tensors, step and schedule."""
    rates = [group["lr"] for group in engine.optimizer.param_groups]
    progress = torch.tensor([engine.global_steps, engine.lr_scheduler.last_epoch, *rates], dtype=torch.float64)
    return engine_state(engine) | {"progress": progress}


def advance(engine):
    train(engine, [engine.global_steps])
    return engine.global_steps


def save_steps(engine, folder, count, **options):
    """Step and save `count` times. Returns the state at each save, by step."""
    states = {}
    for _ in range(count):
        states |= {advance(engine): whole_state(engine)}
        engine.save_unified(folder, client_state={"step": engine.global_steps}, **options).wait()
    return states


def resumed_step(engine, folder, states, **options):
    """Load, and check that everything came from one save."""
    step = engine.load_unified(folder, **options)[1]["step"]
    assert_same_state(whole_state(engine), states[step])
    return step


def on_first_rank(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_nodes(folder, nodes, work, *args, **options):
    """Run a rank for each letter of `nodes`, in the working directory of that name."""

    def on_node():
        node = folder / nodes[dist.get_rank()]
        node.mkdir(exist_ok=True)
        os.chdir(node)
        return work(*args)

    return run_ranks(len(nodes), on_node, **options)


def names_in(run):
    """What a run's folder holds beside its marker."""
    return sorted(set(os.listdir(run)) - {MARKER})


def files_under(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != MARKER)
    return sorted(str(path.relative_to(folder)) for path in files)


def data_file(folder, rank):
    (path,) = Path(folder).glob(f"unified-*/rank-{rank:05d}.safetensors")
    return path


def flip(path, at=None, bit=0):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1 << bit
    path.write_bytes(data)


def restore(copy, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(copy, folder)


@contextmanager
def watched_calls(root, before):
    """Call `before(name, path)` ahead of every system call by which the package touches anything under `root`."""
    lock, names = (
        threading.RLock(),
        ["open", "pwrite", "preadv", "fsync", "replace", "unlink", "mkdir", "rmdir", "scandir"],
    )
    stock, inside = {name: getattr(os, name) for name in names}, []

    def watched(name):
        def call(target, *args, **kwargs):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fspath(target)
            with lock:
                if not inside and path.startswith(str(root)):
                    inside.append(name)
                    try:
                        before(name, args[0] if name == "replace" else path)
                    finally:
                        inside.pop()
                return stock[name](target, *args, **kwargs)

        return call

    for name in names:
        setattr(os, name, watched(name))
    try:
        yield
    finally:
        for name in names:
            setattr(os, name, stock[name])


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
