"""The floors of `benchmarks.recovery`: the same bytes, moved with no format, no plan and no commit."""

import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import xxhash

PIECE = 4 << 20


def state_of(engine):
    """This rank's masters and moments under ZeRO-2, as bytes."""
    masters = engine.optimizer.single_partition_of_fp32_groups
    moments = [engine.basic_optimizer.state[master][name] for master in masters for name in ("exp_avg", "exp_avg_sq")]
    return [tensor.detach().view(torch.uint8) for tensor in (*masters, *moments)]


class Bare:
    """A file in memory that is mapped and touched, and as large as the rank's state."""

    def __init__(self, engine, folder):
        self._engine, self._file = engine, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        size = sum(map(len, state_of(engine)))
        self._file.truncate(size)
        self._mapped = torch.frombuffer(mmap.mmap(self._file.fileno(), size), dtype=torch.uint8).zero_()

    def copy(self):
        state = state_of(self._engine)
        for place, tensor in zip(self._mapped.split(list(map(len, state))), state):
            place.view(torch.float32).copy_(tensor.view(torch.float32))

    def read(self):
        """As a new process would, which has no mapping of the file. The state stays the same after a `copy`."""
        for offset, piece in self._pieces():
            os.preadv(self._file.fileno(), [piece.numpy()], offset)
            xxhash.xxh3_64_digest(piece.numpy())

    def read_and_transfer(self, into):
        """Rank 0 reads its own state, and meanwhile sends as many bytes to rank 1. Those go to the tensor `into`."""
        if dist.get_rank() == 0:
            with ThreadPoolExecutor(1) as thread:
                sending = thread.submit(self._send)
                self.read()
                sending.result()
            return
        for piece in into.split(PIECE):
            dist.recv(piece, 0)
            xxhash.xxh3_64_digest(piece.numpy())

    def touched_buffer(self):
        return torch.zeros_like(self._mapped)

    def _send(self):
        for piece in torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8).split(PIECE):
            dist.send(piece, 1)

    def _pieces(self):
        offset = 0
        for tensor in state_of(self._engine):
            for piece in tensor.split(PIECE):
                yield offset, piece
                offset += len(piece)
