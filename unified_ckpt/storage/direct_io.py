"""Reads and writes that go past the page cache."""

import ctypes
import errno
import fcntl
import os
from contextlib import suppress

import numpy as np

SECTOR = 4096
_LEAST_DIRECT_READ = 1 << 20


def set_direct(descriptor: int, on: bool) -> bool:
    """Bypass the page cache, whose growth costs more than the disk does and evicts the training data."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0) if on else 0)
    except OSError:
        return False
    return True


def _is_cold(descriptor: int, offset: int) -> bool:
    """Whether the byte is known not to be cached. Network mounts cannot tell, and keep their read-ahead."""
    try:
        os.preadv(descriptor, [bytearray(1)], offset, getattr(os, "RWF_NOWAIT", 0))
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def read_direct(descriptor: int, offset: int, buffer: memoryview) -> tuple[int, int]:
    """Fill the middle of the buffer past the page cache, where that pays. Returns the range that was filled."""
    if len(buffer) < _LEAST_DIRECT_READ or not hasattr(os, "posix_fadvise"):
        return 0, 0
    # Without this, the look into the cache and the two ends would each start a read-ahead.
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    if not (_is_cold(descriptor, offset + len(buffer) // 2) and set_direct(descriptor, True)):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
        return 0, 0
    # The file and the memory both need whole sectors, so the bytes land a little off and are then moved.
    address = np.frombuffer(buffer, np.uint8).ctypes.data
    start, landing, count = -offset % SECTOR, -address % SECTOR, 0
    size = (len(buffer) - max(start, landing)) // SECTOR * SECTOR
    with suppress(OSError):  # the ordinary read that follows reports what is wrong
        count = os.preadv(descriptor, [buffer[landing : landing + size]], offset + start)
    set_direct(descriptor, False)
    ctypes.memmove(address + start, address + landing, count)
    return start, start + count
