"""The process in which one rank trains, and its supervisor's handle on it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal

from unified_ckpt.errors import CheckpointError
from unified_ckpt.selftest.job import Expected, Job
from unified_ckpt.selftest.report import Check

# A fresh interpreter, as in a real restart. A forked one could not use the device.
_PROCESSES: Any = multiprocessing.get_context("spawn")
_HEARTBEAT_SECONDS = 0.2
_LAST_WORD_SECONDS = 1.0
_EXIT_SECONDS = 10.0
State = Literal["running", "done", "failed"]


class Reporter:
    """The worker's end of the pipe to its supervisor."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        """See `Worker._receive` for the kinds."""
        with self._lock:
            self._pipe.send((kind, value))


class Worker:
    """Starts the process, and collects what it reports."""

    def __init__(self, job: Job, first_check: str) -> None:
        self.state: State = "running"
        # The last one is in progress while the state is "running".
        self.checks = [Check(first_check)]
        self.setup: dict[str, str] = {}
        # What a later job must find, once this one is done.
        self.left_behind: Expected | None = None
        self._timeout = job.timeout
        self._check_began = self._last_heard = time.monotonic()
        self._pipe, far_end = _PROCESSES.Pipe(duplex=False)
        self._process = _PROCESSES.Process(target=_work, args=(job, far_end, os.getpid()))
        self._process.start()
        far_end.close()

    def follow(self, seconds: float) -> None:
        """Take the worker's messages for so long, or until it ends."""
        until = time.monotonic() + seconds
        while self.state == "running" and time.monotonic() < until:
            try:
                if self._pipe.poll(_HEARTBEAT_SECONDS):
                    self._receive(*self._pipe.recv())
            except EOFError:
                self._process.join(_EXIT_SECONDS)
                self._fail(f"The process {_ending(self._process.exitcode)}.")
        # The waits within a check end first, and say more about the cause.
        most_seconds = 2 * self._timeout
        if self.state == "running" and time.monotonic() - self._check_began > most_seconds:
            advice = "If the devices or the storage are only slow, raise --timeout."
            self._fail(self._silence() or f"Not finished after {most_seconds:g} s. {advice}")

    def stop(self) -> None:
        """End the process, whatever it is doing."""
        # Its heartbeats may lie unread, and it may be about to report its own view of another rank's failure.
        self.follow(_LAST_WORD_SECONDS)
        if self.state == "running":
            self._fail(self._silence() or "Stopped before it finished.")
        self._process.kill()
        self._process.join(_EXIT_SECONDS)

    def _receive(self, kind: str, value: Any) -> None:
        """A "heartbeat" only shows that the process is alive."""
        self._last_heard = time.monotonic()
        if kind == "begin":
            self.checks.append(Check(value))
            self._check_began = self._last_heard
        elif kind == "result":
            self.checks[-1] = value
        elif kind == "setup":
            self.setup = value
        elif kind == "error":
            self._fail(value)
        elif kind == "done":
            self.state, self.left_behind = "done", value

    def _silence(self) -> str | None:
        silent = time.monotonic() - self._last_heard > self._timeout / 2
        return "The process does not answer. It is frozen, or its machine is overloaded." if silent else None

    def _fail(self, problem: str) -> None:
        self.state = "failed"
        self.checks[-1].problems.append(problem)


def _ending(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"ended early, with exit code {exit_code}"


def _work(job: Job, pipe: Connection, supervisor: int) -> None:
    # Libraries print to stdout, which is for the report alone.
    os.dup2(2, 1)
    # Ctrl-C reaches the supervisor too, which ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reporter = Reporter(pipe)
    threading.Thread(target=_beat, args=(reporter, supervisor), daemon=True).start()
    try:
        from unified_ckpt.selftest import checks

        outcome: tuple[str, Any] = ("done", checks.run(job, reporter))
    except Exception as error:
        if not isinstance(error, CheckpointError):
            traceback.print_exc()
        outcome = ("error", f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    reporter.send(*outcome)
    # Other ranks may still be reading from this one. The supervisor ends the process when all have finished.
    threading.Event().wait()


def _beat(reporter: Reporter, supervisor: int) -> None:
    with suppress(BrokenPipeError):
        while os.getppid() == supervisor:
            reporter.send("heartbeat")
            time.sleep(_HEARTBEAT_SECONDS)
    # An orphan would hold its device for ever.
    os._exit(1)
