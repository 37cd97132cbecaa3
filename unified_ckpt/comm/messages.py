"""Small messages among all ranks, through torch.distributed's key-value store.

Unlike a wait in a process group, a wait here can be as long as a slow disk needs, ends by naming who is missing, and
leaves the training group usable. In one exchange, every rank posts a message and rank 0 answers them all. No rank's
number of requests grows with the job, since rank 0 reads and writes all ranks' keys at once.

    meeting     the number M of the exchange that is open. Rank 0 raises it as it answers.
    M/post/R    rank R's message
    answer      rank 0's last answer
    ready/R     the token of rank R's post that was last answered
    M/left      how many ranks have read the last answer of an operation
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
# torchrun's store outlives a restarted job, dead ranks' messages and all. So a meeting's number begins with one of
# rank 0's process, and only these last bits count.
_COUNTER_BITS = 24
_MEETING = "meeting"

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


class Answer(NamedTuple):
    """How an exchange ended."""

    failure: Failure | None
    result: Any = None
    # False if this rank gave up, or missed the answer. Rank 0 may then have combined the values all the same.
    is_certain: bool = True


class Messenger:
    """One rank's side of the exchanges. Messages are plain data: what `marshal` takes."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.store = store
        self._rank, self._size, self._timeout = rank, size, timeout
        self._meeting = 0
        self._operation = ""
        self._round = 0
        # The last meeting that was answered, and on rank 0, how many others were in it.
        self._answered: int | None = None
        self._readers = 0

    def begin(self, operation: str) -> None:
        self._operation, self._round, self._answered = operation, 0, None

    def end(self) -> None:
        """The store may live in rank 0's process, which is free to exit next. So it lets the others read first."""
        self._operation = ""
        if self._answered is None:
            return
        left = f"{self._answered}/left"
        with suppress(dist.DistError):
            if self._rank == 0:
                self._poll(lambda: self.store.add(left, 0) >= self._readers, _GRACE_SECONDS * 3)
                self.store.delete_key(left)
            else:
                self.store.add(left, 1)

    def exchange(self, value: Any, combine: Combine, failure: Failure | None) -> Answer:
        """Post a value or a failure. The answer is some rank's failure or, if there is none, the combined values."""
        self._round += 1
        post = _Post(self._operation, self._round, failure, value, secrets.token_bytes(8))
        try:
            if self._round == 1:
                self._meeting = self._open_meeting()
            return self._lead(post, combine) if self._rank == 0 else self._follow(post)
        except dist.DistError as error:
            message = f"Lost the job's store during {self._operation}; rank 0 has probably died: {error}"
            return Answer(("RankError", message), is_certain=False)

    def _open_meeting(self) -> int:
        # Adding 0 reads without waiting.
        meeting, session = self.store.add(_MEETING, 0), _own_session(os.getpid())
        if self._rank == 0 and meeting >> _COUNTER_BITS != session:
            meeting = session << _COUNTER_BITS
            self.store.set(_MEETING, str(meeting))
        return meeting

    def _lead(self, post: _Post, combine: Combine) -> Answer:
        # It only shows the others who is here.
        self.store.set(self._post_key(0), "")
        others = self._wait_for_posts()[1:]
        messages = self._get({self._post_key(rank): f"post/{rank}" for rank in others})
        posts = {0: post} | {rank: _Post(*message) for rank, message in zip(others, messages)}
        failure, result = self._verdict(posts), None
        if failure is None:
            try:
                result = combine([post.value for post in posts.values()])
            except Exception as error:
                failure = describe(error)
        # The answer can be replaced because whoever has posted again has read the last one.
        self._put("answer", "answer", (self._meeting, failure, result))
        self.store.delete_key(self._post_key(0))
        self._answered, self._readers = self._meeting, len(others)
        self._meeting += 1
        values: list[Any] = [*(posts[rank].token for rank in others), str(self._meeting)]
        self.store.multi_set([*(f"ready/{rank}" for rank in others), _MEETING], values)  # type: ignore[attr-defined]
        return Answer(failure, result)

    def _wait_for_posts(self) -> list[int]:
        """The ranks that have posted in time."""
        everyone = list(range(self._size))
        keys = [self._post_key(rank) for rank in everyone]
        quietly = min(self._timeout, _QUIET_SECONDS)
        if self._poll(lambda: self.store.check(keys), quietly):
            return everyone
        # A call that only some ranks make would otherwise look like a hang until the timeout.
        if self._round == 1 and quietly < self._timeout:
            missing = some(self._missing(self._present()), 20)
            log.warning(
                "Still waiting for rank %s to join %s. All ranks must make this call.", missing, self._operation
            )
        if self._poll(lambda: self.store.check(keys), self._timeout - quietly):
            return everyone
        return self._present()

    def _follow(self, post: _Post) -> Answer:
        ready, parts = f"ready/{self._rank}", f"post/{self._rank}"
        posted_in = self._meeting

        def answered() -> bool:
            nonlocal posted_in
            self._meeting = self.store.add(_MEETING, 0)
            if self._meeting == posted_in:
                return False
            self.store.delete_key(self._post_key(self._rank, posted_in))
            # An answer may be to an earlier post, which this rank gave up on just as rank 0 came.
            if self.store.check([ready]) and self.store.get(ready) == post.token:
                return True
            # The meeting was a dead job's, or has ended without this rank.
            posted_in = self._meeting
            self._put(self._post_key(self._rank), parts, tuple(post))
            return False

        self._put(self._post_key(self._rank), parts, tuple(post))
        if not self._poll(answered, self._timeout + _GRACE_SECONDS):
            return self._give_up(post)
        ((self._answered, failure, result),) = self._get({"answer": "answer"})
        # A later answer says that rank 0 has meanwhile given up on this rank.
        return Answer(failure, result, is_certain=self._answered == posted_in)

    def _give_up(self, post: _Post) -> Answer:
        absence = self._absence(self._present())
        self.store.delete_key(self._post_key(self._rank))
        self._answered = None
        if post.failure is None:
            return Answer(("RankError", absence), is_certain=False)
        kind, message = post.failure
        return Answer((kind, f"{message}\n{absence}"), is_certain=False)

    def _post_key(self, rank: int, meeting: int | None = None) -> str:
        return f"{self._meeting if meeting is None else meeting}/post/{rank}"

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
        return [rank for rank in range(self._size) if self.store.check([self._post_key(rank)])]

    def _missing(self, present: list[int]) -> list[int]:
        return sorted(set(range(self._size)) - set(present))

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        # The store's own wait would lock its connection against other threads, and logs errors when it ends.
        start = time.monotonic()
        # One server answers all ranks, so they ask less often the more they are and the longer they have waited.
        shortest_pause, longest_pause = max(2e-4, 2e-5 * self._size), max(0.2, 1e-3 * self._size)
        share_of_wait = min(max(1 / 50, self._size / 4096), 1 / 6)
        while not done():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(longest_pause, max(shortest_pause, waited * share_of_wait)))
        return True

    def _put(self, key: str, prefix: str, message: Any) -> None:
        """The key is set last, and holds the number of parts and the first one. Any others go under `prefix`."""
        data = zlib.compress(marshal.dumps(message), 1)
        parts = [data[start : start + _MOST_VALUE_BYTES] for start in range(0, len(data), _MOST_VALUE_BYTES)]
        for number, part in enumerate(parts[1:], 1):
            self.store.set(f"{prefix}/{number}", part)  # type: ignore[arg-type]
        self.store.set(key, len(parts).to_bytes(4, "little") + parts[0])  # type: ignore[arg-type]

    def _get(self, prefixes: dict[str, str]) -> list[Any]:
        """The messages under these keys, each of which was put with that prefix."""
        messages = []
        for prefix, first in zip(prefixes.values(), self.store.multi_get(list(prefixes)) if prefixes else ()):
            count = int.from_bytes(first[:4], "little")
            rest = [self.store.get(f"{prefix}/{number}") for number in range(1, count)]
            messages.append(marshal.loads(zlib.decompress(b"".join([first[4:], *rest]))))
        return messages


@functools.cache
def _own_session(process: int) -> int:
    """One number for each process. The argument gives a forked one its own."""
    return 1 + secrets.randbits(62 - _COUNTER_BITS)
