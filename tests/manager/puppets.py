"""Jobs in processes of their own, which a test moves on by a few storage operations at a time, and may kill."""

import logging
import multiprocessing
import random
import secrets
import threading
import time
from dataclasses import dataclass, field

import torch

import unified_ckpt
from tests.support.faults import MANIFEST
from unified_ckpt.adapters import job_for
from unified_ckpt.comm import RankGroup
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.options import Options
from unified_ckpt.saving import claims
from unified_ckpt.saving.save import Contents
from unified_ckpt.storage import RemoteStore, open_store


@dataclass
class Machine:
    """What is wrong where a job runs. Paths are relative to the run's folder."""

    clock_ahead: float = 0
    # Jobs can tell whether each other's processes live only if this is equal.
    name: str = "one"
    # What listings leave out, what cannot be opened by name either, and for how many operations.
    unlisted: set = field(default_factory=set)
    unopened: set = field(default_factory=set)
    stale_for: int = 0


class Puppet:
    def __init__(self, run, machine, seed):
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, str(run), machine, seed
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.busy, self.result = False, None

    def begin(self, *command):
        self._pipe.send(command)
        self._receive()

    def advance(self, operations):
        """It also stops on each side of a change to a manifest."""
        self._pipe.send(operations)
        self._receive()

    def do(self, *command):
        self.begin(*command)
        while self.busy:
            self.advance(1000)
        return self.result

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self):
        assert self._pipe.poll(120), "the job hangs"
        self.busy, self.result = self._pipe.recv()


def _serve(pipe, run, machine, seed):
    logging.getLogger("unified_ckpt").disabled = True
    now = time.time_ns
    time.time_ns = lambda: now() + int(machine.clock_ahead * 1e9)
    # The ids of two jobs' saves can tie in their time, and then their random ends decide the history.
    chance = random.Random(seed)
    secrets.token_hex = lambda count: chance.randbytes(count).hex()
    claims._machine = lambda: machine.name
    _Strings(pipe, run, machine).attach(type(open_store(run)))
    model = torch.nn.Linear(1, 1, bias=False)

    def resume(tag):
        state = unified_ckpt.load(run if tag is None else f"{run}/{tag}", model)[1]
        assert model.weight.item() == state["number"]
        return state["number"]

    def save(name, number, step, keep, pinned, move_latest):
        torch.nn.init.constant_(model.weight, number)
        manager = CheckpointManager(RankGroup(), open_store(run), policy=RetentionPolicy(keep))
        contents = Contents(job_for(model), {"client_state": {"number": number}}, step=step)
        manager.save(Target(name, move_latest, pinned), {None: contents}, Options())

    while True:
        action, *arguments = pipe.recv()
        try:
            result = {"resume": resume, "save": save}[action](*arguments)
        except unified_ckpt.CheckpointError as error:
            result = error
        pipe.send((False, result))


class _Strings:
    """Holds the job before each storage operation that it has not been granted, and shows it the stale view."""

    def __init__(self, pipe, run, machine):
        self.pipe, self.run, self.machine = pipe, run, machine
        self.granted, self.lock = 0, threading.Lock()

    def attach(self, store_class):
        store_class.readers = 1  # one order of operations for each seed
        stock = {name: getattr(store_class, name) for name in ("entries", "size", "read", "remove", "move", "create")}

        def entries(store):
            self.turn()
            hidden = self.machine.unlisted | self.machine.unopened
            return {name: size for name, size in stock["entries"](store).items() if self.shows(store, name, hidden)}

        def by_name(method):
            def call(store, name, *rest):
                self.turn()
                return stock[method](store, name, *rest) if self.shows(store, name, self.machine.unopened) else None

            return call

        def create(store, name, most_bytes):
            sink = stock["create"](store, name, most_bytes)
            publish = sink.publish
            sink.publish = lambda: self.change(store, name, publish)
            return sink

        store_class.entries, store_class.create = entries, create
        store_class.size, store_class.read = by_name("size"), by_name("read")
        store_class.remove = lambda store, name: self.change(store, name, lambda: stock["remove"](store, name))
        store_class.move = lambda store, name, to: self.change(store, name, lambda: stock["move"](store, name, to))
        if store_class is RemoteStore:
            remove_version = RemoteStore.remove_version
            RemoteStore.remove_version = lambda store, name, version: self.change(
                store, name, lambda: remove_version(store, name, version)
            )

    def turn(self, stop=False):
        with self.lock:
            if stop or self.granted <= 0:
                self.pipe.send((True, None))
                self.granted = self.pipe.recv()
            self.granted -= 1
            self.machine.stale_for -= 1

    def change(self, store, name, action):
        self.turn(stop=name == MANIFEST)
        result = action()
        # A mount knows what it has written itself.
        path = self.relative(store, name)
        for hidden in (self.machine.unlisted, self.machine.unopened):
            hidden -= {path, path.partition("/")[0]}
        if name == MANIFEST:
            self.turn(stop=True)
        return result

    def shows(self, store, name, hidden):
        return self.machine.stale_for <= 0 or self.relative(store, name) not in hidden

    def relative(self, store, name):
        return store.path(name).removeprefix(f"{self.run}/")
