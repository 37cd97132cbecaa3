"""The ranks of a job as a checkpoint sees them: what they agree on, how they fail together, and what links them."""

from __future__ import annotations

import marshal
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from unified_ckpt import errors
from unified_ckpt.comm import backends, roll_call
from unified_ckpt.comm.messages import Combine, Failure, Messenger, describe
from unified_ckpt.comm.routes import DeviceLinks, Members, plan_hops
from unified_ckpt.errors import CheckpointError, RankError, some
from unified_ckpt.options import DEFAULT_TIMEOUT


@dataclass(eq=False)
class _Deferred:
    """A value that waits to travel with the next exchange."""

    value: Any
    combine: Combine
    result: Any = None


class RankGroup:
    """All ranks of the job, or this process alone. All ranks make the same calls, inside an `operation`:

        with comm.operation("save"):
            sizes = comm.all_gather(size)

    Values are plain data, which `marshal` takes. They travel through the job's store, not its process groups.
    """

    _STORE_PREFIX = "unified_ckpt"

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.timeout = timeout
        # See `bind`.
        self._device = torch.device("cpu")
        self._training_groups: dict[dist.ProcessGroup, None] = {}
        # For CPU tensors, where the job's own backend cannot move them.
        self._own_gloo: Any = None
        # The operation in progress, and the last error that all ranks raised.
        self._operation = ""
        self._agreed_error: CheckpointError | None = None
        self._deferred: list[_Deferred] = []
        # False if this rank gave up on its last exchange, which rank 0 may have carried out all the same.
        self.is_certain = True
        if self.size > 1:
            backends.check_backend()
            roll_call.confirm(timeout)
            store = dist.PrefixStore(self._STORE_PREFIX, dist.distributed_c10d._get_default_store())
            self._messenger = Messenger(store, self.rank, self.size, timeout)

    @classmethod
    def on_store(cls, store: dist.Store, rank: int, size: int, timeout: float) -> RankGroup:
        """For processes that share a store but no process group. They can send values, and no tensors."""
        group = cls(timeout, alone=True)
        group.rank, group.size = rank, size
        group._messenger = Messenger(store, rank, size, timeout)
        return group

    def bind(self, device: torch.device, groups: Sequence[dist.ProcessGroup]) -> None:
        """Say where the next model is and on which process groups it trains. Sends no message.

        Device tensors travel only on the groups of the models bound so far. A device that cannot be served is refused.
        """
        backends.check_device(device)
        self._device = torch.device("cpu") if device.type == "meta" else device
        self._training_groups |= dict.fromkeys(groups)

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Work that all ranks do together. If one raises, the others raise the same at their next message.

        Messages about an absent rank give the name. An operation inside another is just a part of it.
        """
        if self._operation or self.size == 1:
            yield
            return
        self._operation = name
        self._messenger.begin(name)
        try:
            with self.attempt():
                yield
        finally:
            self._operation, self._deferred = "", []
            self._messenger.end()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Part of an operation that succeeds on all ranks or raises on all, so that all can catch its error."""
        with self.failing_together():
            yield
            self.barrier()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An `attempt` that ends with an exchange of its own, after which nothing in it can fail."""
        try:
            yield
        except Exception as error:
            if error is self._agreed_error or self.size == 1:
                raise
            self._deferred = []
            try:
                self._exchange(None, list, describe(error))
            except CheckpointError as agreed:
                raise agreed from error

    def reduce(self, value: Any, combine: Combine) -> Any:
        """Rank 0 combines every rank's value, and all get the result."""
        if self.size == 1:
            return combine([value])
        batch, self._deferred = [*self._deferred, _Deferred(value, combine)], []

        def combine_each(posts: list[list[Any]]) -> list[Any]:
            results = []
            for number, item in enumerate(batch, 1):
                # What was deferred first is checked first, since it may say why the ranks have parted.
                if strays := [rank for rank, post in enumerate(posts) if (number == len(post)) != (item is batch[-1])]:
                    raise RankError(f"Ranks are out of step: rank {some(strays)} and rank 0 in {self._operation}.")
                results.append(item.combine([post[number - 1] for post in posts]))
            return results

        for item, result in zip(batch, self._exchange([item.value for item in batch], combine_each, None)):
            item.result = result
        return batch[-1].result

    def defer(self, value: Any, combine: Combine) -> Callable[[], Any]:
        """A `reduce` that travels with the next exchange, which raises what `combine` does.

        Returns a function that gives the result. It makes that exchange if there has been none.
        """
        item = _Deferred(value, combine)
        if self.size == 1:
            item.result = combine([value])
        else:
            self._deferred.append(item)

        def result() -> Any:
            if item in self._deferred:
                self.barrier()
            return item.result

        return result

    def confirm(self, value: Any, holds: Combine) -> bool:
        """Whether something holds of all ranks' values, as it does as a rule."""
        return self.reduce(value, holds)

    @property
    def unguessed(self) -> RankGroup:
        """For an exchange whose result changes from one save to the next. See `comm.guessing`."""
        return self

    def all_gather(self, value: Any) -> list[Any]:
        return self.reduce(value, list)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.reduce(value if self.rank == 0 else None, lambda values: values[0])

    def barrier(self) -> None:
        self.broadcast(None)

    def distinct(self, value: Any) -> tuple[list[Any], list[int]]:
        """The different values in rank order, and which one each rank has. Equal values travel once."""
        numbers = self.kinds(value)
        if not any(numbers):
            return [value], numbers
        is_first_holder = numbers.index(numbers[self.rank]) == self.rank
        return self.reduce([value] if is_first_holder else [], _concatenate), numbers

    def kinds(self, value: Any) -> list[int]:
        """A number for each rank, which is equal where their values are. The values do not travel."""
        if self.size == 1:
            return [0]
        # Version 2 has no back-references, so equal values give equal bytes.
        return self.reduce(xxhash.xxh3_128_digest(marshal.dumps(value, 2)), numbered)

    def union(self, items: Sequence[Any]) -> list[Any]:
        """Every rank's items, each once, in rank order."""
        lists, _ = self.distinct(list(items))
        return list(dict.fromkeys(_concatenate(lists)))

    def warn(self, message: str) -> None:
        """Log once for the whole job."""
        if self.rank == 0:
            errors.log.warning("%s", message)

    def device_links(self) -> DeviceLinks:
        """The bound groups of all ranks that run on accelerators."""
        if self.size == 1 or set(backends.backends_of().values()) == {"gloo"}:
            return DeviceLinks(self._device, [], {})
        mine: dict[Members, dist.ProcessGroup] = {}
        # The world comes last, and below it is dropped if it is not needed. For a model with no wrapper, such as an
        # average of the weights beside an engine, it is only a guess.
        for group in sorted(self._training_groups, key=lambda group: group is dist.group.WORLD):
            if group.size() > 1 and backends.runs_on(self._device, group):
                mine.setdefault(tuple(sorted(dist.get_process_group_ranks(group))), group)
        lists, list_of_rank = self.distinct([(members, group.group_name) for members, group in mine.items()])
        # A collective would hang on a group that one of its members has not bound.
        votes = Counter(entry for number in list_of_rank for entry in lists[number])
        agreed = [members for (members, _), count in votes.items() if count == len(members)]
        subgroups = [members for members in agreed if len(members) < self.size]
        subgroups_link_all = plan_hops(subgroups, 0, range(self.size)) is not None
        return DeviceLinks(self._device, subgroups if subgroups_link_all else agreed, mine)

    def host_group(self) -> Any:
        """A gloo group of all ranks, for CPU tensors. This is also a barrier."""
        if backends.backends_of().get("cpu") != "gloo":
            return self._private_gloo()
        self.barrier()
        return dist.group.WORLD

    def all_to_all(self, into: torch.Tensor, counts_in: list[int], send: torch.Tensor, counts_out: list[int]) -> None:
        """Move bytes between CPU tensors. The counts are by rank."""
        if self.size > 1:
            group = self.host_group()  # its barrier keeps failed and slow ranks out of the collective
            group.alltoall_base(into[: sum(counts_in)], send[: sum(counts_out)], counts_in, counts_out).wait()

    def _private_gloo(self) -> Any:
        new_name = self.reduce(self._own_gloo is not None, lambda made: None if all(made) else secrets.token_hex(8))
        if new_name is not None:
            # `new_group` would count among the job's own groups, and race with them from a background thread.
            store = dist.PrefixStore(new_name, self._messenger.store)
            try:
                self._own_gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=self.timeout))
            except RuntimeError as error:
                raise RankError(
                    f"Could not connect the ranks over gloo during {self._operation}: {error}\n"
                    "Set GLOO_SOCKET_IFNAME to the network interface on which the nodes reach each other."
                ) from error
        return self._own_gloo

    def _exchange(self, value: Any, combine: Combine, failure: Failure | None) -> Any:
        failure, result, self.is_certain = self._messenger.exchange(value, combine, failure)
        if failure is None:
            return result
        class_name, message = failure
        self._agreed_error = getattr(errors, class_name)(message)
        raise self._agreed_error


class BackgroundRankGroup(RankGroup):
    """The same ranks, for a thread that works beside training. It shares no key or process group with it."""

    def __init__(self, timeout: float, lane: str, *, alone: bool = False) -> None:
        """Threads that work at the same time need different lanes."""
        self._STORE_PREFIX = f"unified_ckpt/background/{lane}"
        super().__init__(timeout, alone=alone)

    def device_links(self) -> DeviceLinks:
        return DeviceLinks(self._device, [], {})

    def host_group(self) -> Any:
        return self._private_gloo()


def numbered(values: list[Any]) -> list[int]:
    """Which of the different values each is, counted in the order of their first appearance."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _concatenate(lists: list[list[Any]]) -> list[Any]:
    return [item for items in lists for item in items]
