"""Boxes in a lossy encoding, as entries of a rank's file: made as they are written, and decoded as they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.nn.functional import pad

from unified_ckpt.format import reads
from unified_ckpt.format.codes import BLOCK, Code
from unified_ckpt.format.rank_file import Entry, block_bytes
from unified_ckpt.format.safetensors import Computed, copy_range, from_bytes
from unified_ckpt.fragment import FIRST_MOMENT, SECOND_MOMENT, Fragment, Key
from unified_ckpt.geometry import Box, Shape

# No record crosses a page, and every checksum's block is whole pages, so what one read verifies can be decoded alone.
PAGE = 1 << 14
_PAGES_AT_ONCE = 128
_PAGES_IN_CACHE = 8  # of a CPU

# Gives a row-major range of the box, as one flat tensor or as the two moments.
Values = Callable[[int, int], Sequence[torch.Tensor]]


def code_of(encoding: str) -> Code:
    return Code(not encoding.startswith("root"), not encoding.startswith("signed"), int(encoding[-1]))


def members(key: Key, encoding: str | None) -> list[Key]:
    """The tensors that share an entry with `key`. The entry has the first one's name."""
    paired = encoding in ("adam8", "adam4")
    return [Key(key.name, FIRST_MOMENT), Key(key.name, SECOND_MOMENT)] if paired else [key]


def stored_as(encoding: str, size: Shape) -> tuple[Shape, torch.dtype]:
    """The shape and the dtype of a box's entry."""
    if encoding == "bf16":
        return size, torch.bfloat16
    record = code_of(encoding).record_bytes
    pages, rest = divmod(-(-math.prod(size) // BLOCK), PAGE // record)
    return (pages * PAGE + rest * record,), torch.uint8


class Encoded(Computed):
    def __init__(self, encoding: str, size: Shape, values: Values, live: Sequence[torch.Tensor] = ()) -> None:
        super().__init__(*stored_as(encoding, size), live)
        self._encoding, self._count, self._values = encoding, math.prod(size), values

    @classmethod
    def of(cls, encoding: str, views: Sequence[torch.Tensor]) -> Encoded:
        return cls(encoding, tuple(views[0].shape), lambda a, b: [_flat(view, a, b) for view in views], views)

    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        for at in range(0, len(into), _PAGES_AT_ONCE * PAGE):
            window = into[at : at + _PAGES_AT_ONCE * PAGE]
            done = 0
            for data in self._made(start + at, len(window)):
                window[done : done + len(data)].copy_(data[: len(window) - done], non_blocking)
                done += len(data)

    def _made(self, start: int, nbytes: int) -> Iterator[torch.Tensor]:
        if self._encoding == "bf16":
            (values,) = self._values(start // 2, (start + nbytes) // 2)
            # Rounding must not take the smallest second moments to zero.
            yield values.abs().clamp_min_(2.0**-126).mul_(values.sign()).bfloat16().view(torch.uint8)
            return
        code = code_of(self._encoding)
        records = PAGE // code.record_bytes
        first, stop = (-(-at // PAGE) * records * BLOCK for at in (start, start + nbytes))
        window = self._values(first, min(stop, self._count))
        for batch in zip(*(values.split(_pages(values.device) * records * BLOCK) for values in window)):
            made = code.encode([_rows(values.float(), BLOCK) for values in batch])
            pages = _rows(made.view(-1), records * code.record_bytes)
            yield pad(pages, (0, PAGE - pages.shape[1])).view(-1)


def plan_entry(
    file: str, entry: Entry, stored: Box, targets: Sequence[Fragment], encoding: str, dtype: torch.dtype
) -> Iterator[reads.Read]:
    """The reads that fill the targets, which may be of both moments, from one encoded box."""
    if encoding == "bf16":
        yield from reads.plan_entry(file, entry, stored, targets)
        return
    step, in_page = block_bytes(entry.nbytes), PAGE // code_of(encoding).record_bytes * BLOCK
    spans = [shared.span(stored) for target in targets if (shared := target.box.overlap(stored))]
    pages = [(first // in_page * PAGE, -(-stop // in_page) * PAGE) for first, stop in spans]
    gpu = next((target.data.device for target in targets if target.data.is_cuda), None)
    use = partial(_decode, entry, stored, targets, encoding, dtype)
    for start, stop in reads.merged([(a - a % step, min(b + -b % step, entry.nbytes)) for a, b in pages]):
        for a, b in reads.chunks(start, stop):
            yield reads.Read(file, entry.offset + a, b - a, partial(use, a), device=gpu)


def _decode(
    entry: Entry,
    stored: Box,
    targets: Sequence[Fragment],
    encoding: str,
    dtype: torch.dtype,
    start: int,
    data: memoryview,
) -> None:
    entry.check(start, data)
    code, device = code_of(encoding), targets[0].data.device
    used, first = PAGE - PAGE % code.record_bytes, start // PAGE * (PAGE // code.record_bytes) * BLOCK
    for batch in from_bytes(data, torch.uint8).split(_pages(device) * PAGE):
        decoded = code.decode(_rows(batch.to(device), PAGE)[:, :used].reshape(-1, code.record_bytes))
        for key, values in zip(members(targets[0].key, encoding), decoded):
            wanting = [target for target in targets if target.key == key]
            reads.place(values.view(-1)[: stored.volume - first].to(dtype), first, stored, wanting)
        first += decoded[0].numel()


def _pages(device: torch.device) -> int:
    return _PAGES_IN_CACHE if device.type == "cpu" else _PAGES_AT_ONCE


def _rows(flat: torch.Tensor, width: int) -> torch.Tensor:
    missing = -len(flat) % width
    return (pad(flat, (0, missing)) if missing else flat).view(-1, width)


def _flat(view: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    if view.is_contiguous():
        return view.view(-1)[start:stop]
    values = view.new_empty(stop - start)
    copy_range(view, start * view.itemsize, values.view(torch.uint8))
    return values
