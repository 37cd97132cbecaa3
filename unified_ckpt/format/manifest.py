"""The manifest: the JSON file whose arrival commits a save."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import xxhash
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from unified_ckpt.errors import CorruptCheckpointError, FormatVersionError, UnsupportedError
from unified_ckpt.format.safetensors import MOST_HEADER_BYTES
from unified_ckpt.format.tensor_table import Column, Count, Record, TensorTable, first_fault, within_limits
from unified_ckpt.storage import Store, check_name

MANIFEST = "unified_manifest.json"
LATEST = "latest"
# The newest that this release reads. A save has the oldest version that can hold it.
VERSION = 2
DATA_FOLDER = re.compile(r"unified-([0-9a-f]{24})")
RANK_FILE = re.compile(r"rank-\d{5,}\.safetensors")

MOST_BYTES = 256 << 20
MOST_RANKS = 250_000
MOST_BOXES = 8_000_000
MOST_VALUES = 50_000_000
MOST_RECORDS = 3_000_000

_OPENING = re.compile(rb'\{"digest":"([0-9a-f]{16})","format":"unified_ckpt","version":(\d{1,9}),')
_BLANK = "0" * 16
# The key of `job` that lists the derived files with a `range_size`. Under `derived`, older releases would refuse them.
_IN_RANGES = "derived_in_ranges"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
FileName = Annotated[str, AfterValidator(lambda name: check_name(name, "file name"))]
SaveId = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
Parsed = TypeVar("Parsed", "Summary", "Manifest")


def new_save_id(after: str = "") -> str:
    """Ids sort by time, even on a machine whose clock is behind the one that made `after`."""
    return f"{max(time.time_ns(), int(after[:16] or '0', 16) % (1 << 63) + 1):016x}{secrets.token_hex(4)}"


def data_folder(save_id: str) -> str:
    return f"unified-{save_id}"


def save_ids(names: Iterable[str]) -> list[str]:
    """The ids of the data folders among a folder's entries."""
    return [match[1] for name in names if (match := DATA_FOLDER.fullmatch(name))]


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


class RankFile(Record):
    size: Count
    header_size: Annotated[int, Field(ge=8, le=MOST_HEADER_BYTES + 8)]
    header_digest: Digest
    table_size: Annotated[int, Field(ge=0, le=MOST_BYTES)]
    table_digest: Digest


class DerivedFile(Record):
    size: Count
    digest: Digest
    # Where several ranks wrote the file, the size of each one's range. `digest` is then that of their digests.
    range_size: Annotated[int, Field(ge=4096)] | None = None


DerivedFiles = TypeAdapter(dict[FileName, DerivedFile])


def digest_of_ranges(digests: Sequence[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(digests)) if digests[1:] else digests[0].hex()


class _Opening(Record):
    """The first keys of the file."""

    digest: Digest = _BLANK
    format: Literal["unified_ckpt"] = "unified_ckpt"
    version: int = 1
    id: SaveId
    # The folder's own name when it was saved.
    name: str = ""
    pinned: bool
    derived: dict[FileName, DerivedFile]


class Summary(_Opening):
    """What ordering and retention need of a manifest. It takes a fraction of the time to read."""

    model_config = ConfigDict(extra="ignore")

    step: Count | None
    job: dict[str, str]

    @classmethod
    def read(cls, folder: Store, name: str = MANIFEST) -> Summary | None:
        """None if the folder has no manifest."""
        data = folder.read(name, MOST_BYTES)
        return None if data is None else _parse(cls, data, folder.path(name))


class Manifest(TensorTable, _Opening):
    """The main model's table, the further models' tables, and the files that hold them all."""

    files: Annotated[Column[RankFile], Field(min_length=1, max_length=MOST_RANKS)]
    # From version 2 on, and left out of the file if there are none.
    parts: dict[str, TensorTable] = Field(default_factory=dict)

    @classmethod
    def of(cls, main: TensorTable, parts: Mapping[str, TensorTable], run: Mapping[str, str], **rest: Any) -> Manifest:
        """`run` holds further keys of `job`, and `rest` the fields of no table."""
        fields: dict[str, Any] = dict(main) | {
            "job": main.job | dict(run),
            "version": 2 if parts else main.least_version(),
        }
        with within_limits():
            return cls(**fields, parts=dict(parts), **rest)

    @model_validator(mode="after")
    def _check(self) -> Manifest:
        boxes = sum(len(layout.ranks) for table in (self, *self.parts.values()) for layout in table.layouts)
        if boxes > MOST_BOXES:
            raise ValueError(f"it has {boxes:,} boxes; the limit is {MOST_BOXES:,}")
        if any(file.header_size + file.table_size > file.size for file in self.files):
            raise ValueError("a file is smaller than its index")
        if self.parts and self.version < 2:
            raise ValueError("version 1 has no parts")
        return self

    def encode(self) -> bytes:
        absent: dict[str, Any] = {} if self.lossy else {"lossy": True}
        absent["parts"] = (
            {name: {"lossy"} for name, part in self.parts.items() if not part.lossy} if self.parts else True
        )
        absent["derived"] = {"__all__": {"range_size"}}
        stored: dict[str, Any] = {"digest": _BLANK}
        if in_ranges := {name: file for name, file in self.derived.items() if file.range_size}:
            stored["derived"] = {name: file for name, file in self.derived.items() if name not in in_ranges}
            stored["job"] = self.job | {_IN_RANGES: DerivedFiles.dump_json(in_ranges).decode()}
        data = self.model_copy(update=stored).model_dump_json(exclude=absent).encode()
        if excess := _excess(data):
            raise UnsupportedError(f"This job does not fit in a manifest: {excess}.")
        return data.replace(_BLANK.encode(), xxhash.xxh3_64_hexdigest(data).encode(), 1)

    @classmethod
    def decode(cls, data: bytes, path: str) -> Manifest:
        return _parse(cls, data, path)


def _parse(cls: type[Parsed], data: bytes, path: str) -> Parsed:
    opening = _OPENING.match(data)
    if not opening or xxhash.xxh3_64_hexdigest(data.replace(opening[1], _BLANK.encode(), 1)).encode() != opening[1]:
        newer = opening and int(opening[2]) > VERSION
        hint = " It claims a newer format version; if that is true, upgrade unified_ckpt." if newer else ""
        raise CorruptCheckpointError(f"{path} does not match its checksum: it is truncated, damaged or edited.{hint}")
    if int(opening[2]) > VERSION:
        raise FormatVersionError(
            f"{path} has format version {int(opening[2])}, and this release reads up to {VERSION}. "
            "Upgrade unified_ckpt."
        )
    if excess := _excess(data):
        raise CorruptCheckpointError(f"{path} is not a valid manifest: {excess}.")
    try:
        parsed = cls.model_validate_json(data)
        parsed.derived.update(DerivedFiles.validate_json(parsed.job.pop(_IN_RANGES, "{}")))
        return parsed
    except ValidationError as error:
        raise CorruptCheckpointError(f"{path} is not a valid manifest: {first_fault(error)}") from None


def _excess(data: bytes) -> str | None:
    """Limits that are cheap to check before parsing, which takes many times the file's size in memory."""
    counts = {
        "bytes": (len(data), MOST_BYTES),
        "values": (data.count(b",") + data.count(b"["), MOST_VALUES),
        "objects and keys": (data.count(b":") + data.count(b"{"), MOST_RECORDS),
    }
    return next((f"it has {n:,} {what}; the limit is {most:,}" for what, (n, most) in counts.items() if n > most), None)
