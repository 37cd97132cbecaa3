"""A call that rank 0 makes, and that the other ranks may or may not make too. Rank 0 never waits for an absent one."""

from __future__ import annotations

import marshal
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from unified_ckpt import errors
from unified_ckpt.comm.messages import describe
from unified_ckpt.errors import RankError

_POLL_SECONDS = 0.005


def collectives_so_far() -> int | None:
    """Equal on all ranks at the same point of their program. None if the backend does not count."""
    group: Any = dist.distributed_c10d._get_default_group()
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


class OpenCall:
    """The ranks' calls belong together if they are the n-th since the same collective of training."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        root = dist.distributed_c10d._get_default_store()
        point = f"unified_ckpt/open_calls/{collectives_so_far()}"
        number = root.add(f"{point}/calls_of/{dist.get_rank()}", 1)
        self._store: Any = dist.PrefixStore(f"{point}/{number}", root)

    def post(self, stage: str, value: Any = None, error: Exception | None = None) -> None:
        """On rank 0."""
        self._store.set(stage, marshal.dumps((value, describe(error) if error else None)))

    def wait_for_those_inside(self) -> None:
        """On rank 0, so that it does not end the job, or replace the save, under a rank that is known to be here."""
        self._poll(lambda: self._store.add("inside", 0) == 0, "Some rank did not finish")

    def enter(self) -> None:
        self._store.add("inside", 1)

    def leave(self) -> None:
        self._store.add("inside", -1)

    def receive(self, stage: str) -> Any:
        """What rank 0 posts, or its error."""
        self._poll(lambda: self._store.check([stage]), "Rank 0 did not finish")
        value, failure = marshal.loads(self._store.get(stage))
        if failure:
            raise getattr(errors, failure[0])(failure[1])
        return value

    def _poll(self, is_over: Callable[[], bool], otherwise: str) -> None:
        # A wait in the store would hold its one connection, which a background save shares with training.
        deadline = time.monotonic() + self._timeout
        while not is_over():
            if time.monotonic() > deadline:
                raise RankError(f"{otherwise} {self._name} within {self._timeout:g} s.")
            time.sleep(_POLL_SECONDS)
