"""Talk among ranks, and agreeing on failure.

Small messages go through torch.distributed's key-value store rather than a process group. A wait there can be as
long as a slow disk needs, ends by naming who is missing, and leaves the training group usable.
"""

from __future__ import annotations

import functools
import marshal
import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt import errors
from unified_ckpt.errors import CheckpointError, some
from unified_ckpt.options import DEFAULT_TIMEOUT

_MOST_VALUE_BYTES = 4 << 20  # the store refuses values of 8 MB
_QUIET_SECONDS = 60.0
_GRACE_SECONDS = 3.0  # lets rank 0's verdict on a timeout arrive before the others give up by themselves
Failure = tuple[str, str]  # the name of an error class, and its message
# torchrun's store outlives a restarted job, dead ranks' messages and all. So keys carry a number of rank 0's process.
_SESSION = "session"


class RankGroup:
    """All ranks of the job, or this process alone. Messages are plain data: what `marshal` takes."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.timeout = timeout
        # Where the job trains. A DDP script need not have made that the current device.
        self.job_device: torch.device | None = None
        self._doing = ""
        self._round = 0
        self._agreed: CheckpointError | None = None
        if self.size > 1:
            self._root = dist.PrefixStore("unified_ckpt", dist.distributed_c10d._get_default_store())
            self._session: int | None = None

    @property
    def device(self) -> torch.device:
        """Where tensors must be for the job's own backend."""
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if self.size == 1 or accelerator is None or dist.get_backend() in ("gloo", "mpi"):
            return torch.device("cpu")
        if self.job_device is not None and self.job_device.type == accelerator.type:
            return self.job_device
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    @contextmanager
    def operation(self, doing: str) -> Iterator[None]:
        """Work that all ranks do together. If one raises, the others raise the same at their next message."""
        if self._doing or self.size == 1:
            yield
            return
        self._doing, self._round = doing, 0
        try:
            with self.attempt():
                yield
        finally:
            self._doing = ""
            self._let_others_finish()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Part of an operation that succeeds on all ranks or raises on all, so that all can catch its error."""
        try:
            yield
            self.barrier()
        except Exception as error:
            if error is self._agreed or self.size == 1:
                raise
            try:
                self._exchange(None, list, _describe(error))
            except CheckpointError as agreed:
                raise agreed from error

    def reduce(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 combines every rank's value, and all get the result."""
        return combine([value]) if self.size == 1 else self._exchange(value, combine, None)

    def all_gather(self, value: Any) -> list[Any]:
        return self.reduce(value, list)

    def broadcast(self, value: Any) -> Any:
        return self.reduce(value if self.rank == 0 else None, lambda values: values[0])

    def barrier(self) -> None:
        self.broadcast(None)

    def distinct(self, value: Any) -> tuple[list[Any], list[int]]:
        """The different values in rank order, and which one each rank has. Equal values travel once."""
        if self.size == 1:
            return [value], [0]
        # Version 2 has no back-references, so equal values give equal bytes.
        digests = self.all_gather(xxhash.xxh3_128_digest(marshal.dumps(value, 2)))
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(digests))}
        if len(numbers) == 1:
            return [value], [0] * self.size
        mine = [value] if digests.index(digests[self.rank]) == self.rank else []
        return self.reduce(mine, lambda lists: [v for values in lists for v in values]), [numbers[d] for d in digests]

    def union(self, items: Sequence[Any]) -> list[Any]:
        return list(dict.fromkeys(item for values in self.distinct(list(items))[0] for item in values))

    def all_to_all(self, into: torch.Tensor, counts_in: list[int], send: torch.Tensor, counts_out: list[int]) -> None:
        """Move bytes on the job's own backend. The barrier keeps failed and slow ranks out of the collective."""
        if self.size > 1:
            self.barrier()
            dist.all_to_all_single(into[: sum(counts_in)], send[: sum(counts_out)], counts_in, counts_out)

    def warn(self, message: str) -> None:
        if self.rank == 0:
            errors.log.warning("%s", message)

    def _exchange(self, value: Any, combine: Callable[[list[Any]], Any], failure: Failure | None) -> Any:
        self._round += 1
        try:
            post = (self._doing, self._round, failure, value, secrets.token_bytes(8))
            failure, result = self._lead(post, combine) if self.rank == 0 else self._follow(post)
        except dist.DistError as error:
            failure = ("RankError", f"Lost the job's store during {self._doing}; rank 0 has probably died: {error}")
        if failure is None:
            return result
        self._agreed = getattr(errors, failure[0])(failure[1])
        raise self._agreed

    def _join(self, session: int) -> bool:
        """Whether that is another session than before."""
        changed, self._session = session != self._session, session
        self._store = dist.PrefixStore(str(session), self._root)
        return changed

    def _lead(self, post: Any, combine: Callable[[list[Any]], Any]) -> tuple[Failure | None, Any]:
        if self._join(_own_session(os.getpid())):
            self._root.set(_SESSION, str(self._session))
        self._put("post/0", post)
        present = list(range(self.size))
        keys, patience = [f"post/{rank}" for rank in present], min(self.timeout, _QUIET_SECONDS)
        if not self._wait(keys, patience):
            # A call that only some ranks make would otherwise look like a hang until the timeout.
            if self._round == 1 and patience < self.timeout:
                missing = some(sorted(set(present) - set(self._present())), 20)
                self.warn(f"Still waiting for rank {missing} to join {self._doing}. All ranks must make this call.")
            if not self._wait(keys, self.timeout - patience):
                present = self._present()
        posts = {rank: self._get(f"post/{rank}") for rank in present}
        failure, result = self._verdict(posts), None
        if failure is None:
            try:
                result = combine([post[3] for post in posts.values()])
            except Exception as error:
                failure = _describe(error)
        # Keys are reused, with no counter that an absent rank could leave out of step. The answer can be
        # replaced because whoever has posted again has read the last one.
        for rank in present:
            self._store.delete_key(f"post/{rank}")
        self._put("answer", (failure, result))
        for rank in present[1:]:
            self._store.set(f"ready/{rank}", posts[rank][4])
        return failure, result

    def _follow(self, post: Any) -> tuple[Failure | None, Any]:
        mine, ready = f"post/{self.rank}", f"ready/{self.rank}"

        def answered() -> bool:
            if self._round == 1 and self._join(self._root.add(_SESSION, 0)):
                self._put(mine, post)
            # An answer may be to an earlier post, which this rank gave up on just as rank 0 came.
            return self._store.check([ready]) and self._store.get(ready) == post[4]

        if self._round == 1:
            self._session = None
        else:
            self._put(mine, post)
        if not self._poll(answered, self.timeout + _GRACE_SECONDS):
            kind, message = self._absence(self._present())
            self._store.delete_key(mine)
            return (kind, message) if post[2] is None else (post[2][0], f"{post[2][1]}\n{message}"), None
        answer = self._get("answer")
        self._store.delete_key(ready)
        return answer

    def _verdict(self, posts: dict[int, Any]) -> Failure | None:
        failures = {rank: post[2] for rank, post in posts.items() if post[2]}
        absence = self._absence(list(posts)) if len(posts) < self.size else None
        if failures:
            kind, message = first = next(iter(failures.values()))
            ranks = [rank for rank, failure in failures.items() if failure == first]
            where = "" if len(ranks) == self.size else f"\n(on rank {some(ranks)} of {self.size})"
            return kind, message + where + (f"\n{absence[1]}" if absence else "")
        strays = [rank for rank, post in posts.items() if post[:2] != posts[0][:2]]
        if strays and not absence:
            theirs = posts[strays[0]][0]
            return "RankError", f"Ranks are out of step: rank 0 is in {self._doing}, rank {some(strays)} in {theirs}."
        return absence

    def _absence(self, present: list[int]) -> Failure:
        missing = sorted(set(range(self.size)) - set(present)) or [0]
        return "RankError", (
            f"Waited {self.timeout:g} s for rank {some(missing, 20)} of {self.size} during {self._doing}. "
            "All ranks must make this call. If they do, that rank has died or needs a longer `timeout`."
        )

    def _present(self) -> list[int]:
        return [rank for rank in range(self.size) if self._store.check([f"post/{rank}"])]

    def _let_others_finish(self) -> None:
        # The store may live in rank 0's process, which is free to exit next.
        if self.rank == 0:
            with suppress(dist.DistError):
                keys = [f"ready/{rank}" for rank in range(1, self.size)]
                self._poll(lambda: not any(self._store.check([key]) for key in keys), _GRACE_SECONDS * 3)

    def _wait(self, keys: list[str], seconds: float) -> bool:
        return self._poll(lambda: self._store.check(keys), seconds)

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        # The store's own wait would lock its connection against other threads, and logs errors when it ends.
        start = time.monotonic()
        while not done():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(0.2, max(2e-4, 2e-5 * self.size, waited / 50)))
        return True

    def _put(self, key: str, message: Any) -> None:
        data = zlib.compress(marshal.dumps(message), 1)
        parts = [data[start : start + _MOST_VALUE_BYTES] for start in range(0, len(data), _MOST_VALUE_BYTES)]
        for number, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}/{number}", part)  # type: ignore[arg-type]
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])  # type: ignore[arg-type]

    def _get(self, key: str) -> Any:
        first = self._store.get(key)
        rest = [self._store.get(f"{key}/{number}") for number in range(1, int.from_bytes(first[:4], "little"))]
        return marshal.loads(zlib.decompress(b"".join([first[4:], *rest])))


class BackgroundRankGroup(RankGroup):
    """The same ranks, for a thread that works beside training. It shares no key or process group with it."""

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self._group: Any = None
        if self.size > 1:
            self._root = dist.PrefixStore("background", self._root)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def all_to_all(self, into: torch.Tensor, counts_in: list[int], send: torch.Tensor, counts_out: list[int]) -> None:
        # Only node-local disks need this, so the connections are made here. `new_group` would race with the job's.
        name = self.broadcast(secrets.token_hex(8))
        if self._group is None:
            store, timeout = dist.PrefixStore(name, self._root), timedelta(seconds=self.timeout)
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        self._group.alltoall_base(into[: sum(counts_in)], send[: sum(counts_out)], counts_in, counts_out).wait()


@functools.cache
def _own_session(process: int) -> int:
    return secrets.randbits(62)


def _describe(error: Exception) -> Failure:
    if getattr(errors, type(error).__name__, None) is type(error):
        return type(error).__name__, str(error)
    return "RankError", f"{type(error).__name__}: {error}"
