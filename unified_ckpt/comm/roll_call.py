"""Whether all ranks were started with the same `UNIFIED_CHECKPOINT`.

A rank without the variable runs none of our code, so it cannot be asked. Instead, each rank that has the variable says
so in the job's store as soon as it has joined the job. Before a rank first waits for the others, it counts them.
"""

from __future__ import annotations

import time

import torch.distributed as dist

from unified_ckpt import variable
from unified_ckpt.comm import backends
from unified_ckpt.errors import RankError, some

# Seconds to wait for a rank that has certainly joined the job, and for one that may still be starting.
WAIT_IF_JOINED = 30.0
WAIT_IF_STARTING = 600.0
_POLL_SECONDS = 0.05

# What this rank has announced, until it has seen that all ranks agree.
_unconfirmed: str | None = None


def announce(value: str) -> None:
    """Called right after `init_process_group`. It waits for nobody, since the program may never save or load."""
    global _unconfirmed
    if dist.get_world_size() == 1 or backends.refused_backend():
        return
    _unconfirmed = variable.normalized(value)
    store = _store()
    store.set(f"rank/{dist.get_rank()}", _unconfirmed)
    # Counters keep the check at a few requests for each rank, however many ranks there are.
    store.add(f"ranks_with/{_unconfirmed}", 1)
    store.add("ranks", 1)


def confirm(timeout: float) -> None:
    """Raise if some rank has another value or none. The other ranks need not call."""
    global _unconfirmed
    if _unconfirmed is None:
        return
    store, size = _store(), dist.get_world_size()
    deadline = time.monotonic() + min(timeout, WAIT_IF_JOINED if _all_have_joined() else WAIT_IF_STARTING)
    while store.add("ranks", 0) < size and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if store.add(f"ranks_with/{_unconfirmed}", 0) < size:
        raise RankError(_disagreement(store, size))
    _unconfirmed = None


def _store() -> dist.Store:
    return dist.PrefixStore("unified_ckpt/roll_call", dist.distributed_c10d._get_default_store())


def _all_have_joined() -> bool:
    """Gloo connects the ranks in `init_process_group`. NCCL does so only if it was given a device."""
    return (
        "gloo" in backends.backends_of().values()
        or dist.distributed_c10d._get_default_group().bound_device_id is not None
    )


def _disagreement(store: dist.Store, size: int) -> str:
    ranks_by_state: dict[str, list[int]] = {}
    for rank in range(size):
        key = f"rank/{rank}"
        state = f"set to {store.get(key).decode()}" if store.check([key]) else "off or not set"
        ranks_by_state.setdefault(state, []).append(rank)
    found = "; ".join(f"{state} on rank {some(ranks)}" for state, ranks in ranks_by_state.items())
    return (
        f"The ranks disagree about {variable.NAME}: it is {found}. "
        "Give it the same value on every node, and check that unified_ckpt is installed on each."
    )
