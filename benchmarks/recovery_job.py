"""What a rank of `benchmarks.recovery` does."""

import itertools
import json
import logging
import os
import sys
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import deepspeed
import torch.distributed as dist
import xxhash

import unified_ckpt
from benchmarks.jobs import new_engine, step
from benchmarks.measuring import everyones, size_of, sync
from benchmarks.phases import join
from benchmarks.recovery import WARM_UP_STEPS
from benchmarks.recovery_bare import Bare, state_of
from benchmarks.recovery_dlrover import DLRover

STEPS_A_TURN = 2


class Stock:
    """DeepSpeed's own save, synced. Two tags take turns, so a kill leaves one whole."""

    def __init__(self, engine, disk):
        self._engine, self._folder = engine, disk / "stock"

    def take_over(self):
        unified_ckpt.disable()

    def begin_run(self):
        pass

    def save(self):
        latest = self._folder / "latest"
        tag = "odd" if latest.exists() and latest.read_text() == "even" else "even"
        self._engine.save_checkpoint(str(self._folder), tag)
        sync(self._folder / tag)

    def wait(self):
        pass

    def load(self):
        assert self._engine.load_checkpoint(str(self._folder))[0]


class Ours:
    """Saves into the working directory, which is the node's memory."""

    def __init__(self, engine, peer_copies):
        self._engine, self._peer_copies = engine, peer_copies
        self.folder = f"copies{peer_copies}"

    def take_over(self):
        unified_ckpt.enable()

    def begin_run(self):
        pass

    def save(self):
        self._saved = self._engine.save_unified(
            self.folder, keep_last=1, async_save=True, peer_copies=self._peer_copies
        )

    def wait(self):
        self._saved.wait()

    def load(self):
        self._engine.load_unified(self.folder)


def contender_for(name, engine, disk):
    if name.startswith("ours"):
        return Ours(engine, peer_copies=int(name != "ours"))
    return {"stock": Stock, "DLRover": DLRover}[name](engine, disk)


class Times(defaultdict):
    """By name, each round's seconds on the slowest rank."""

    def __init__(self):
        super().__init__(list)

    @contextmanager
    def of(self, name, divisor=1):
        everyones(None)
        start = time.perf_counter()
        yield
        self.note(name, (time.perf_counter() - start) / divisor)

    def note(self, name, seconds):
        self[name].append(max(everyones(seconds)))


def save_and_step(engine, contender):
    """Returns the time blocked: the call, which waits for the save before it, and the optimizer's wait for the copy."""
    marks = [time.perf_counter()]

    def mark(*_):
        marks.append(time.perf_counter())

    # Hooks run in order, so these two enclose the save's own.
    hooks = [engine.basic_optimizer.register_step_pre_hook(mark)]
    contender.save()
    mark()
    hooks.append(engine.basic_optimizer.register_step_pre_hook(mark))
    step(engine, None)
    for hook in hooks:
        hook.remove()
    return sum(after - before for before, after in zip(marks[::2], marks[1::2]))


def time_saves(times, engine, name, contender):
    contender.take_over()
    with times.of(f"step: {name}", STEPS_A_TURN):
        blocked = [save_and_step(engine, contender) for _ in range(STEPS_A_TURN)]
        contender.wait()
    for seconds in blocked:
        times.note(f"blocked: {name}", seconds)
    with times.of(f"whole: {name}"):
        contender.save()
        contender.wait()
    step(engine, None)


def time_loads(times, bare, contenders, memory, rounds):
    """DLRover comes last: on a CPU, its load leaves the moments in its shared memory."""
    received, empty = bare.touched_buffer(), memory / "empty"
    empty.mkdir(exist_ok=True)
    for _ in range(rounds):
        bare.copy()
        with times.of("bare verified read"):
            bare.read()
        with times.of("bare verified read and transfer"):
            bare.read_and_transfer(received)
        for name in (name for name in contenders if name != "DLRover"):
            contenders[name].take_over()
            with times.of(f"load: {name}"):
                contenders[name].load()
        with working_in(empty if dist.get_rank() == 1 else "."), times.of(f"load after a loss: {name}"):
            contenders[name].load()
    for _ in range(rounds if "DLRover" in contenders else 0):
        contenders["DLRover"].take_over()
        with times.of("load: DLRover"):
            contenders["DLRover"].load()


@contextmanager
def working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    yield
    os.chdir(before)


def taking_turns(engine, post, disk, memory, contenders, rounds, **_):
    times = Times()
    step(engine, None)
    bare = Bare(engine, memory)
    contenders = {name: contender_for(name, engine, disk) for name in contenders}
    for name, contender in contenders.items():
        contender.take_over()
        contender.begin_run()
        for _ in range(WARM_UP_STEPS):
            step(engine, None)
            # DLRover has filled its memory with its save to the disk.
            with times.of(f"first saves: {name}" if name.startswith("ours") else "not reported"):
                contender.save()
                contender.wait()
    for _ in range(rounds):
        with times.of("step: no saves", STEPS_A_TURN):
            for _ in range(STEPS_A_TURN):
                step(engine, None)
        with times.of("bare copy"):
            bare.copy()
        for name, contender in contenders.items():
            time_saves(times, engine, name, contender)
    (save,) = Path(contenders["ours"].folder).glob("global_step*")
    nbytes = sum(everyones(size_of(save)))
    time_loads(times, bare, contenders, memory, rounds)
    post("figures", {**times, "bytes": nbytes})


def fingerprint(engine):
    """Of a sample of all ranks' state, which is quick enough to take at every step."""
    return everyones([xxhash.xxh3_64_hexdigest(part[::4099].contiguous().numpy()) for part in state_of(engine)])


def living(engine, post, disk, memory, contender, resumes, launched, store):
    """Save at every step until the kill."""
    name, contender = contender, contender_for(contender, engine, disk)
    contender.take_over()
    if resumes:
        start = time.perf_counter()
        contender.load()
        load, resumed = max(everyones(time.perf_counter() - start)), engine.global_steps
        if name.startswith("ours"):
            assert fingerprint(engine) == json.loads(store.get(f"{name}/{resumed}")), "the resume is not exact"
    step(engine, None)
    if resumes:
        post("first step", {"since launch": time.time() - launched, "load": load, "resumed": resumed})
    else:
        contender.begin_run()
        step(engine, None)
    for turn in itertools.count():
        start = time.perf_counter()
        post("done", engine.global_steps)
        store.set(f"{name}/{engine.global_steps}", json.dumps(fingerprint(engine)))
        contender.save()
        step(engine, None)
        if turn == WARM_UP_STEPS:
            post("warm", time.perf_counter() - start)


def main(phase, name, disk, memory, millions, **settings):
    warnings.simplefilter("ignore")
    deepspeed.utils.logger.setLevel(logging.ERROR)
    logging.getLogger("unified_ckpt").setLevel(logging.WARNING)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would have to be compiled
    store = join(name)
    node = Path(memory, f"node{dist.get_rank()}")
    node.mkdir(exist_ok=True)
    os.chdir(node)

    def post(key, value):
        if dist.get_rank() == 0:
            store.set(f"{name}/{key}", json.dumps(value))

    work = {"taking_turns": taking_turns, "living": living}[phase]
    work(new_engine(millions, stage=2), post, Path(disk), Path(memory), store=store, **settings)
    time.sleep(60)  # until it is killed


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
