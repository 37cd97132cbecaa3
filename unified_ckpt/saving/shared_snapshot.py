"""One snapshot for several writers, each of which goes at its own pace and may fail without the others."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from itertools import count, islice

import torch

from unified_ckpt.format.rank_file import Entries
from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.saving.snapshot import LiveTensors, Snapshot


class SharedSnapshot(Snapshot):
    """It holds the whole state until the last writer has called `close`. Each writer gets its `own_entries`."""

    def __init__(self, now: LiveTensors, later: LiveTensors, pool: StagingPool) -> None:
        super().__init__(now, later, sys.maxsize, pool)
        self._writers = 0
        # The chunks that some writer has read, and after them the error that stopped the copying, if one did.
        self._read: list[memoryview | Exception] = []
        self._lock = threading.Lock()

    def own_entries(self) -> Entries:
        self._writers += 1
        chunks = self._from_the_start()
        return [
            (name, entry._replace(chunks=islice(chunks, math.ceil(entry.nbytes / CHUNK_BYTES))))
            for name, entry in self.entries
        ]

    def close(self) -> None:
        with self._lock:
            self._writers -= 1
            if not self._writers:
                self._read.clear()
                super().close()

    def _reuse(self, memory: torch.Tensor) -> None:
        """Another writer has yet to read it."""

    def _from_the_start(self) -> Iterator[memoryview]:
        for number in count():
            with self._lock:
                if number == len(self._read):
                    try:
                        self._read.append(next(self._chunks))
                    except Exception as error:
                        self._read.append(error)
            if isinstance(chunk := self._read[number], Exception):
                raise chunk
            yield chunk
