"""The few requests that a store makes of each object service, through that service's fsspec client.

Retries and the search for credentials are the client's own.
"""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import fsspec

from unified_ckpt.errors import OptionError, StorageError

IN_FLIGHT = 16
_SMALL_BYTES = 1 << 20
_MOST_COMPOSED = 32  # Cloud Storage's limit on the sources of one request
# In place of botocore's defaults. The user's AWS_* variables and ~/.aws/config still go over these.
_AWS_DEFAULTS = {
    # The other modes share a budget of retries among all requests, which ours would use up within seconds.
    "retry_mode": "legacy",
    # Each wait is random, up to twice the limit of the one before: two minutes in all, on average.
    "max_attempts": 9,
    # The lookup of the machine's role, which every rank makes at once.
    "metadata_service_num_attempts": 3,
    "metadata_service_timeout": 2,
}


class Service(ABC):
    """One bucket. A missing object is a FileNotFoundError."""

    credentials: str

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._clients = {os.getpid(): self.connect()}

    @property
    def fs(self) -> Any:
        # A client does not survive a fork, as into a data loader's worker.
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self.connect()
        return self._clients[os.getpid()]

    @abstractmethod
    def connect(self) -> Any:
        """A new client: a cached one would hold on to credentials that have since been renewed."""

    @abstractmethod
    def list(self, prefix: str) -> Iterator[tuple[str, int | None]]:
        """The keys and sizes one level under a prefix. Only a missing bucket is a FileNotFoundError."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def get(self, key: str, start: int, stop: int) -> bytes:
        """What an object has of a range, in one request. That is nothing if the range begins past its end."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def begin(self, key: str, note: str) -> str:
        """Start an upload in parts, and return its id. `note` is the key of the object that will record it."""

    @abstractmethod
    def put_part(self, key: str, upload: str, number: int, data: bytes) -> Any: ...

    @abstractmethod
    def complete(self, key: str, upload: str, note: str, parts: Any) -> None: ...

    @abstractmethod
    def drop(self, key: str, upload: str, note: str) -> None:
        """Free whatever parts an upload still has."""

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.bucket}/{key}")

    @abstractmethod
    def version(self, key: str) -> str:
        """What the service tells this object by, from one that replaces it."""

    @abstractmethod
    def delete_version(self, key: str, version: str) -> bool:
        """Delete an object unless another has replaced it. False if the service refuses for that reason."""


def _library(module: str, scheme: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StorageError(f'{scheme}:// URLs need an extra: pip install "unified_ckpt[{scheme}]". {error}.') from None


class S3(Service):
    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role"

    def connect(self) -> Any:
        return self._client("s3", {}, {})

    def _client(self, scheme: str, arguments: dict[str, Any], config: dict[str, Any]) -> Any:
        given = fsspec.config.conf.get(scheme, {})
        config = {"max_pool_connections": IN_FLIGHT, **config, **given.get("config_kwargs", {})}
        # For each setting: its key in the config file, its variable, its default and its type.
        settings = {name: (name, f"AWS_{name.upper()}", value, type(value)) for name, value in _AWS_DEFAULTS.items()}
        arguments = {
            "session_vars": settings,
            **arguments,
            **given,
            "config_kwargs": config,
            "skip_instance_cache": True,
        }
        return _library("s3fs", scheme).S3FileSystem(**arguments)

    def _call(self, request: str, **fields: Any) -> Any:
        # s3fs's own `ls` and `info` cache, and hide a missing bucket; its files upload one part at a time.
        return self.fs.call_s3(request, Bucket=self.bucket, **fields)

    def list(self, prefix: str) -> Iterator[tuple[str, int | None]]:
        next_page: dict[str, str] | None = {}
        while next_page is not None:
            page = self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **next_page)
            yield from ((folder["Prefix"], None) for folder in page.get("CommonPrefixes", []))
            yield from ((file["Key"], file["Size"]) for file in page.get("Contents", []))
            next_page = {"ContinuationToken": page["NextContinuationToken"]} if page.get("IsTruncated") else None

    def size(self, key: str) -> int:
        return self._call("head_object", Key=key)["ContentLength"]

    def get(self, key: str, start: int, stop: int) -> bytes:
        try:
            return self.fs.cat_file(f"{self.bucket}/{key}", start=start, end=stop)
        except OSError as error:
            if error_code(error) != "InvalidRange":
                raise
            return b""

    def put(self, key: str, data: bytes) -> None:
        # botocore makes a stream of `bytes`, and spends a round trip on asking whether it may send a stream.
        self._call("put_object", Key=key, Body=bytearray(data) if len(data) <= _SMALL_BYTES else data)

    def begin(self, key: str, note: str) -> str:
        return self._call("create_multipart_upload", Key=key, Metadata=_stamp(note))["UploadId"]

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> Any:
        answer = self._call("upload_part", Key=key, UploadId=upload, PartNumber=number, Body=data)
        part = {"PartNumber": number, "ETag": answer["ETag"]}
        # An upload that began with an algorithm is completed only with each part's checksum.
        checksum = "Checksum" + self.fs.s3_additional_kwargs.get("ChecksumAlgorithm", "").upper()
        if checksum in answer:
            part[checksum] = answer[checksum]
        return part

    def complete(self, key: str, upload: str, note: str, parts: Any) -> None:
        try:
            self._call("complete_multipart_upload", Key=key, UploadId=upload, MultipartUpload={"Parts": parts})
        except OSError:
            # If only the answer was lost, the client's retry finds the upload gone.
            with suppress(OSError):
                if _stamp(note).items() <= self._call("head_object", Key=key).get("Metadata", {}).items():
                    return
            raise

    def drop(self, key: str, upload: str, note: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", Key=key, UploadId=upload)

    def version(self, key: str) -> str:
        return self._call("head_object", Key=key)["ETag"]

    def delete_version(self, key: str, version: str) -> bool:
        try:
            self._call("delete_object", Key=key, IfMatch=version)
        except OSError as error:
            if error_code(error) in ("PreconditionFailed", "ConditionalRequestConflict"):
                return False
            # Not every server that speaks S3 takes a condition, and retention must work on those too.
            if error_code(error) not in ("NotImplemented", "501"):
                raise
            self.delete(key)
        return True


def error_code(error: Exception) -> str:
    """The service's own word for what went wrong. s3fs keeps it in the cause of an OSError."""
    answer = getattr(error.__cause__, "response", None)
    return answer["Error"].get("Code") if isinstance(answer, dict) else type(error).__name__


def _stamp(note: str) -> dict[str, str]:
    """Metadata by which to know the object that an upload became."""
    return {"unified-upload": note.rpartition("/")[2]}


class Oss(S3):
    """Alibaba's service speaks S3, with the bucket in the host name and without trailing checksums."""

    credentials = "OSS_ACCESS_KEY_ID, OSS_ACCESS_KEY_SECRET and OSS_SESSION_TOKEN"

    def connect(self) -> Any:
        endpoint = os.environ.get("OSS_ENDPOINT", "").strip()
        if not endpoint and "endpoint_url" not in fsspec.config.conf.get("oss", {}):
            raise OptionError("oss:// URLs need OSS_ENDPOINT, such as https://oss-cn-hangzhou.aliyuncs.com.")
        names = {"key": "OSS_ACCESS_KEY_ID", "secret": "OSS_ACCESS_KEY_SECRET", "token": "OSS_SESSION_TOKEN"}
        arguments = {argument: os.environ.get(name) or None for argument, name in names.items()}
        arguments["endpoint_url"] = endpoint if "://" in endpoint else f"https://{endpoint}"
        checksums = dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
        return self._client("oss", arguments, {"s3": {"addressing_style": "virtual"}, **checksums})

    def delete_version(self, key: str, version: str) -> bool:
        self.delete(key)  # its deletes take no condition
        return True


class CloudStorage(Service):
    """Google's service. Parts are objects of their own, named after the upload, and are composed into the file."""

    credentials = "GOOGLE_APPLICATION_CREDENTIALS, gcloud's application default login, or the machine's account"

    def connect(self) -> Any:
        return _library("gcsfs.core", "gs").GCSFileSystem(skip_instance_cache=True, use_listings_cache=False)

    def list(self, prefix: str) -> Iterator[tuple[str, int | None]]:
        # gcsfs's `ls` raises the same for an empty folder as for a missing bucket.
        next_page: dict[str, str] | None = {}
        while next_page is not None:
            page = self.fs.call("GET", "b/{}/o", self.bucket, json_out=True, prefix=prefix, delimiter="/", **next_page)
            yield from ((folder, None) for folder in page.get("prefixes", []))
            yield from ((file["name"], int(file["size"])) for file in page.get("items", []))
            next_page = {"pageToken": page["nextPageToken"]} if page.get("nextPageToken") else None

    def size(self, key: str) -> int:
        return int(self.fs.call("GET", "b/{}/o/{}", self.bucket, key, json_out=True)["size"])

    def get(self, key: str, start: int, stop: int) -> bytes:
        # gcsfs's `cat_file` may cut a range into several requests, which could meet different versions.
        try:
            url = self.fs.url(f"{self.bucket}/{key}")
            return self.fs.call("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"})[1]
        except Exception as error:
            if getattr(error, "code", None) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            return b""

    def put(self, key: str, data: bytes) -> None:
        self.fs.pipe_file(f"{self.bucket}/{key}", data)

    def begin(self, key: str, note: str) -> str:
        return f"{note}.part"

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> Any:
        self.put(f"{upload}{number}", data)
        return f"{upload}{number}"

    def complete(self, key: str, upload: str, note: str, parts: Any) -> None:
        while len(parts) > _MOST_COMPOSED:
            groups = [parts[start : start + _MOST_COMPOSED] for start in range(0, len(parts), _MOST_COMPOSED)]
            parts = [f"{group[0]}-" for group in groups]
            for joined, group in zip(parts, groups):
                self._compose(joined, group, note)
        self._compose(key, parts, note)
        self.drop(key, upload, note)  # a server that only imitates Google's may have kept the parts

    def _compose(self, key: str, parts: Sequence[str], note: str) -> None:
        request = {
            "sourceObjects": [{"name": part} for part in parts],
            "destination": {"metadata": _stamp(note)},
            # Parts that are deleted afterwards would be kept, and billed, for the bucket's soft delete period.
            "deleteSourceObjects": True,
        }
        try:
            self.fs.call("POST", "b/{}/o/{}/compose", self.bucket, key, json=request)
        except FileNotFoundError:
            # If only the answer was lost, the client's retry finds the parts gone.
            found = self.fs.call("GET", "b/{}/o/{}", self.bucket, key, json_out=True)
            if not _stamp(note).items() <= found.get("metadata", {}).items():
                raise

    def drop(self, key: str, upload: str, note: str) -> None:
        with ThreadPoolExecutor(IN_FLIGHT, "unified_ckpt-delete") as pool:
            for _ in pool.map(self.delete, [part for part, _ in self.list(self.begin(key, note))]):
                pass

    def version(self, key: str) -> str:
        return self.fs.call("GET", "b/{}/o/{}", self.bucket, key, json_out=True)["generation"]

    def delete_version(self, key: str, version: str) -> bool:
        try:
            self.fs.call("DELETE", "b/{}/o/{}", self.bucket, key, ifGenerationMatch=version)
        except Exception as error:
            # Newer releases of gcsfs raise FileExistsError for this status.
            if isinstance(error, FileExistsError) or getattr(error, "code", None) == HTTPStatus.PRECONDITION_FAILED:
                return False
            raise
        return True


SERVICES: dict[str, type[Service]] = {"s3": S3, "s3a": S3, "oss": Oss, "gs": CloudStorage, "gcs": CloudStorage}
