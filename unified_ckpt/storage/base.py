"""What every store offers."""

from __future__ import annotations

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import xxhash

from unified_ckpt.errors import CorruptCheckpointError, OptionError, StorageError

Bytes = bytes | bytearray | memoryview


class StoragePermissionError(StorageError, PermissionError):
    """The user has no right to this place. That is usual for the folder above the one that they named."""


def check_name(name: str, what: str) -> str:
    """Refuse a relative path that could leave its folder or be read as another."""
    parts = name.split("/")
    if any(part in ("", ".", "..") or part != part.strip() for part in parts) or "\\" in name or not name.isprintable():
        raise OptionError(f"The {what} {name!r} is not a plain name inside the folder.")
    return name


def unpublished_name(name: str) -> str:
    """A name for a file that is on its way to becoming `name`."""
    return f".{xxhash.xxh32_hexdigest(name.encode())}{secrets.token_hex(4)}.unified-tmp"


def is_unpublished(entry: str, name: str | None = None) -> bool:
    """Whether a folder's entry is on its way to becoming `name`, or any file."""
    ours = re.fullmatch(r"\.[0-9a-f]{16}\.unified-tmp", entry) is not None
    return ours and (name is None or entry[:9] == unpublished_name(name)[:9])


class Unpublished(ABC):
    """A file on its way. Its name shows nothing new until `publish`."""

    @abstractmethod
    def publish(self) -> None:
        """Put the finished file under its name, atomically and durably."""

    @abstractmethod
    def abort(self) -> None:
        """Drop the file unless it is published. Never raises."""


class Sink(Unpublished):
    """A file that this process writes."""

    @abstractmethod
    def write(self, data: Bytes) -> None:
        """Append. The caller may reuse `data` at once."""

    @abstractmethod
    def finish(self) -> None:
        """Send or sync the bytes, so that `publish` has little left to do."""

    def finish_beside(self, work: Callable[[], None]) -> None:
        """`finish`, and call `work` in this thread. A sink that only waits for a disk does both at once."""
        self.finish()
        work()


class SharedFile(Unpublished):
    """A file that other processes write with `Store.write_range`, and that this one publishes."""

    # What the writers need in order to find it.
    token: str

    @abstractmethod
    def finish(self, receipts: Sequence[Any]) -> None:
        """Take what `write_range` returned for each range, in the file's order."""


class Store(ABC):
    """One folder. Names are relative to it, and are never patterns."""

    # The path or URL.
    location: str
    # How many reads are worth having in flight.
    readers: int

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def anchored(self) -> Store:
        """The same folder, whatever the working directory is later."""
        return self

    @abstractmethod
    def child(self, name: str) -> Store: ...

    @abstractmethod
    def parent(self) -> tuple[Store, str]:
        """The folder above, and this one's name in it."""

    @abstractmethod
    def identity(self) -> str:
        """Equal on two ranks only if they see the same files."""

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """The size of each file, and None for each folder. Empty if this folder does not exist."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill the buffer. A missing or short file is a CorruptCheckpointError."""

    def read_once(self, name: str, offset: int, buffer: memoryview) -> None:
        """The same, for bytes that are not worth keeping in a cache."""
        self.read_into(name, offset, buffer)

    @abstractmethod
    def create(self, name: str, most_bytes: int) -> Sink:
        """Begin a file of up to `most_bytes`, and the folders above it."""

    @abstractmethod
    def range_unit(self, size: int) -> int | None:
        """A file of this size may be cut among writers at multiples of this. None if it must have one writer."""

    @abstractmethod
    def share(self, name: str, size: int) -> SharedFile:
        """Begin a file of just `size` bytes, in a folder that exists."""

    @abstractmethod
    def write_range(self, name: str, size: int, token: str, start: int, chunks: Iterable[Bytes]) -> Any:
        """Durably write bytes of a shared file, from `start` on. Returns plain data for its `finish`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Durably delete a file, if it is there."""

    def move(self, name: str, new_name: str) -> bool:
        """Durably rename a small file, and return whether it was there.

        On a disk, only one of two processes that move the same file succeeds. In an object store both may.
        """
        data = self.read(name, 1 << 20)
        if data is not None:
            self.write(new_name, data)
            self.remove(name)
        return data is not None

    @abstractmethod
    def tidy(self, only: str | None = None) -> None:
        """Drop what dead writers left here, or `only` those of one file, and then the folder if it is empty."""

    def is_link(self) -> bool:
        return False

    def check_writable(self) -> None:
        """Raise a StorageError unless a save could be committed here. The folder need not exist, and is not made."""
        # A save needs the listing too. And some servers would answer the write by making a misspelt bucket.
        self.entries()
        name = unpublished_name("probe")
        self.write(name, b"")
        self.remove(name)

    def read(self, name: str, most_bytes: int) -> bytes | None:
        """A whole small file, or None if there is none. Of a file that is being replaced, the old or the new."""
        size = self.size(name)
        if size is None:
            return None
        # The size may be stale, or that of a file that has been replaced since. It only spares a large read.
        if size <= most_bytes:
            data = self.read_start(name, most_bytes + 1)
            size = len(data or b"")
        if size > most_bytes:
            raise CorruptCheckpointError(f"{self.path(name)} has {size:,} bytes; the limit is {most_bytes:,}.")
        return data

    @abstractmethod
    def read_start(self, name: str, most_bytes: int) -> bytes | None:
        """The first bytes of one version of a file, up to its end. None if there is no such file."""

    @contextmanager
    def writing(self, name: str, most_bytes: int, meanwhile: Callable[[], None] | None = None) -> Iterator[Sink]:
        """A file that is published if the block succeeds, and dropped if not. `meanwhile` runs while it is synced."""
        sink = self.create(name, most_bytes)
        try:
            yield sink
            if meanwhile:
                sink.finish_beside(meanwhile)
            else:
                sink.finish()
            sink.publish()
        finally:
            sink.abort()

    def stage(self, name: str, data: Bytes, cleanup: ExitStack) -> Sink:
        """A finished file, which is dropped when `cleanup` ends unless it has been published."""
        sink = self.create(name, len(data))
        cleanup.callback(sink.abort)
        sink.write(data)
        sink.finish()
        return sink

    def write(self, name: str, data: Bytes) -> None:
        with self.writing(name, len(data)) as sink:
            sink.write(data)
