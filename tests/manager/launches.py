"""Launches of a tiny plain job, each in a process of its own, since a process remembers its run."""

import os
import pickle
import signal
import time
import traceback
from contextlib import ExitStack, contextmanager

import torch

import unified_ckpt
from tests.support.faults import watched_calls
from tests.support.ranks import logged


def in_child(work):
    """What `work` returns, or None if the process is killed. Unlike a rank, it may have children of its own."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        signal.alarm(100)
        try:
            outcome = work(), None
        except BaseException:
            outcome = None, traceback.format_exc()
        os.write(writing, pickle.dumps(outcome))
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        data = pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGALRM, "the job hangs"
    result, failure = pickle.loads(data) if data else (None, None)
    assert failure is None, failure
    return result


def launch(run, resume=None, saves=(), *, then=None, clock=0, during=(), **options):
    """Resume from `run/resume` if that is given, and save `run/step-N` for each N.

    Returns the N that it resumed from or the error that stopped it, and its warnings. With no checkpoint it starts
    afresh. `then` is called between the resume and the saves, and all of it runs in the contexts of `during`.
    """

    def work():
        now, model, outcome = time.time_ns, torch.nn.Linear(2, 2), None
        time.time_ns = lambda: now() + clock * 10**9
        with logged() as warnings, ExitStack() as stack:
            for context in during:
                stack.enter_context(context)
            try:
                outcome = None if resume is None else _resumed(run / resume, model)
                if then:
                    then()
                for name in saves:
                    step = name if isinstance(name, int) else int(name[:-1])
                    unified_ckpt.save(run / f"step-{name}", model, client_state={"name": name}, step=step, **options)
            except unified_ckpt.CheckpointError as error:
                outcome = error
        return outcome, warnings

    return in_child(work)


def _resumed(path, model):
    try:
        return unified_ckpt.load(path, model)[1]["name"]
    except unified_ckpt.CheckpointNotFoundError:
        return None


def killed_before(call, place):
    """A context in which the process dies ahead of a system call on a path that ends in `place`."""

    def die(name, path):
        if name == call and path.endswith(place):
            os.kill(os.getpid(), signal.SIGKILL)

    return watched_calls("", die)


@contextmanager
def hidden(*names, by_name=False):
    """A mount whose cache does not show these names: in listings or, with `by_name`, at all. Clear it to end that."""
    names, scandir, stat, open_ = set(names), os.scandir, os.stat, os.open

    def guarded(call):
        def unless_hidden(path, *args, **kwargs):
            creating = call is open_ and args[0] & os.O_CREAT
            if by_name and not creating and names.intersection(str(path).split("/")):
                raise FileNotFoundError(2, "No such file or directory", path)
            return call(path, *args, **kwargs)

        return unless_hidden

    os.scandir = lambda path: [entry for entry in scandir(path) if entry.name not in names]
    os.stat, os.open = guarded(stat), guarded(open_)
    hidden.clear = names.clear
    try:
        yield
    finally:
        os.scandir, os.stat, os.open = scandir, stat, open_
