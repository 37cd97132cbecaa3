"""Small messages among all ranks, through torch.distributed's key-value store.

Unlike a wait in a process group, a wait here can be as long as a slow disk needs, ends by naming who is missing, and
leaves the training group usable. In one exchange, every rank posts a message and rank 0 answers them all:

    post/R     rank R's message
    answer     rank 0's answer
    ready/R    the token of the post that was answered, which tells rank R to read the answer
"""

from __future__ import annotations

import functools
import marshal
import os
import secrets
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from unified_ckpt import errors
from unified_ckpt.errors import log, some

_MOST_VALUE_BYTES = 4 << 20  # the store refuses values of 8 MB
_QUIET_SECONDS = 60.0
_GRACE_SECONDS = 3.0  # lets rank 0's verdict on a timeout arrive before the others give up by themselves
# torchrun's store outlives a restarted job, dead ranks' messages and all. So keys carry a number of rank 0's process,
# which is kept under this key.
_SESSION_KEY = "session"

# The name of one of the package's error classes, and its message. A plain tuple, so that `marshal` takes it.
Failure = tuple[str, str]
Combine = Callable[[list[Any]], Any]


def describe(error: Exception) -> Failure:
    for kind in type(error).__mro__:
        if getattr(errors, kind.__name__, None) is kind:
            return kind.__name__, str(error)
    return "RankError", f"{type(error).__name__}: {error}"


class _Post(NamedTuple):
    """What a rank sends to rank 0 in one exchange."""

    # The operation that the rank is in, and the number of the exchange within it.
    operation: str
    round: int
    failure: Failure | None
    value: Any
    # Comes back with the answer, to show which post that answers.
    token: bytes


class Messenger:
    """One rank's side of the exchanges. Messages are plain data: what `marshal` takes."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.root_store = store
        self._rank, self._size, self._timeout = rank, size, timeout
        # The part of the store that belongs to the session, once that is known.
        self._store = store
        self._session: int | None = None
        self._operation = ""
        self._round = 0

    def begin(self, operation: str) -> None:
        self._operation, self._round = operation, 0

    def end(self) -> None:
        self._operation = ""
        # The store may live in rank 0's process, which is free to exit next. So it lets the others read first.
        if self._rank == 0:
            keys = [f"ready/{rank}" for rank in range(1, self._size)]
            with suppress(dist.DistError):
                self._poll(lambda: not any(self._store.check([key]) for key in keys), _GRACE_SECONDS * 3)

    def exchange(self, value: Any, combine: Combine, failure: Failure | None) -> tuple[Failure | None, Any]:
        """Post a value or a failure. Returns some rank's failure or, if there is none, the combined values."""
        self._round += 1
        post = _Post(self._operation, self._round, failure, value, secrets.token_bytes(8))
        try:
            return self._lead(post, combine) if self._rank == 0 else self._follow(post)
        except dist.DistError as error:
            message = f"Lost the job's store during {self._operation}; rank 0 has probably died: {error}"
            return ("RankError", message), None

    def _lead(self, post: _Post, combine: Combine) -> tuple[Failure | None, Any]:
        if self._join(_own_session(os.getpid())):
            self.root_store.set(_SESSION_KEY, str(self._session))
        self._put("post/0", tuple(post))
        present = self._wait_for_posts()
        posts = {rank: _Post(*self._get(f"post/{rank}")) for rank in present}
        failure, result = self._verdict(posts), None
        if failure is None:
            try:
                result = combine([post.value for post in posts.values()])
            except Exception as error:
                failure = describe(error)
        # Keys are reused, with no counter that an absent rank could leave out of step. The answer can be
        # replaced because whoever has posted again has read the last one.
        for rank in present:
            self._store.delete_key(f"post/{rank}")
        self._put("answer", (failure, result))
        for rank in present[1:]:
            self._store.set(f"ready/{rank}", posts[rank].token)  # type: ignore[arg-type]
        return failure, result

    def _wait_for_posts(self) -> list[int]:
        """The ranks that have posted in time."""
        everyone = list(range(self._size))
        keys = [f"post/{rank}" for rank in everyone]
        quietly = min(self._timeout, _QUIET_SECONDS)
        if self._poll(lambda: self._store.check(keys), quietly):
            return everyone
        # A call that only some ranks make would otherwise look like a hang until the timeout.
        if self._round == 1 and quietly < self._timeout:
            missing = some(self._missing(self._present()), 20)
            log.warning(
                "Still waiting for rank %s to join %s. All ranks must make this call.", missing, self._operation
            )
        if self._poll(lambda: self._store.check(keys), self._timeout - quietly):
            return everyone
        return self._present()

    def _follow(self, post: _Post) -> tuple[Failure | None, Any]:
        mine, ready = f"post/{self._rank}", f"ready/{self._rank}"
        is_first = self._round == 1

        def answered() -> bool:
            # Until rank 0 has come, the store may name a dead job's session. Adding 0 reads without waiting.
            if is_first and self._join(self.root_store.add(_SESSION_KEY, 0)):
                self._put(mine, tuple(post))
            # An answer may be to an earlier post, which this rank gave up on just as rank 0 came.
            return self._store.check([ready]) and self._store.get(ready) == post.token

        if is_first:
            self._session = None
        else:
            self._put(mine, tuple(post))
        if not self._poll(answered, self._timeout + _GRACE_SECONDS):
            absence = self._absence(self._present())
            self._store.delete_key(mine)
            if post.failure is None:
                return ("RankError", absence), None
            kind, message = post.failure
            return (kind, f"{message}\n{absence}"), None
        answer = self._get("answer")
        self._store.delete_key(ready)
        return answer

    def _join(self, session: int) -> bool:
        """Whether that is another session than before."""
        changed = session != self._session
        self._session = session
        self._store = dist.PrefixStore(str(session), self.root_store)
        return changed

    def _verdict(self, posts: dict[int, _Post]) -> Failure | None:
        """The first rank's failure. Or else, what is wrong with who has come."""
        absence = self._absence(list(posts)) if len(posts) < self._size else None
        failures = {rank: post.failure for rank, post in posts.items() if post.failure}
        if failures:
            first = next(iter(failures.values()))
            kind, message = first
            ranks = [rank for rank, failure in failures.items() if failure == first]
            if len(ranks) < self._size:
                message += f"\n(on rank {some(ranks)} of {self._size})"
            return kind, f"{message}\n{absence}" if absence else message
        if absence:
            return "RankError", absence
        here = (self._operation, self._round)
        if strays := [rank for rank, post in posts.items() if (post.operation, post.round) != here]:
            ours, theirs = self._operation, posts[strays[0]].operation
            return "RankError", f"Ranks are out of step: rank 0 is in {ours}, rank {some(strays)} in {theirs}."
        return None

    def _absence(self, present: list[int]) -> str:
        # If all have posted, rank 0 has not answered.
        missing = self._missing(present) or [0]
        return (
            f"Waited {self._timeout:g} s for rank {some(missing, 20)} of {self._size} during {self._operation}. "
            "All ranks must make this call. If they do, that rank has died or needs a longer `timeout`."
        )

    def _present(self) -> list[int]:
        return [rank for rank in range(self._size) if self._store.check([f"post/{rank}"])]

    def _missing(self, present: list[int]) -> list[int]:
        return sorted(set(range(self._size)) - set(present))

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        # The store's own wait would lock its connection against other threads, and logs errors when it ends.
        start = time.monotonic()
        # One server answers all ranks, so they ask less often the more they are and the longer they have waited.
        shortest_pause = max(2e-4, 2e-5 * self._size)
        while not done():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(0.2, max(shortest_pause, waited / 50)))
        return True

    def _put(self, key: str, message: Any) -> None:
        """The key itself is set last, and holds the number of parts and the first one."""
        data = zlib.compress(marshal.dumps(message), 1)
        parts = [data[start : start + _MOST_VALUE_BYTES] for start in range(0, len(data), _MOST_VALUE_BYTES)]
        for number, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}/{number}", part)  # type: ignore[arg-type]
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])  # type: ignore[arg-type]

    def _get(self, key: str) -> Any:
        first = self._store.get(key)
        count = int.from_bytes(first[:4], "little")
        rest = [self._store.get(f"{key}/{number}") for number in range(1, count)]
        return marshal.loads(zlib.decompress(b"".join([first[4:], *rest])))


@functools.cache
def _own_session(process: int) -> int:
    """One number for each process. The argument gives a forked one its own."""
    return secrets.randbits(62)
