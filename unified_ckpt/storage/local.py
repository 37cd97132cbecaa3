"""Folders on a mounted file system."""

from __future__ import annotations

import errno
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from unified_ckpt.storage.base import (
    Bytes,
    SharedFile,
    Sink,
    StoragePermissionError,
    Store,
    is_unpublished,
    unpublished_name,
)
from unified_ckpt.storage.direct_io import BUFFER_BYTES, SECTOR, borrow_buffer, give_back, read_direct, set_direct

_WRITES_IN_FLIGHT = 3
_TRIES = 5  # of a step that another process can undo, by replacing the file or removing the folder
# File systems that take a file's blocks in any order. Mounted buckets refuse that, or start the upload again.
_RANDOM_WRITE_FILE_SYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs"}
    | {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "panfs"}
)


@contextmanager
def explained(doing: str, path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        kind = StoragePermissionError if isinstance(error, PermissionError) else StorageError
        raise kind(f"Cannot {doing} {path}: {error.strerror or error}.") from error


def sync_folder(path: str) -> None:
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _make_folders(path: str) -> None:
    if path and not os.path.isdir(path):
        parent = os.path.dirname(path.rstrip("/"))
        _make_folders(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


def _file_system(folder: str) -> str:
    """The type of the mount that holds a folder, such as "ext4" or "fuse.rclone"."""
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((types[str(above)] for above in (path, *path.parents) if str(above) in types), "")


def _replace(path: str, new_path: str, folder: str) -> None:
    """Rename a file. `folder` is what the user knows the place as."""
    try:
        os.replace(path, new_path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EEXIST, errno.EXDEV):
            raise
        raise StorageError(
            f"Cannot save in {folder}: a save is committed by renaming a file, and the rename was refused "
            f"({error.strerror}). If this is a mounted bucket, such as Mountpoint for S3, give its URL instead: "
            "s3://BUCKET/FOLDER, or with Trainer the option remote_dir."
        ) from error


@contextmanager
def _opened(path: str) -> Iterator[FileIO]:
    with explained("read", path):
        try:
            file = FileIO(os.open(path, os.O_RDONLY))
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{path} is missing.") from None
        file.name = path
        with file:
            yield file


def _read_all(file: FileIO, offset: int, buffer: memoryview) -> None:
    done = 0
    while done < len(buffer):
        count = os.preadv(file.fileno(), [buffer[done:]], offset + done)
        if not count:
            raise CorruptCheckpointError(f"{file.name} is truncated: it ends before byte {offset + done + 1:,}.")
        done += count


def _read_start(path: str, most_bytes: int) -> bytes:
    data = bytearray()
    with FileIO(os.open(path, os.O_RDONLY)) as file:
        while chunk := file.read(min(most_bytes - len(data), 1 << 20)):
            data += chunk
    return bytes(data)


def _probe(folder: Path, location: str) -> None:
    """Do what a commit does: rename one file over another."""
    files = [folder / unpublished_name("probe") for _ in range(2)]
    try:
        for file in files:
            file.write_bytes(b"probe")
        _replace(str(files[0]), str(files[1]), location)
    finally:
        for file in files:
            with suppress(OSError):
                file.unlink()


class LocalStore(Store):
    readers = 4

    def __init__(self, location: str) -> None:
        self.location = location

    def child(self, name: str) -> LocalStore:
        return LocalStore(self.path(name))

    def anchored(self) -> LocalStore:
        return LocalStore(str(Path(self.location).absolute()))

    def parent(self) -> tuple[LocalStore, str]:
        path = Path(self.location).absolute()  # not `abspath`, which takes `link/..` for the link's own folder
        path = path.resolve() if path.name == ".." else path
        return LocalStore(str(path.parent)), path.name

    def identity(self) -> str:
        marks: list[object] = [socket.gethostname(), os.path.realpath(self.location)]
        # Machines made from one image can share a host name and inodes; containers can mount other disks at one path.
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
            marks.append(file.read())
        with suppress(OSError):
            status = os.stat(self.location)
            marks += [status.st_dev, status.st_ino]
        return repr(marks)

    def entries(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with explained("list", self.location), suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(self.location)):
                try:
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
                except FileNotFoundError:
                    pass
                except OSError:
                    if not entry.is_symlink():
                        raise
                    found[entry.name] = None  # it counts as a folder that cannot be read, and spoils no other
        return found

    def size(self, name: str) -> int | None:
        path = self.path(name)
        with explained("read", path), suppress(FileNotFoundError, NotADirectoryError):
            size = os.stat(path).st_size
            return size if os.path.isfile(path) else None
        return None

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        with _opened(self.path(name)) as file:
            _read_all(file, offset, buffer)

    def read_once(self, name: str, offset: int, buffer: memoryview) -> None:
        with _opened(self.path(name)) as file:
            done = read_direct(file.fileno(), offset, buffer)
            _read_all(file, offset + done, buffer[done:])

    def read_start(self, name: str, most_bytes: int) -> bytes | None:
        with explained("read", self.path(name)):
            for tries_left in reversed(range(_TRIES)):
                try:
                    return _read_start(self.path(name), most_bytes)
                except FileNotFoundError:
                    break
                except OSError as error:
                    # NFS does not keep a replaced file for those who have it open on other machines.
                    if error.errno != errno.ESTALE or not tries_left:
                        raise
        return None

    def check_writable(self) -> None:
        # The nearest folder that exists is on the same mount. Making ours, and removing it, could pull it from
        # under another node.
        path = Path(self.location).absolute()
        with explained("write in", self.location):
            for _ in range(_TRIES):
                with suppress(FileNotFoundError):  # another process has tidied the folder
                    _probe(next(above for above in (path, *path.parents) if above.exists()), self.location)
                    return

    def create(self, name: str, most_bytes: int) -> Sink:
        return _LocalSink(self.path(name), most_bytes)

    def range_unit(self, size: int) -> int | None:
        return BUFFER_BYTES if _file_system(self.location) in _RANDOM_WRITE_FILE_SYSTEMS else None

    def share(self, name: str, size: int) -> SharedFile:
        return _LocalSharedFile(self, name, size)

    def write_range(self, name: str, size: int, token: str, start: int, chunks: Iterable[Bytes]) -> None:
        sink = _LocalSink(self.path(name), size, shared_as=token, start=start)
        with ExitStack() as on_failure:
            on_failure.callback(sink.abort)
            for chunk in chunks:
                sink.write(chunk)
            sink.finish()
            on_failure.pop_all()

    def remove(self, name: str) -> None:
        path = self.path(name)
        with explained("delete", path), suppress(FileNotFoundError):
            os.unlink(path)
            sync_folder(os.path.dirname(path))

    def move(self, name: str, new_name: str) -> bool:
        with explained("rename", self.path(name)):
            try:
                _replace(self.path(name), self.path(new_name), self.location)
            except FileNotFoundError:
                return False
            sync_folder(self.location)
        return True

    def tidy(self, only: str | None = None) -> None:
        for name in self.entries():
            if is_unpublished(name, only):
                self.remove(name)
        with suppress(OSError):
            os.rmdir(self.location)

    def is_link(self) -> bool:
        return os.path.islink(self.location)

    def in_memory(self) -> bool:
        return _file_system(self.location) == "tmpfs"


class _LocalSharedFile(SharedFile):
    """Its first writer makes it. A mounted bucket would not let them open a file that exists."""

    def __init__(self, store: LocalStore, name: str, size: int) -> None:
        self._store, self._name, self._size, self.token = store, name, size, unpublished_name(name)

    def finish(self, receipts: Sequence[Any]) -> None:
        if self._store.size(self.token) != self._size:
            raise StorageError(f"Cannot write {self._store.path(self._name)}: not all of its ranges have arrived.")

    def publish(self) -> None:
        if not self._store.move(self.token, self._name):
            raise StorageError(f"{self._store.path(self._name)} vanished during the save.")

    def abort(self) -> None:
        with suppress(CheckpointError):
            self._store.remove(self.token)


class _LocalSink(Sink):
    """Copies into a few aligned buffers, which threads write while the next one fills.

    On a file system that is not known to take writes in any order, one thread writes them in turn.
    """

    def __init__(self, path: str, most_bytes: int, shared_as: str = "", start: int = 0) -> None:
        self._path = path
        self._temporary = os.path.join(os.path.dirname(path), shared_as or unpublished_name(os.path.basename(path)))
        self._capacity = min(BUFFER_BYTES, most_bytes + SECTOR - most_bytes % SECTOR)
        self._buffer = borrow_buffer(self._capacity)
        self._held, self._written = 0, start
        self._pending: deque[tuple[Future[None], np.ndarray]] = deque()
        with explained("write", path):
            _make_folders(os.path.dirname(path))
            any_order = most_bytes >= BUFFER_BYTES and _file_system(os.path.dirname(path)) in _RANDOM_WRITE_FILE_SYSTEMS
            self._descriptor = os.open(
                self._temporary, os.O_WRONLY | os.O_CREAT | (0 if shared_as else os.O_EXCL), 0o666
            )
        self._open = True
        self._pool = ThreadPoolExecutor(_WRITES_IN_FLIGHT if any_order else 1, "unified_ckpt-write")
        # The kernel cuts a direct write to FUSE into requests that may overtake each other.
        self._direct = any_order and set_direct(self._descriptor, True)

    def write(self, data: Bytes) -> None:
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            count = min(len(rest), self._capacity - self._held)
            self._buffer[self._held : self._held + count] = rest[:count]
            self._held += count
            rest = rest[count:]
            if self._held == self._capacity:
                self._pending.append((self._pool.submit(self._store, self._buffer, self._written), self._buffer))
                self._written += self._held
                self._held = 0
                is_ahead = len(self._pending) > _WRITES_IN_FLIGHT
                self._buffer = self._reclaim() if is_ahead else borrow_buffer(self._capacity)

    def finish(self) -> None:
        self._write_rest()
        with explained("write", self._path):
            os.fsync(self._descriptor)
            self._close()

    def finish_beside(self, work: Callable[[], None]) -> None:
        self._write_rest()
        synced = self._pool.submit(os.fsync, self._descriptor)
        work()
        with explained("write", self._path):
            synced.result()
            self._close()

    def publish(self) -> None:
        with explained("write", self._path):
            _replace(self._temporary, self._path, os.path.dirname(self._path))
            sync_folder(os.path.dirname(self._path))

    def abort(self) -> None:
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            os.unlink(self._temporary)

    def _write_rest(self) -> None:
        while self._pending:
            give_back(self._reclaim())
        if self._direct:
            set_direct(self._descriptor, False)  # the tail is not whole sectors
        self._store(self._buffer[: self._held], self._written)
        give_back(self._buffer)

    def _reclaim(self) -> np.ndarray:
        future, buffer = self._pending.popleft()
        future.result()
        return buffer

    def _store(self, buffer: np.ndarray, offset: int) -> None:
        with explained("write", self._path):
            done, retried = 0, False
            while done < len(buffer):
                try:
                    done += os.pwrite(self._descriptor, buffer[done:].data, offset + done)
                except OSError as error:
                    # Some mounts accept the flag and then refuse the writes.
                    if error.errno != errno.EINVAL or retried or not set_direct(self._descriptor, False):
                        raise
                    retried = True

    def _close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()
        self._buffer = self._buffer[:0].copy()
        if self._open:
            self._open = False
            os.close(self._descriptor)
