"""Files on tmpfs whose memory is used again. New pages cost several times as much as the copy into them.

A process keeps each large file that it writes mapped, and gives it a second name: a hard link beside the run's marker.
Once retention has deleted the first name, the link count proves that no checkpoint has the file, and a later save
writes over it. So nothing that a manifest points at ever changes, and deleting a second name is always safe.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import re
import secrets
import threading
import weakref
from contextlib import suppress

import numpy as np

from unified_ckpt.storage.base import Bytes, Sink, unpublished_name
from unified_ckpt.storage.local import LocalStore, explained

# A dot would hide it from `rm run/*`.
_SPARE_PREFIX = "_unified_spare-"
_LEAST_BYTES = 8 << 20  # a smaller file is as quick to write afresh


class _MappedFile:
    """An open file that this process has made, and its memory."""

    def __init__(self, name: str, path: str, spare_path: str) -> None:
        # What it is called in a save, and its second name.
        self.name, self.spare_path = name, spare_path
        self.memory = np.empty(0, np.uint8)
        self._mapping = self.memory
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        # Without a second name, the file is just not used again.
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # tells other processes that its owner is alive
            os.link(path, spare_path)

    def resize(self, size: int) -> None:
        grows = size > len(self._mapping)
        # The small state grows a little from save to save, which should not need a new mapping.
        capacity = size + size // 256
        os.ftruncate(self._descriptor, capacity if grows else size)
        # Touching a page that a full mount cannot give would kill the process with SIGBUS.
        if os.fstat(self._descriptor).st_blocks * 512 < size:
            os.posix_fallocate(self._descriptor, 0, size)
        if grows:
            mapping = mmap.mmap(self._descriptor, capacity, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
            self._mapping = np.frombuffer(mapping, np.uint8)
            os.ftruncate(self._descriptor, size)
        self.memory = self._mapping[:size]

    def is_at(self, path: str) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.lstat(path), os.fstat(self._descriptor))
        return False

    def is_expired(self) -> bool:
        """Whether its second name is its only one."""
        return os.fstat(self._descriptor).st_nlink == 1 and self.is_at(self.spare_path)


class SpareFiles:
    """The mapped files of a process. Any thread may use it."""

    def __init__(self) -> None:
        self._files: list[_MappedFile] = []
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._start_afresh)

    def take(self, folder: str, name: str, path: str) -> _MappedFile:
        """A file at the new `path`: an expired one that was called `name` in a save of this folder, or a new one."""
        with self._lock:
            self._drop([file for file in self._files if not file.is_at(file.spare_path)])
            expired = [file for file in self._in(folder) if file.name == name and file.is_expired()]
            self._drop(expired[1:])
            for file in expired[:1]:
                with suppress(OSError):
                    os.link(file.spare_path, path)
                    return file
            remove_abandoned_spares(folder)
            self._files.append(_MappedFile(name, path, os.path.join(folder, _SPARE_PREFIX + secrets.token_hex(8))))
            return self._files[-1]

    def at(self, path: str) -> _MappedFile | None:
        with self._lock:
            return next((file for file in self._files if file.is_at(path)), None)

    def discard(self, file: _MappedFile) -> None:
        with self._lock:
            self._drop([file] if file in self._files else [])

    def release(self, folder: str | None = None) -> None:
        """Give back the memory of expired saves, in one folder or in all."""
        with self._lock:
            self._drop(self._in(os.path.realpath(folder)) if folder else list(self._files))

    def _in(self, folder: str) -> list[_MappedFile]:
        return [file for file in self._files if os.path.dirname(file.spare_path) == folder]

    def _drop(self, files: list[_MappedFile]) -> None:
        for file in files:
            self._files.remove(file)
            with suppress(OSError):
                os.unlink(file.spare_path)

    def _start_afresh(self) -> None:
        # A child, such as a DataLoader worker, must neither write these files nor keep their memory taken.
        self._files, self._lock = [], threading.Lock()


def abandoned_spares(folder: str) -> dict[str, int]:
    """The second names that killed processes have left, by path, each with the bytes that deleting it would free."""
    found = {}
    for name in sorted(LocalStore(folder).entries()):
        if name.startswith(_SPARE_PREFIX):
            with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(file.fileno())
                found[file.name] = status.st_size if status.st_nlink == 1 else 0
    return found


def remove_abandoned_spares(folder: str) -> None:
    for path in abandoned_spares(folder):
        with suppress(OSError):
            os.unlink(path)


def map_to_read(path: str, size: int) -> np.ndarray | None:
    """The memory of any file on tmpfs, or None unless it has at least this size."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), np.uint8)
    return None


class MemoryStore(LocalStore):
    """A folder on tmpfs, for a save of a run whose older saves expire.

    Args:
        location: The folder.
        spares: The process's mapped files.
        spare_folder: Where those have their second names.
        reusable: The names of the files that may be written over once they are deleted. Their size must be given
            exactly. A file that other programs map, such as a model's weights, must not be among them.
    """

    def __init__(self, location: str, spares: SpareFiles, spare_folder: str, reusable: re.Pattern[str]) -> None:
        super().__init__(location)
        self._spares, self._spare_folder, self._reusable = spares, os.path.realpath(spare_folder), reusable

    def child(self, name: str) -> MemoryStore:
        return MemoryStore(self.path(name), self._spares, self._spare_folder, self._reusable)

    def create(self, name: str, most_bytes: int) -> Sink:
        if most_bytes < _LEAST_BYTES or not self._reusable.fullmatch(name):
            return super().create(name, most_bytes)
        temporary = self.path(unpublished_name(name))
        with explained("write", self.path(name)):
            os.makedirs(self.location, exist_ok=True)
            file = self._spares.take(self._spare_folder, name, temporary)
            sink = MappedSink(self._spares, file, temporary, self.path(name))
            try:
                file.resize(most_bytes)
            except BaseException:
                sink.abort()
                raise
        return sink

    def mapped(self, name: str) -> np.ndarray | None:
        """The memory of a file that this process has written."""
        file = self._spares.at(self.path(name))
        return None if file is None else file.memory


class MappedSink(Sink):
    """Copies straight into the file's memory."""

    def __init__(self, spares: SpareFiles, file: _MappedFile, temporary: str, path: str) -> None:
        self._spares, self._file, self._temporary, self._path = spares, file, temporary, path
        self._written = 0
        self._published = False

    def append(self, nbytes: int) -> np.ndarray:
        """The file's next bytes, for the caller to fill."""
        start, self._written = self._written, self._written + nbytes
        return self._file.memory[start : self._written]

    def write(self, data: Bytes) -> None:
        self.append(len(data))[:] = np.frombuffer(data, np.uint8)

    def finish(self) -> None:
        assert self._written == len(self._file.memory), "the rest would be an older save's bytes"

    def publish(self) -> None:
        with explained("write", self._path):
            os.replace(self._temporary, self._path)
        self._published = True

    def abort(self) -> None:
        if not self._published:
            with suppress(OSError):
                os.unlink(self._temporary)
            self._spares.discard(self._file)
