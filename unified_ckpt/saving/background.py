"""The one save that may be in flight, and the places that wait for it."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (registers its exit hook before ours)
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from unified_ckpt.errors import log

_in_flight: list[Pending] = []
os.register_at_fork(after_in_child=_in_flight.clear)


class Pending:
    def __init__(self, path: str, work: Callable[[], None], hooks: list[Any]) -> None:
        self.path, self._hooks = path, hooks
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="unified_ckpt-save")
        _in_flight.append(self)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log.error("The background save of %s failed: %s", self.path, error)
            self._error = error

    def wait(self) -> None:
        self._thread.join()
        if self in _in_flight:
            _in_flight.remove(self)
            for hook in self._hooks:
                hook.remove()
        if self._error is not None:
            raise self._error


def settle() -> None:
    """Wait for the save in flight. Raises its failure, unless `wait` already has."""
    for pending in list(_in_flight):
        pending.wait()


_failed_at_exit: list[Exception] = []


def _at_exit() -> None:
    try:
        settle()
    except Exception as error:
        _failed_at_exit.append(error)
        if multiprocessing.parent_process() is not None:  # a forked child ends without the hooks of `atexit`
            _exit_with_failure()


# These hooks run last first, and the one of concurrent.futures stops all thread pools from taking work.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]


@atexit.register
def _exit_with_failure() -> None:
    # An exception in an exit hook leaves the status at 0, and a scheduler would take the job as saved.
    if _failed_at_exit:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
