"""Folders in an object store."""

from __future__ import annotations

import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, OptionError, StorageError
from unified_ckpt.storage.base import (
    Bytes,
    SharedFile,
    Sink,
    StoragePermissionError,
    Store,
    Unpublished,
    check_name,
    is_unpublished,
    unpublished_name,
)
from unified_ckpt.storage.services import IN_FLIGHT, SERVICES, Service, error_code

# S3 and OSS take up to 10,000 parts of up to 5 GiB. All but the last must have 5 MiB on S3 and 100 KB on OSS.
# The client copies each part in flight, so larger ones would take a save beyond 256 MiB.
PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARTS_IN_FLIGHT = 8
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[\w-]+=[^\s\"']*")


def open_remote(scheme: str, rest: str) -> RemoteStore:
    # The URL is not repeated in these errors: what is wrong with it may be a secret.
    if scheme not in SERVICES:
        raise OptionError(f"{scheme}:// URLs are not supported. Use s3://, gs://, oss:// or a mounted folder.")
    bucket, _, prefix = rest.partition("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or re.search(r"\?[\w-]+=", prefix):
        raise OptionError(
            f"Expected {scheme}://BUCKET/FOLDER, with no credentials, port or query. "
            f"Credentials come from {SERVICES[scheme].credentials}."
        )
    prefix = "/".join(part for part in prefix.split("/") if part not in ("", "."))
    return RemoteStore(scheme, SERVICES[scheme](bucket), prefix and check_name(prefix, "folder"))


class RemoteStore(Store):
    readers = IN_FLIGHT

    def __init__(self, scheme: str, service: Service, folder: str) -> None:
        self._scheme, self.service, self._folder = scheme, service, folder
        self.location = f"{scheme}://{service.bucket}/{folder}".rstrip("/")

    def key(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder else name

    def child(self, name: str) -> RemoteStore:
        return RemoteStore(self._scheme, self.service, self.key(name))

    def parent(self) -> tuple[RemoteStore, str]:
        folder, _, name = self._folder.rpartition("/")
        return RemoteStore(self._scheme, self.service, folder), name

    def identity(self) -> str:
        return self.location

    def entries(self) -> dict[str, int | None]:
        prefix = self.key("")
        with self.explained("list", ""):
            found = {key[len(prefix) :].rstrip("/"): size for key, size in self.service.list(prefix)}
        found.pop("", None)  # consoles mark a folder with an empty object
        return found

    def size(self, name: str) -> int | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            try:
                return self.service.size(self.key(name))
            except PermissionError:
                # S3 may answer 403 for a missing object, if the right to list is limited to a prefix.
                if any(key == self.key(name) for key, _ in self.service.list(self.key(name))):
                    raise
        return None

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        with self.explained("read", name):
            try:
                data = self.service.get(self.key(name), offset, offset + len(buffer))
            except FileNotFoundError:
                raise CorruptCheckpointError(f"{self.path(name)} is missing.") from None
        if len(data) != len(buffer):
            raise CorruptCheckpointError(
                f"{self.path(name)} is truncated: it ends before byte {offset + len(buffer):,}."
            )
        buffer[:] = data

    def read_start(self, name: str, most_bytes: int) -> bytes | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            return self.service.get(self.key(name), 0, most_bytes)
        return None

    def create(self, name: str, most_bytes: int) -> Sink:
        folder, _, name = name.rpartition("/")
        return _Upload(self.child(folder) if folder else self, name, most_bytes)

    def range_unit(self, size: int) -> int:
        return _part_bytes(size)

    def share(self, name: str, size: int) -> SharedFile:
        return _SharedUpload(self, name)

    def write_range(self, name: str, size: int, token: str, start: int, chunks: Iterable[Bytes]) -> Any:
        with closing(_Parts(self, name, size, lambda: token, start)) as parts:
            for chunk in chunks:
                parts.write(chunk)
            return parts.flush()

    def remove(self, name: str) -> None:
        with self.explained("delete", name):
            self.service.delete(self.key(name))

    def version(self, name: str) -> str | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            return self.service.version(self.key(name))
        return None

    def remove_version(self, name: str, version: str) -> bool:
        """Delete an object unless it has been replaced since `version` was asked. Returns whether it is gone."""
        with self.explained("delete", name), suppress(FileNotFoundError):
            if self.service.delete_version(self.key(name), version):
                return True
        # If only the answer was lost, the client's retry is refused as well.
        return self.size(name) is None

    def tidy(self, only: str | None = None) -> None:
        for note in self.entries():
            if is_unpublished(note, only):
                name, _, upload = (self.read(note, 4096) or b"").decode(errors="replace").partition("\n")
                if upload:
                    with self.explained("abort the upload of", name):
                        self.service.drop(self.key(name), upload, self.key(note))
                self.remove(note)

    @contextmanager
    def explained(self, doing: str, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            code = error_code(error)
            kind, advice = StorageError, ""
            if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
                advice = f" Create the bucket {self.service.bucket!r}, or check its name and the endpoint."
            elif isinstance(error, PermissionError) or re.search("Credential|Token|Forbidden|401", f"{code} {error}"):
                advice = f" Check the credentials and their rights. They come from {self.service.credentials}."
            if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # s3fs's way, and gcsfs's
                kind = StoragePermissionError
            cause = _URL_SECRETS.sub("", f"{code}: {error}").rstrip(".")
            # Not chained: a client's traceback can hold signed URLs.
            raise kind(f"Cannot {doing} {self.path(name)}: {cause}.{advice}") from None


def _part_bytes(size: int) -> int:
    return max(PART_BYTES, -(-size // _MOST_PARTS))


class _Parts:
    """Bytes of one upload, sent in parts, several at a time.

    Args:
        store, name, size: The file, and the most bytes that it will have in all.
        upload: Gives the upload's id. It is not called before there is a part to send.
        start: Where in the file these bytes begin.
    """

    def __init__(self, store: RemoteStore, name: str, size: int, upload: Callable[[], str], start: int = 0) -> None:
        self._store, self._name, self._upload = store, name, upload
        self._part_bytes = _part_bytes(size)
        self._numbers = itertools.count(start // self._part_bytes + 1)
        # What has not yet filled a part. Unlike a bytearray, it becomes `bytes` without a copy.
        self.held = io.BytesIO()
        self._pending: deque[Future[Any]] = deque()
        self._receipts: list[Any] = []
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "unified_ckpt-upload")

    def write(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            count = self.held.write(rest[: self._part_bytes - self.held.tell()])
            rest = rest[count:]
            if self.held.tell() == self._part_bytes:
                self._send(leaving=_PARTS_IN_FLIGHT - 1)

    def flush(self) -> list[Any]:
        """Send the rest, and return what the service answered for each part."""
        self._send(leaving=0)
        return self._receipts

    def close(self) -> None:
        # Waits, because a part that lands after an abort would be kept and billed.
        self._pool.shutdown(cancel_futures=True)
        self.held = io.BytesIO()

    def _send(self, leaving: int) -> None:
        with self._store.explained("write", self._name):
            if self.held.tell():
                part = (self._store.key(self._name), self._upload(), next(self._numbers), self.held.getvalue())
                self._pending.append(self._pool.submit(self._store.service.put_part, *part))
                self.held = io.BytesIO()
            while len(self._pending) > leaving:
                self._receipts.append(self._pending.popleft().result())


class _Multipart(Unpublished):
    """No listing shows an unfinished upload, so a small object notes it for `tidy`, in case this process dies."""

    def __init__(self, store: RemoteStore, name: str) -> None:
        self._store, self._service, self._name, self._key = store, store.service, name, store.key(name)
        self._note = store.key(unpublished_name(name))
        self._upload: str | None = None
        self._receipts: list[Any] = []

    def _begun(self) -> str:
        if self._upload is None:
            self._upload = self._service.begin(self._key, self._note)
            self._service.put(self._note, f"{self._name}\n{self._upload}".encode())
        return self._upload

    def publish(self) -> None:
        with self._store.explained("write", self._name):
            self._service.complete(self._key, self._begun(), self._note, self._receipts)
        self._upload = None
        with suppress(Exception):
            self._service.delete(self._note)

    def abort(self) -> None:
        if self._upload is not None:
            upload, self._upload = self._upload, None
            with suppress(Exception):
                self._service.drop(self._key, upload, self._note)
                self._service.delete(self._note)


class _Upload(_Multipart, Sink):
    """A file of less than a part is one request. A larger one goes up in parts."""

    def __init__(self, store: RemoteStore, name: str, most_bytes: int) -> None:
        super().__init__(store, name)
        self._parts = _Parts(store, name, most_bytes, self._begun)

    def write(self, data: Bytes) -> None:
        self._parts.write(data)

    def finish(self) -> None:
        if self._upload is not None:
            self._receipts = self._parts.flush()

    def publish(self) -> None:
        if self._upload is not None:
            return super().publish()
        with self._store.explained("write", self._name):
            self._service.put(self._key, self._parts.held.getvalue())

    def abort(self) -> None:
        self._parts.close()
        super().abort()


class _SharedUpload(_Multipart, SharedFile):
    def __init__(self, store: RemoteStore, name: str) -> None:
        super().__init__(store, name)
        with store.explained("write", name):
            self.token = self._begun()

    def finish(self, receipts: Sequence[Any]) -> None:
        self._receipts = [part for parts in receipts for part in parts]
