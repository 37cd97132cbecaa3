"""The real save, by a thousand light ranks on a real store. Each is a thread with its own connection and a tiny shard.

Threads stand in for processes, so each gets its own registry, and every eight share a host name.
"""

import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.messages import Messenger
from unified_ckpt.fragment import FIRST_MOMENT, WEIGHT, Capture, Catalog, Fragment, Key, OptimizerInfo, TensorInfo
from unified_ckpt.geometry import Box
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.registry import Registry, registry
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.options import Options
from unified_ckpt.saving.save import Contents
from unified_ckpt.storage import open_store

RANKS_A_MACHINE = 8
RANKS_A_PROCESS = 64
TIMEOUT = 600
_this = threading.local()


class LightJob:
    """An adapter with one row of one weight, its moment, and a generator state of its own."""

    device = torch.device("cpu")

    def __init__(self, rank, size):
        self._rank, self._size, self._row, self._plan_cache = rank, size, torch.zeros(1, 16), {}
        self.step = 0

    def process_groups(self):
        return []

    def check_between_steps(self):
        pass

    def begin_save(self, wait_for_all):
        pass

    def capture(self, optimizer, omit):
        keys, shape = [Key("weight", WEIGHT), Key("weight", FIRST_MOMENT)], (self._size, 16)
        tensors = {key: TensorInfo(shape, torch.float32, role) for key, role in zip(keys, ("parameter", "state"))}
        return Capture(
            Catalog(tensors, step=self.step),
            [Fragment(key, Box((self._rank, 0), (1, 16)), self._row) for key in keys],
            OptimizerInfo("AdamW", [{"params": ["weight"], "lr": 1 / self.step}], {"weight": {"step": self.step}}),
            {"rng/python": [self._rank, self.step]},
            {"weight"},
            plan_cache=self._plan_cache,
        )


class CountingStore:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, method):
        _this.counts["calls"] += 1
        return getattr(self._store, method)


def give_threads_their_own_state():
    class ThreadRegistry(Registry, threading.local):
        pass

    shared, own, exchange = registry, ThreadRegistry(), Messenger.exchange
    for name, module in list(sys.modules.items()):
        if name.startswith("unified_ckpt") and vars(module).get("registry") is shared:
            module.registry = own
    socket.gethostname = lambda: _this.host

    def counted(*arguments):
        _this.counts["exchanges"] += 1
        return exchange(*arguments)

    Messenger.exchange = counted


def run_rank(rank, size, port, folder, saves):
    """For each save, and then for an operation of one exchange: seconds, exchanges and store calls."""
    _this.host, _this.counts = f"machine-{rank // RANKS_A_MACHINE}", Counter()
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=TIMEOUT))
    comm, job = RankGroup.on_store(CountingStore(store), rank, size, TIMEOUT), LightJob(rank, size)

    def save():
        job.step += 1
        manager = CheckpointManager(comm, open_store(folder), policy=RetentionPolicy(keep=2))
        manager.save(Target(f"step{job.step}", move_latest=True), {None: Contents(job)}, Options())

    def one_exchange():
        with comm.operation("nothing"):
            pass

    figures = []
    for number, work in enumerate([save] * saves + [one_exchange]):
        # All start together, as they do after a step.
        if store.add(f"ready for {number}", 1) == size:
            store.set(f"start {number}", "")
        store.wait([f"start {number}"])
        _this.counts, start = Counter(), time.perf_counter()
        work()
        figures.append((time.perf_counter() - start, _this.counts["exchanges"], _this.counts["calls"]))
    return figures


def run_ranks(ranks, *arguments):
    give_threads_their_own_state()
    # Each thread that waits for the interpreter's lock wakes this often, and a thousand would do little else.
    sys.setswitchinterval(1)
    # The store's one thread goes first, as it would on a machine of its own.
    os.nice(10)
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(lambda rank: run_rank(rank, *arguments), ranks))


def measure(folder, size, rounds):
    """The figures of the rank that took the most, by name."""
    shares = [range(size)[first : first + RANKS_A_PROCESS] for first in range(0, size, RANKS_A_PROCESS)]
    with multiprocessing.get_context("fork").Pool(len(shares), maxtasksperchild=1) as pool:
        listener = socket.create_server(("127.0.0.1", 0), backlog=size)
        port = listener.getsockname()[1]
        # Before torch 2.13, libuv's server could not take a bound socket.
        options = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= "2.13"}
        server = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
        results = pool.starmap(run_ranks, [(share, size, port, str(folder), rounds + 1) for share in shares], 1)
    del server
    by_rank = [figures for share in results for figures in share]
    first, *later, lone = ([max(column) for column in zip(*turn)] for turn in zip(*by_rank))
    figures = {"coordination: one exchange": [lone[:1]]}
    for number, what in enumerate(("seconds", "exchanges", "store calls")):
        figures[f"coordination: {what}"] = [[turn[number]] for turn in later]
        figures[f"coordination: {what}, first save"] = [[first[number]]]
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], size=int(sys.argv[2]), rounds=int(sys.argv[3]))))
