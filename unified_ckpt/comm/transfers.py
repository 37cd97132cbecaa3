"""Host tensors that travel between the ranks of a gloo group while the caller does something else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch

from unified_ckpt.comm.group import RankGroup

# Bytes, and the rank at the other end. Two ranks list what travels between them in the same order.
Transfers = Sequence[tuple[torch.Tensor, int]]


@contextmanager
def transferring(comm: RankGroup, sends: Transfers, receives: Transfers) -> Iterator[Iterator[object]]:
    """All ranks call. Yields an iterator that steps as each of `receives` arrives.

    All transfers start before the block and end with it, so a rank that fails inside leaves no other waiting.
    """
    group = comm.host_group()  # its barrier keeps failed and slow ranks out
    patience = timedelta(seconds=comm.timeout)
    # gloo does not connect a rank to itself.
    to_itself = (tensor for tensor, rank in sends if rank == comm.rank)
    for place in (tensor for tensor, rank in receives if rank == comm.rank):
        place.copy_(next(to_itself))
    receiving = [None if rank == comm.rank else group.recv([tensor], rank, 0) for tensor, rank in receives]
    sending = [group.send([tensor], rank, 0) for tensor, rank in sends if rank != comm.rank]
    arrivals = (transfer is None or transfer.wait(patience) for transfer in receiving)
    try:
        yield arrivals
    finally:
        for _ in arrivals:
            pass
        for transfer in sending:
            transfer.wait(patience)
