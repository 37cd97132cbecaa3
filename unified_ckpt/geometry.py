"""Boxes in n-dimensional tensors. Pure arithmetic: no tensors, files or ranks."""

from __future__ import annotations

import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular block of a tensor."""

    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> Shape:
        return tuple(a + n for a, n in zip(self.start, self.size))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def __str__(self) -> str:
        return "[" + ",".join(f"{a}:{b}" for a, b in zip(self.start, self.stop)) + "]"

    def along(self, dim: int, start: int, size: int) -> Box:
        """This box with another extent in one dimension."""
        return Box((*self.start[:dim], start, *self.start[dim + 1 :]), (*self.size[:dim], size, *self.size[dim + 1 :]))

    def overlap(self, other: Box) -> Box | None:
        start = tuple(map(max, self.start, other.start))
        size = tuple(min(a, b) - s for a, b, s in zip(self.stop, other.stop, start))
        return Box(start, size) if all(n > 0 for n in size) else None

    def moved(self, old_origin: Shape, new_origin: Shape) -> Box:
        return Box(tuple(s - a + b for s, a, b in zip(self.start, old_origin, new_origin)), self.size)

    def slices(self, outer: Box) -> tuple[slice, ...]:
        """The index that selects this box from a tensor that holds `outer`."""
        return tuple(slice(s - o, s - o + n) for s, n, o in zip(self.start, self.size, outer.start))

    def span(self, outer: Box) -> tuple[int, int]:
        """The row-major range of `outer` that runs from this box's first element to its last."""
        first = last = 0
        for start, size, origin, extent in zip(self.start, self.size, outer.start, outer.size):
            first = first * extent + start - origin
            last = last * extent + start - origin + size - 1
        return first, last + 1

    def without(self, other: Box) -> list[Box]:
        """Disjoint boxes that cover what is left after `other` is removed."""
        hole = self.overlap(other)
        if hole is None:
            return [self]
        left, core = [], self
        for dim, (a, b) in enumerate(zip(hole.start, hole.stop)):
            left += [core.along(dim, core.start[dim], a - core.start[dim]), core.along(dim, b, core.stop[dim] - b)]
            core = core.along(dim, a, b - a)
        return [box for box in left if box.volume]


def flat_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """The at most 2n-1 boxes, in order, that make up a row-major range. Each is contiguous in memory."""
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    inner = shape[1:]
    row = math.prod(inner)

    def within(index: int, a: int, b: int) -> list[Box]:
        return [Box((index, *box.start), (1, *box.size)) for box in flat_boxes(inner, a, b)]

    first, last = -(-start // row), stop // row
    if first > last:
        return within(last, start - last * row, stop - last * row)
    rows = [Box.whole(shape).along(0, first, last - first)] if last > first else []
    head = within(first - 1, start % row, row) if start % row else []
    return head + rows + within(last, 0, stop % row)


def strided_boxes(whole: Shape, shard: Shape, size: Sequence[int], *places: Any) -> Iterator[tuple[Box, ...]]:
    """A block at an (offset, strides) in a whole tensor and at another in a shard, as pairs of boxes.

    The block is of a view that may have more leading dimensions, such as (3, heads, head size).
    """
    if not math.prod(size) or not math.prod(shard):
        return
    leading = len(size) - len(whole) + 1
    outer = leading - 1
    while outer and all(strides[outer - 1] == size[outer] * strides[outer] for _, strides in places):
        outer -= 1
    block = (math.prod(size[outer:leading]), *size[leading:])
    for index in itertools.product(*map(range, size[:outer])):
        flats = (offset + sum(i * stride for i, stride in zip(index, strides)) for offset, strides in places)
        yield tuple(Box(flat_boxes(shape, at, at + 1)[0].start, block) for at, shape in zip(flats, (whole, shard)))


def slabs(shape: Shape, most: int) -> list[Box]:
    """Contiguous boxes of at most `most` elements that cover a tensor in row-major order."""
    total = math.prod(shape)
    row = math.prod(shape[1:])
    step = most - most % row if 0 < row <= most else most
    return [box for start in range(0, total, step) for box in flat_boxes(shape, start, min(start + step, total))]


def covers_once(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Whether the boxes cover every element of a tensor exactly once.

    Give each slice of each axis a random width. An exact cover keeps the tensor's volume whatever the widths are,
    and any other does so with a chance of one in 2^64 for each axis. The work is linear in the boxes.
    """
    # Not the `random` module, whose state belongs to the training run.
    edges: list[dict[int, int]] = [defaultdict(lambda: secrets.randbits(64)) for _ in shape]
    left = math.prod(edge[n] - edge[0] for edge, n in zip(edges, shape))
    for box in boxes:
        if not len(box.start) == len(box.size) == len(shape):
            return False
        volume = 1
        for edge, start, size, extent in zip(edges, box.start, box.size, shape):
            if not 0 <= start < start + size <= extent:
                return False
            volume *= edge[start + size] - edge[start]
        left -= volume
    return left == 0
