"""The CRC-32 of a range of bytes, from pieces that are read in any order and by several threads."""

from __future__ import annotations

import threading

from zlib_ng.zlib_ng import crc32, crc32_combine

_ALL_ONES = 0xFFFFFFFF


class RunningCrc:
    """A CRC is linear, so each piece changes that of `size` zeros by a term of its own.

    Bytes that are never added count as zeros, which is what padding holds.
    """

    def __init__(self, size: int) -> None:
        self._size, self._added, self._crc = size, 0, _of_zeros(size)
        self._lock = threading.Lock()

    def add(self, offset: int, data: memoryview) -> None:
        following = max(self._size - offset - len(data), 0)
        term = crc32_combine(crc32(data) ^ _of_zeros(len(data)), 0, following)
        with self._lock:
            self._crc ^= term
            self._added += len(data)

    def proves(self, crc: int) -> bool:
        """Whether the pieces are right. If not, they may only have left out data, or have overlapped."""
        return self._crc == crc and self._added <= self._size


def _of_zeros(count: int) -> int:
    return crc32_combine(_ALL_ONES, 0, count) ^ _ALL_ONES
