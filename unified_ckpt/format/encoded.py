"""Boxes in a lossy encoding, as entries of a rank's file: made as they are written, and decoded as they are read.

Values go in blocks of 64, each block becomes a record, and records lie in pages. docs/format.md has the bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.nn.functional import pad

from unified_ckpt.format import reads
from unified_ckpt.format.codes import BLOCK, Code
from unified_ckpt.format.rank_file import Entry
from unified_ckpt.format.safetensors import Computed, copy_range, from_bytes
from unified_ckpt.format.staging import first_accelerator
from unified_ckpt.fragment import FIRST_MOMENT, SECOND_MOMENT, Fragment, Key
from unified_ckpt.geometry import Box, Shape

# No record crosses a page, and every checksum's block is whole pages, so what one read verifies can be decoded alone.
PAGE = 1 << 14
# Pages that are worked on at once. An accelerator wants large kernels, and a CPU wants to stay in its cache.
_PAGES_ON_ACCELERATOR = 128
_PAGES_ON_CPU = 8

# Gives the box's elements from one row-major position to another, as one flat tensor or as the two moments.
Values = Callable[[int, int], Sequence[torch.Tensor]]


def code_of(encoding: str) -> Code:
    """The arithmetic of "signed8", "root4", "adam8" and the like."""
    kind, bits = encoding[:-1], int(encoding[-1])
    return Code(signed=kind != "root", root=kind != "signed", bits=bits)


def members(key: Key, encoding: str | None) -> list[Key]:
    """The tensors that share an entry with `key`. The entry has the first one's name."""
    paired = encoding in ("adam8", "adam4")
    return [Key(key.name, FIRST_MOMENT), Key(key.name, SECOND_MOMENT)] if paired else [key]


def stored_as(encoding: str, size: Shape) -> tuple[Shape, torch.dtype]:
    """The shape and the dtype of a box's entry."""
    if encoding == "bf16":
        return size, torch.bfloat16
    code = code_of(encoding)
    records = _divide_up(math.prod(size), BLOCK)
    full_pages, records_left = divmod(records, _records_per_page(code))
    return (full_pages * PAGE + records_left * code.record_bytes,), torch.uint8


class Encoded(Computed):
    """A box of `size`, whose `values` are encoded on their own device while the entry is written."""

    def __init__(self, encoding: str, size: Shape, values: Values, live: Sequence[torch.Tensor] = ()) -> None:
        super().__init__(*stored_as(encoding, size), live)
        self._encoding = encoding
        self._count = math.prod(size)
        self._values = values

    @classmethod
    def of(cls, encoding: str, views: Sequence[torch.Tensor]) -> Encoded:
        """From a job's tensors: one, or Adam's two moments."""

        def values(start: int, stop: int) -> list[torch.Tensor]:
            return [_flat_range(view, start, stop) for view in views]

        return cls(encoding, tuple(views[0].shape), values, views)

    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        encode = self._as_bf16 if self._encoding == "bf16" else self._as_pages
        for window in into.split(_PAGES_ON_ACCELERATOR * PAGE):
            filled = 0
            for data in encode(start, start + len(window)):
                # The entry's last page ends after its records.
                window[filled : filled + len(data)].copy_(data[: len(window) - filled], non_blocking)
                filled += len(data)
            start += len(window)

    def _as_bf16(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        (values,) = self._values(start // 2, stop // 2)
        # Rounding must not take the smallest second moments to zero.
        yield values.abs().clamp_min_(2.0**-126).mul_(values.sign()).bfloat16().view(torch.uint8)

    def _as_pages(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        code = code_of(self._encoding)
        per_page = _values_per_page(code)
        moments = self._values(start // PAGE * per_page, min(_divide_up(stop, PAGE) * per_page, self._count))
        per_batch = _pages_at_once(moments[0].device) * per_page
        for batch in zip(*(values.split(per_batch) for values in moments)):
            records = code.encode([_rows(values.float(), BLOCK) for values in batch])
            pages = _rows(records.view(-1), _records_per_page(code) * code.record_bytes)
            yield pad(pages, (0, PAGE - pages.shape[1])).view(-1)


def plan_entry(
    file: str, entry: Entry, stored: Box, targets: Sequence[Fragment], encoding: str, dtype: torch.dtype
) -> Iterator[reads.Read]:
    """The reads that fill the targets, which may be of both moments, from one encoded box."""
    if encoding == "bf16":
        yield from reads.plan_entry(file, entry, stored, targets)
        return
    per_page = _values_per_page(code_of(encoding))
    wanted = []
    for target in targets:
        if shared := target.box.overlap(stored):
            first, stop = shared.span(stored)
            wanted.append(reads.whole_blocks(entry, first // per_page * PAGE, _divide_up(stop, per_page) * PAGE))
    device = first_accelerator(target.data.device for target in targets)
    for byte_range in reads.merged(wanted):
        for start, stop in reads.chunks(*byte_range):
            decode = partial(_decode, entry, stored, targets, encoding, dtype, start)
            yield reads.Read(file, entry.offset + start, stop - start, decode, device=device)


def _decode(
    entry: Entry,
    stored: Box,
    targets: Sequence[Fragment],
    encoding: str,
    dtype: torch.dtype,
    start: int,
    data: memoryview,
) -> None:
    """Verify pages that begin `start` bytes into the entry, and decode them on the targets' device."""
    entry.check(start, data)
    code, device = code_of(encoding), targets[0].data.device
    first = start // PAGE * _values_per_page(code)
    for batch in from_bytes(data, torch.uint8).split(_pages_at_once(device) * PAGE):
        pages = _rows(batch.to(device), PAGE)
        records = pages[:, : _records_per_page(code) * code.record_bytes].reshape(-1, code.record_bytes)
        decoded = code.decode(records)
        for key, blocks in zip(members(targets[0].key, encoding), decoded):
            values = blocks.view(-1)[: stored.volume - first].to(dtype)
            reads.place(values, first, stored, [target for target in targets if target.key == key])
        first += decoded[0].numel()


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _records_per_page(code: Code) -> int:
    return PAGE // code.record_bytes


def _values_per_page(code: Code) -> int:
    return _records_per_page(code) * BLOCK


def _pages_at_once(device: torch.device) -> int:
    return _PAGES_ON_CPU if device.type == "cpu" else _PAGES_ON_ACCELERATOR


def _rows(flat: torch.Tensor, width: int) -> torch.Tensor:
    """As a matrix, whose last row is filled up with zeros."""
    missing = -len(flat) % width
    return (pad(flat, (0, missing)) if missing else flat).view(-1, width)


def _flat_range(view: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`view.flatten()[start:stop]`, without a copy of all of a strided view."""
    if view.is_contiguous():
        return view.view(-1)[start:stop]
    values = view.new_empty(stop - start)
    copy_range(view, start * view.itemsize, values.view(torch.uint8))
    return values
