"""Messages among ranks, and agreeing on failure.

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
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt import errors
from unified_ckpt.comm import backends
from unified_ckpt.comm.routes import DeviceLinks, Members
from unified_ckpt.errors import CheckpointError, RankError, some
from unified_ckpt.options import DEFAULT_TIMEOUT

_MOST_VALUE_BYTES = 4 << 20  # the store refuses values of 8 MB
_QUIET_SECONDS = 60.0
_GRACE_SECONDS = 3.0  # lets rank 0's verdict on a timeout arrive before the others give up by themselves
Failure = tuple[str, str]  # the name of an error class, and its message
# torchrun's store outlives a restarted job, dead ranks' messages and all. So keys carry a number of rank 0's process.
_SESSION = "session"


class _Post(NamedTuple):
    """What a rank sends to rank 0 in one exchange."""

    # The operation that the rank is in, and the number of the exchange within it.
    doing: str
    round: int
    failure: Failure | None
    value: Any
    # Comes back with the answer, to show which post that answers.
    token: bytes


class RankGroup:
    """All ranks of the job, or this process alone. Messages are plain data: what `marshal` takes."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.timeout = timeout
        self._device = torch.device("cpu")
        self._training_groups: Sequence[dist.ProcessGroup] = ()
        self._own_gloo: Any = None
        # The operation in progress, how many exchanges it has had, and the last error that all ranks raised.
        self._doing = ""
        self._round = 0
        self._agreed: CheckpointError | None = None
        if self.size > 1:
            backends.check_backend()
            self._root: dist.Store = dist.PrefixStore("unified_ckpt", dist.distributed_c10d._get_default_store())
            self._session: int | None = None

    @classmethod
    def on_store(cls, store: dist.Store, rank: int, size: int, timeout: float) -> RankGroup:
        """For processes that share a store but no process group. They can send messages, and no tensors."""
        group = cls(timeout, alone=True)
        group.rank, group.size, group._root, group._session = rank, size, store, None
        return group

    def bind(self, device: torch.device, groups: Sequence[dist.ProcessGroup]) -> None:
        """Say where a model trains and on which process groups, in place of the last one. Sends no message.

        Device tensors travel on these groups alone. A device that cannot be served is refused.
        """
        backends.check_device(device)
        self._device = torch.device("cpu") if device.type == "meta" else device
        self._training_groups = groups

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

    def device_links(self) -> DeviceLinks:
        """The bound groups of all ranks that run on accelerators. All ranks call."""
        if self.size == 1 or set(backends.backends_of().values()) == {"gloo"}:
            return DeviceLinks(self._device, [], {})
        mine: dict[Members, dist.ProcessGroup] = {}
        for group in self._training_groups:
            if group.size() > 1 and backends.runs_on(self._device, group):
                mine.setdefault(tuple(sorted(dist.get_process_group_ranks(group))), group)
        listed = [(members, group.group_name) for members, group in mine.items()]
        lists, list_of_rank = self.distinct(listed)
        # A collective would hang on a group that one of its members has not bound.
        votes = Counter(entry for number in list_of_rank for entry in lists[number])
        agreed = [members for (members, _), count in votes.items() if count == len(members)]
        return DeviceLinks(self._device, agreed, mine)

    def host_group(self) -> Any:
        """A gloo group of all ranks, for CPU tensors. All ranks call, and it is also a barrier."""
        if backends.backends_of().get("cpu") != "gloo":
            return self._private_gloo()
        self.barrier()
        return dist.group.WORLD

    def all_to_all(self, into: torch.Tensor, counts_in: list[int], send: torch.Tensor, counts_out: list[int]) -> None:
        """Move bytes between CPU tensors. The barrier keeps failed and slow ranks out of the collective."""
        if self.size > 1:
            group = self.host_group()
            group.alltoall_base(into[: sum(counts_in)], send[: sum(counts_out)], counts_in, counts_out).wait()

    def warn(self, message: str) -> None:
        if self.rank == 0:
            errors.log.warning("%s", message)

    def _private_gloo(self) -> Any:
        name = self.reduce(self._own_gloo is not None, lambda made: "" if all(made) else secrets.token_hex(8))
        if name:
            # `new_group` would count among the job's own groups, and race with them from a background thread.
            store, timeout = dist.PrefixStore(name, self._root), timedelta(seconds=self.timeout)
            try:
                self._own_gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
            except RuntimeError as error:
                raise RankError(
                    f"Could not connect the ranks over gloo during {self._doing}: {error}\n"
                    "Set GLOO_SOCKET_IFNAME to the network interface on which the nodes reach each other."
                ) from error
        return self._own_gloo

    def _exchange(self, value: Any, combine: Callable[[list[Any]], Any], failure: Failure | None) -> Any:
        self._round += 1
        try:
            post = _Post(self._doing, self._round, failure, value, secrets.token_bytes(8))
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

    def _lead(self, post: _Post, combine: Callable[[list[Any]], Any]) -> tuple[Failure | None, Any]:
        if self._join(_own_session(os.getpid())):
            self._root.set(_SESSION, str(self._session))
        self._put("post/0", tuple(post))
        present = list(range(self.size))
        keys = [f"post/{rank}" for rank in present]
        patience = min(self.timeout, _QUIET_SECONDS)
        if not self._wait(keys, patience):
            # A call that only some ranks make would otherwise look like a hang until the timeout.
            if self._round == 1 and patience < self.timeout:
                missing = some(sorted(set(present) - set(self._present())), 20)
                self.warn(f"Still waiting for rank {missing} to join {self._doing}. All ranks must make this call.")
            if not self._wait(keys, self.timeout - patience):
                present = self._present()
        posts = {rank: _Post(*self._get(f"post/{rank}")) for rank in present}
        failure, result = self._verdict(posts), None
        if failure is None:
            try:
                result = combine([post.value for post in posts.values()])
            except Exception as error:
                failure = _describe(error)
        # Keys are reused, with no counter that an absent rank could leave out of step. The answer can be
        # replaced because whoever has posted again has read the last one.
        for rank in present:
            self._store.delete_key(f"post/{rank}")
        self._put("answer", (failure, result))
        for rank in present[1:]:
            self._store.set(f"ready/{rank}", posts[rank].token)  # type: ignore[arg-type]
        return failure, result

    def _follow(self, post: _Post) -> tuple[Failure | None, Any]:
        mine, ready = f"post/{self.rank}", f"ready/{self.rank}"

        def answered() -> bool:
            if self._round == 1 and self._join(self._root.add(_SESSION, 0)):
                self._put(mine, tuple(post))
            # An answer may be to an earlier post, which this rank gave up on just as rank 0 came.
            return self._store.check([ready]) and self._store.get(ready) == post.token

        if self._round == 1:
            self._session = None
        else:
            self._put(mine, tuple(post))
        if not self._poll(answered, self.timeout + _GRACE_SECONDS):
            kind, message = self._absence(self._present())
            self._store.delete_key(mine)
            if post.failure is not None:
                kind, own_message = post.failure
                message = f"{own_message}\n{message}"
            return (kind, message), None
        answer = self._get("answer")
        self._store.delete_key(ready)
        return answer

    def _verdict(self, posts: dict[int, _Post]) -> Failure | None:
        failures = {rank: post.failure for rank, post in posts.items() if post.failure}
        absence = self._absence(list(posts)) if len(posts) < self.size else None
        if failures:
            kind, message = first = next(iter(failures.values()))
            ranks = [rank for rank, failure in failures.items() if failure == first]
            where = "" if len(ranks) == self.size else f"\n(on rank {some(ranks)} of {self.size})"
            return kind, message + where + (f"\n{absence[1]}" if absence else "")
        strays = [rank for rank, post in posts.items() if (post.doing, post.round) != (self._doing, self._round)]
        if strays and not absence:
            theirs = posts[strays[0]].doing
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
        count = int.from_bytes(first[:4], "little")
        rest = [self._store.get(f"{key}/{number}") for number in range(1, count)]
        return marshal.loads(zlib.decompress(b"".join([first[4:], *rest])))


class BackgroundRankGroup(RankGroup):
    """The same ranks, for a thread that works beside training. It shares no key or process group with it."""

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        if self.size > 1:
            self._root = dist.PrefixStore("background", self._root)

    def device_links(self) -> DeviceLinks:
        return DeviceLinks(self._device, [], {})

    def host_group(self) -> Any:
        return self._private_gloo()


@functools.cache
def _own_session(process: int) -> int:
    return secrets.randbits(62)


def _describe(error: Exception) -> Failure:
    for kind in type(error).__mro__:
        if getattr(errors, kind.__name__, None) is kind:
            return kind.__name__, str(error)
    return "RankError", f"{type(error).__name__}: {error}"
