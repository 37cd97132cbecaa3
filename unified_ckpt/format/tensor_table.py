"""One model's tensors and layouts, as the manifest lists them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError
from unified_ckpt.format.layout import Layout
from unified_ckpt.format.safetensors import DTYPE_NAMES, DTYPES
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
    format_version,
)
from unified_ckpt.geometry import covers_once

MOST_TENSORS = 4_000_000
MOST_DIMENSIONS = 16
MOST_ELEMENTS = 1 << 48
# Keys of `job` with this prefix place the save in its run. The others describe the layout that saved.
RUN_PREFIX = "run."
_DTYPES_OF_VERSION_1 = frozenset("BOOL U8 I8 F8_E4M3 F8_E5M2 I16 U16 F16 BF16 I32 U32 F32 I64 U64 F64 C64".split())  # noqa: SIM905

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Extent = Annotated[int, Field(ge=0, le=MOST_ELEMENTS)]
T = TypeVar("T")
# Stops at the first bad item, where pydantic would describe each of millions.
Column = Annotated[list[T], Field(fail_fast=True)]


class Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class TensorColumns(Record):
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


class LayoutColumns(Record):
    shape: Annotated[Column[Extent], Field(max_length=MOST_DIMENSIONS)]
    ranks: Column[Count]
    starts: Column[Extent]
    sizes: Column[Extent]

    @model_validator(mode="after")
    def _same_lengths(self) -> LayoutColumns:
        if not len(self.starts) == len(self.sizes) == len(self.ranks) * len(self.shape):
            raise ValueError("its columns differ in length")
        return self


class LossyRecord(Record):
    save_master_weights: bool
    optimizer_precision: Precision
    # A further column of the tensors.
    encoding: Column[Literal["bf16", "signed8", "signed4", "root8", "root4", "adam8", "adam4"] | None]


class TensorTable(Record):
    """The main model of a checkpoint, or one of its parts. docs/format.md explains each field."""

    step: Count | None
    job: dict[str, str]
    aliases: dict[str, str]
    omitted: Column[str]
    varies: Column[Count]
    tensors: TensorColumns
    layouts: Annotated[Column[LayoutColumns], Field(max_length=MOST_TENSORS)]
    # Left out of the file if it is None.
    lossy: LossyRecord | None = None

    @staticmethod
    def describing(
        catalog: Catalog,
        layouts: Sequence[Layout],
        numbers: Mapping[Key, int],
        varies: Collection[Key],
        encodings: Mapping[Key, Any],
    ) -> TensorTable:
        """`numbers` gives each tensor's place in `layouts`."""
        keys, lost = list(catalog.tensors), catalog.lossy.options()
        with within_limits():
            return TensorTable(
                step=catalog.step,
                job=catalog.layout,
                aliases=catalog.aliases,
                omitted=sorted(catalog.omitted),
                varies=[number for number, key in enumerate(keys) if key in varies],
                tensors=TensorColumns.of(catalog.tensors, [numbers[key] for key in keys]),
                layouts=[LayoutColumns(**layout.columns()) for layout in layouts],
                lossy=LossyRecord(**lost, encoding=list(map(encodings.get, keys))) if lost else None,
            )

    def least_version(self) -> int:
        """The oldest version of the format whose readers understand these tensors."""
        columns = self.tensors
        if not {*columns.dtype, *filter(None, columns.training_dtype)} <= _DTYPES_OF_VERSION_1:
            return 2
        return max(map(format_version, map(Key, columns.name, columns.slot)), default=1)

    def encodings(self) -> dict[Key, str]:
        rows = zip(self.tensors.name, self.tensors.slot, self.lossy.encoding if self.lossy else ())
        return {Key(name, slot): encoding for name, slot, encoding in rows if encoding}

    def contents(self, path: str, file_sizes: Sequence[int]) -> tuple[Catalog, dict[Key, Layout]]:
        """The tensors and their layouts, once every rule that ties the columns together is checked."""
        layouts = [Layout.from_columns(**dict(columns)) for columns in self.layouts]
        for fault in self._faults(layouts, len(file_sizes)):
            raise CorruptCheckpointError(f"{path} is not a valid manifest: {fault}.")
        labels = {key: text for key, text in self.job.items() if not key.startswith(RUN_PREFIX)}
        catalog = Catalog({}, self.aliases, set(self.omitted), self.step, len(file_sizes), labels)
        if self.lossy:
            catalog.lossy = Lossy(not self.lossy.save_master_weights, self.lossy.optimizer_precision)
        placed, encoded = {}, self.encodings()
        for name, slot, dtype, role, training, number in zip(*dict(self.tensors).values()):
            key, layout = Key(name, slot), layouts[number]
            catalog.tensors[key] = TensorInfo(layout.shape, DTYPES[dtype], role, DTYPES[training] if training else None)
            placed[key] = layout
        # No encoding takes less than an eighth of the bytes.
        least = sum(info.nbytes // 8 if key in encoded else info.nbytes for key, info in catalog.tensors.items())
        if least > sum(file_sizes):
            raise CorruptCheckpointError(f"{path} is not a valid manifest: its tensors are larger than its files.")
        return catalog, placed

    def _faults(self, layouts: list[Layout], ranks: int) -> Iterator[str]:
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
        if self.lossy:
            yield from self._encoding_faults(self.lossy)
        for number, layout in enumerate(layouts):
            if math.prod(n or 1 for n in layout.shape) > MOST_ELEMENTS or max(layout.ranks, default=0) >= ranks:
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


@contextmanager
def within_limits() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UnsupportedError(f"This job does not fit in a manifest: {first_fault(error)}.") from None


def first_fault(error: ValidationError) -> str:
    if error.error_count() > 100:  # describing them takes longer than finding them
        return f"{error.error_count():,} of its values are wrong"
    first = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"
