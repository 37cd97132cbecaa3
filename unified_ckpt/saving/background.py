"""A save that a thread writes while training goes on."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unified_ckpt.errors import log

_POLL_SECONDS = 0.001
# The lanes. A save waits for the pending one in its own lane, and may run beside those of the others.
DURABLE = "durable"
MEMORY = "memory"  # to tmpfs, or with peer copies
OPTIONAL = "optional"  # the job can do without it, so nothing else waits for it or raises its failure
# Called with the error of a save, or with None once it is committed.
Ended = Callable[[Exception | None], None]


class Pending:
    """`work` in a thread of its own. `hooks` are removed once somebody has waited for it.

    `take` is the snapshot's. It starts the thread, so that an interrupt cannot leave the writer waiting for it.
    """

    def __init__(
        self, path: str, work: Callable[[], None], take: Callable[..., None], hooks: list[Any], lane: str = DURABLE
    ) -> None:
        self.path, self._hooks, self.lane = path, hooks, lane
        self._take: Callable[..., None] | None = take
        # Whether a caller has seen it end, and so has been told if it failed.
        self.settled = False
        self._done = False
        self.error: Exception | None = None
        self._process = os.getpid()
        self._then: list[Ended] | None = []
        self._lock = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="unified_ckpt-save", daemon=lane == OPTIONAL or None
        )

    def start(self) -> None:
        # A caller may keep this object for long, and must not keep the job's tensors with it.
        take, self._take = self._take, None
        assert take is not None
        take(self._thread.start)

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        # Not `join`: a signal handler may wait too, inside this wait, and would find the thread's lock taken.
        while not self._done and self._thread.ident is not None and self._process == os.getpid():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def wait(self) -> None:
        self.ends_within(math.inf)
        self.settled = True
        while self._hooks:
            self._hooks.pop().remove()
        if self.error is not None and self.lane != OPTIONAL:
            raise self.error

    def when_ended(self, call: Ended) -> None:
        """In the save's thread, before a wait for it returns. At once if it has ended."""
        with self._lock:
            if self._then is not None:
                return self._then.append(call)
        call(self.error)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self.lane != OPTIONAL:
                log.error("The background save of %s failed: %s", self.path, error)
            self.error = error
        finally:
            self._end()

    def _end(self) -> None:
        with self._lock:
            calls, self._then = self._then or [], None
        try:
            for call in calls:
                call(self.error)
        finally:
            self._done = True


@dataclass(frozen=True)
class Saved:
    """What a save returns.

    Attributes:
        path: The checkpoint's folder or URL.

    Example:
        >>> saved = engine.save_unified("checkpoints", async_save=True)
        >>> ...  # train on
        >>> upload(saved.wait().path)
    """

    path: str
    _pending: Pending | None = field(default=None, repr=False, compare=False)

    def wait(self) -> Saved:
        """Return once the checkpoint is committed, or raise why it is not. A blocking save already is."""
        if self._pending is not None:
            self._pending.wait()
        return self
