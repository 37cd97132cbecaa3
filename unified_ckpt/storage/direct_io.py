"""Reads and writes that go past the page cache, and the aligned buffers that they need."""

import ctypes
import errno
import fcntl
import mmap
import os
from collections import deque
from contextlib import suppress

import numpy as np

SECTOR = 4096
BUFFER_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20
_LEAST_DIRECT_READ = 256 << 10
_MOST_DIRECT_READ = 4 << 20
# Called through libc, since conda's builds of Python give `os.preadv` no flags.
_preadv2 = getattr(ctypes.CDLL(None, use_errno=True), "preadv2", None)
_RWF_NOWAIT = 8
# What one file needs is kept for the next: touching new memory can take longer than the disk does to fill it.
_idle: deque[np.ndarray] = deque(maxlen=4)


def borrow_buffer(nbytes: int = BUFFER_BYTES) -> np.ndarray:
    """Memory that starts at a sector. It may hold anything."""
    if nbytes < BUFFER_BYTES:
        return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
    with suppress(IndexError):
        return _idle.pop()
    mapping = mmap.mmap(-1, BUFFER_BYTES + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    # A request to the disk holds only so many scattered pages, so huge ones make it several times larger.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:BUFFER_BYTES]


def give_back(buffer: np.ndarray) -> None:
    """No read or write of it may still be under way."""
    if len(buffer) == BUFFER_BYTES:
        _idle.append(buffer)


def set_direct(descriptor: int, on: bool) -> bool:
    """Bypass the page cache, whose growth costs more than the disk does and evicts the training data."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0) if on else 0)
    except OSError:
        return False
    return True


def _is_cold(descriptor: int, offset: int) -> bool:
    """Whether the byte is known not to be cached. Network mounts cannot tell, and keep their read-ahead."""
    if _preadv2 is None:
        return False
    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    count = _preadv2(descriptor, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT)
    return count < 0 and ctypes.get_errno() == errno.EAGAIN


def read_direct(descriptor: int, offset: int, buffer: memoryview) -> int:
    """Fill the buffer past the page cache, where that pays. Returns how many bytes of its start were filled."""
    if len(buffer) < _LEAST_DIRECT_READ or not hasattr(os, "posix_fadvise"):
        return 0
    # Without this, the look into the cache would start a read-ahead.
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    done = 0
    if _is_cold(descriptor, offset + len(buffer) // 2) and set_direct(descriptor, True):
        done = _read_sectors(descriptor, offset, np.frombuffer(buffer, np.uint8))
        set_direct(descriptor, False)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
    return done


def _read_sectors(descriptor: int, offset: int, into: np.ndarray) -> int:
    """The file and the memory both need whole sectors, so the bytes land in a buffer with a little around them."""
    landing, done = borrow_buffer(), 0
    with suppress(OSError):  # the ordinary read that follows reports what is wrong
        while done < len(into):
            start = (offset + done) % SECTOR
            stop = min(start + len(into) - done, _MOST_DIRECT_READ)
            if os.preadv(descriptor, [landing[: stop + -stop % SECTOR].data], offset + done - start) < stop:
                break
            into[done : done + stop - start] = landing[start:stop]
            done += stop - start
    give_back(landing)
    return done
