"""The manifest: the JSON file whose arrival commits a save."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from unified_ckpt.errors import CorruptCheckpointError, FormatVersionError, UnsupportedError
from unified_ckpt.format.layout import Layout
from unified_ckpt.format.safetensors import DTYPE_NAMES, DTYPES, MOST_HEADER_BYTES
from unified_ckpt.fragment import (
    FIRST_MOMENT,
    MOMENT,
    SECOND_MOMENT,
    STATE,
    WEIGHT,
    Catalog,
    Key,
    Lossy,
    Precision,
    Role,
    TensorInfo,
)
from unified_ckpt.geometry import covers_once
from unified_ckpt.storage import check_name

MANIFEST = "unified_manifest.json"
LATEST = "latest"
VERSION = 1
DATA_FOLDER = re.compile(r"unified-([0-9a-f]{24})")
RANK_FILE = re.compile(r"rank-\d{5,}\.safetensors")

MOST_BYTES = 256 << 20
MOST_TENSORS = 4_000_000
MOST_RANKS = 250_000
MOST_DIMENSIONS = 16
MOST_ELEMENTS = 1 << 48
MOST_BOXES = 8_000_000
MOST_VALUES = 50_000_000
MOST_RECORDS = 3_000_000

_OPENING = re.compile(rb'\{"digest":"([0-9a-f]{16})","format":"unified_ckpt","version":(\d{1,9}),')
_BLANK = "0" * 16

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Extent = Annotated[int, Field(ge=0, le=MOST_ELEMENTS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
FileName = Annotated[str, AfterValidator(lambda name: check_name(name, "file name"))]
T = TypeVar("T")
# Stops at the first bad item, where pydantic would describe each of millions.
Column = Annotated[list[T], Field(fail_fast=True)]


def new_save_id(after: str = "") -> str:
    """Ids sort by time, even on a machine whose clock is behind the one that made `after`."""
    return f"{max(time.time_ns(), int(after[:16] or '0', 16) % (1 << 63) + 1):016x}{secrets.token_hex(4)}"


def data_folder(save_id: str) -> str:
    return f"unified-{save_id}"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class TensorColumns(_Record):
    name: Annotated[Column[str], Field(max_length=MOST_TENSORS)]
    slot: Column[str]
    dtype: Column[str]
    role: Column[Role]
    training_dtype: Column[str | None]
    layout: Column[Count]

    @classmethod
    def of(cls, tensors: dict[Key, TensorInfo], layout: list[int]) -> TensorColumns:
        infos = tensors.values()
        return cls(
            name=[key.name for key in tensors],
            slot=[key.slot for key in tensors],
            dtype=[DTYPE_NAMES[info.dtype] for info in infos],
            role=[info.role for info in infos],
            training_dtype=[DTYPE_NAMES[info.training_dtype] if info.training_dtype else None for info in infos],
            layout=layout,
        )


class LayoutColumns(_Record):
    shape: Annotated[Column[Extent], Field(max_length=MOST_DIMENSIONS)]
    ranks: Column[Count]
    starts: Column[Extent]
    sizes: Column[Extent]

    @model_validator(mode="after")
    def _same_lengths(self) -> LayoutColumns:
        if not len(self.starts) == len(self.sizes) == len(self.ranks) * len(self.shape):
            raise ValueError("its columns differ in length")
        return self


class RankFile(_Record):
    size: Count
    header_size: Annotated[int, Field(ge=8, le=MOST_HEADER_BYTES + 8)]
    header_digest: Digest
    table_size: Annotated[int, Field(ge=0, le=MOST_BYTES)]
    table_digest: Digest


class DerivedFile(_Record):
    size: Count
    digest: Digest


class LossyRecord(_Record):
    save_master_weights: bool
    optimizer_precision: Precision
    # A further column of the tensors.
    encoding: Column[Literal["bf16", "signed8", "signed4", "root8", "root4", "adam8", "adam4"] | None]


class Manifest(_Record):
    digest: Digest = _BLANK
    format: Literal["unified_ckpt"] = "unified_ckpt"
    version: int = VERSION
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
    step: Count | None
    # The folder's own name when it was saved.
    name: str = ""
    pinned: bool
    job: dict[str, str]
    derived: dict[FileName, DerivedFile]
    aliases: dict[str, str]
    omitted: Column[str]
    varies: Column[Count]
    files: Annotated[Column[RankFile], Field(min_length=1, max_length=MOST_RANKS)]
    tensors: TensorColumns
    layouts: Annotated[Column[LayoutColumns], Field(max_length=MOST_TENSORS)]
    # Left out of the file if it is None.
    lossy: LossyRecord | None = None

    @classmethod
    def of(
        cls,
        catalog: Catalog,
        layouts: Sequence[Layout],
        numbers: Mapping[Key, int],
        varies: Collection[Key],
        encodings: Mapping[Key, Any],
        **rest: Any,
    ) -> Manifest:
        keys, lost = list(catalog.tensors), catalog.lossy.options()
        try:
            return cls(
                step=catalog.step,
                job=catalog.layout,
                aliases=catalog.aliases,
                omitted=sorted(catalog.omitted),
                varies=[number for number, key in enumerate(keys) if key in varies],
                tensors=TensorColumns.of(catalog.tensors, [numbers[key] for key in keys]),
                layouts=[LayoutColumns(**layout.columns()) for layout in layouts],
                lossy=LossyRecord(**lost, encoding=list(map(encodings.get, keys))) if lost else None,
                **rest,
            )
        except ValidationError as error:
            raise UnsupportedError(f"This job does not fit in a manifest: {_first_fault(error)}.") from None

    def encodings(self) -> dict[Key, str]:
        rows = zip(self.tensors.name, self.tensors.slot, self.lossy.encoding if self.lossy else ())
        return {Key(name, slot): encoding for name, slot, encoding in rows if encoding}

    @model_validator(mode="after")
    def _limit_boxes(self) -> Manifest:
        if (boxes := sum(len(layout.ranks) for layout in self.layouts)) > MOST_BOXES:
            raise ValueError(f"it has {boxes:,} boxes; the limit is {MOST_BOXES:,}")
        return self

    def encode(self) -> bytes:
        absent = set() if self.lossy else {"lossy"}
        data = self.model_copy(update={"digest": _BLANK}).model_dump_json(exclude=absent).encode()
        if excess := _excess(data):
            raise UnsupportedError(f"This job does not fit in a manifest: {excess}.")
        return data.replace(_BLANK.encode(), xxhash.xxh3_64_hexdigest(data).encode(), 1)

    @classmethod
    def decode(cls, data: bytes, path: str) -> Manifest:
        opening = _OPENING.match(data)
        if not opening or xxhash.xxh3_64_hexdigest(data.replace(opening[1], _BLANK.encode(), 1)).encode() != opening[1]:
            newer = opening and int(opening[2]) > VERSION
            hint = " It claims a newer format version; if that is true, upgrade unified_ckpt." if newer else ""
            raise CorruptCheckpointError(
                f"{path} does not match its checksum: it is truncated, damaged or edited.{hint}"
            )
        if int(opening[2]) > VERSION:
            raise FormatVersionError(
                f"{path} has format version {int(opening[2])}, and this release reads up to {VERSION}. "
                "Upgrade unified_ckpt."
            )
        if excess := _excess(data):
            raise CorruptCheckpointError(f"{path} is not a valid manifest: {excess}.")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise CorruptCheckpointError(f"{path} is not a valid manifest: {_first_fault(error)}") from None

    def contents(self, path: str) -> tuple[Catalog, dict[Key, Layout]]:
        """The tensors and their layouts, once every rule that ties the columns together is checked."""
        layouts = [Layout.from_columns(**dict(columns)) for columns in self.layouts]
        for fault in self._faults(layouts):
            raise CorruptCheckpointError(f"{path} is not a valid manifest: {fault}.")
        catalog = Catalog({}, self.aliases, set(self.omitted), self.step, len(self.files), self.job)
        if self.lossy:
            catalog.lossy = Lossy(not self.lossy.save_master_weights, self.lossy.optimizer_precision)
        placed, encoded = {}, self.encodings()
        for name, slot, dtype, role, training, number in zip(*dict(self.tensors).values()):
            key, layout = Key(name, slot), layouts[number]
            catalog.tensors[key] = TensorInfo(layout.shape, DTYPES[dtype], role, DTYPES[training] if training else None)
            placed[key] = layout
        # No encoding takes less than an eighth of the bytes.
        least = sum(info.nbytes // 8 if key in encoded else info.nbytes for key, info in catalog.tensors.items())
        if least > sum(file.size for file in self.files):
            raise CorruptCheckpointError(f"{path} is not a valid manifest: its tensors are larger than its files.")
        return catalog, placed

    def _faults(self, layouts: list[Layout]) -> Iterator[str]:
        table = self.tensors
        keys = set(zip(table.name, table.slot))
        if {len(column) for column in dict(table).values()} != {len(keys)}:
            yield "the tensor columns differ in length, or a tensor is listed twice"
        if not {*table.dtype, *table.training_dtype} <= {*DTYPES, None}:
            yield "a dtype is unknown"
        if any(slot == STATE and dtype != "U8" for slot, dtype in zip(table.slot, table.dtype)):
            yield "small state is not stored as bytes"
        if max(table.layout, default=-1) >= len(layouts) or max(self.varies, default=-1) >= len(keys):
            yield "a layout or tensor number is out of range"
        if any((name, WEIGHT) not in keys and name not in self.omitted for name in self.aliases.values()):
            yield "an alias names no tensor"
        if any(file.header_size + file.table_size > file.size for file in self.files):
            yield "a file is smaller than its index"
        if self.lossy:
            yield from self._encoding_faults(self.lossy)
        for number, layout in enumerate(layouts):
            if math.prod(n or 1 for n in layout.shape) > MOST_ELEMENTS or max(layout.ranks, default=0) >= len(
                self.files
            ):
                yield f"layout {number} has too many elements, or names a rank that has no file"
            if not covers_once(layout.shape, layout.boxes):
                yield f"the boxes of layout {number} do not cover the shape {layout.shape} exactly once"

    def _encoding_faults(self, lossy: LossyRecord) -> Iterator[str]:
        table = self.tensors
        if len(lossy.encoding) != len(table.name) or (any(lossy.encoding) and lossy.optimizer_precision == "exact"):
            yield "the encodings do not match the tensors or the precision"
        rows = dict(zip(zip(table.name, table.slot), zip(lossy.encoding, table.dtype, table.layout)))
        for (name, slot), row in rows.items():
            if row[0] and not (slot.startswith(MOMENT) and row[1] in ("F32", "BF16")):
                yield f"{slot}/{name} cannot have an encoding"
            pair = {rows.get((name, moment)) for moment in (FIRST_MOMENT, SECOND_MOMENT)}
            if row[0] in ("adam8", "adam4") and (slot not in (FIRST_MOMENT, SECOND_MOMENT) or pair != {row}):
                yield f"{slot}/{name} is not one of two moments that are stored alike"
        if any(lossy.encoding[number] for number in self.varies):
            yield "an encoded tensor varies among ranks"


def _first_fault(error: ValidationError) -> str:
    if error.error_count() > 100:  # describing them takes longer than finding them
        return f"{error.error_count():,} of its values are wrong"
    first = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"


def _excess(data: bytes) -> str | None:
    """Limits that are cheap to check before parsing, which takes many times the file's size in memory."""
    counts = {
        "bytes": (len(data), MOST_BYTES),
        "values": (data.count(b",") + data.count(b"["), MOST_VALUES),
        "objects and keys": (data.count(b":") + data.count(b"{"), MOST_RECORDS),
    }
    return next((f"it has {n:,} {what}; the limit is {most:,}" for what, (n, most) in counts.items() if n > most), None)
