"""Tensors that stay in their files. Cutting, joining and reshaping them reads nothing."""

from __future__ import annotations

import bisect
import itertools
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.geometry import Box, Shape, covers_once, flat_boxes

# Staging buffers to use again. Malloc would keep freed ones apart for each thread that has read.
_SPARE: list[mmap.mmap] = []


class Elements(ABC):
    """A row of elements of which any range can be read."""

    dtype: torch.dtype
    # The tensors that it is put together from. Empty for a file's own bytes.
    parts: Sequence[Lazy] = ()

    @abstractmethod
    def read_range(self, start: int, out: torch.Tensor) -> None:
        """Fill `out`, which is flat, contiguous, on the CPU and of this dtype."""


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Lazy:
    """A strided view, as a torch tensor is. Equal ones are the same memory in the job that saved."""

    elements: Elements
    # The offset and the strides count elements, not bytes.
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def over(cls, elements: Elements, shape: Sequence[int], offset: int = 0) -> Lazy:
        return cls(elements, offset, tuple(shape), row_major(shape))

    def __setstate__(self, state: object) -> None:
        raise ValueError("the pickle rewrites a tensor")

    @property
    def dtype(self) -> torch.dtype:
        return self.elements.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many elements lie from the first to the last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides)) if self.numel else 0

    def is_contiguous(self) -> bool:
        return all(n < 2 or a == b for n, a, b in zip(self.shape, self.strides, row_major(self.shape)))

    def region(self, box: Box) -> Lazy:
        inside = all(0 <= start <= stop <= size for start, stop, size in zip(box.start, box.stop, self.shape))
        if len(box.size) != len(self.shape) or not inside:
            raise ValueError(f"{box} is not inside a tensor of shape {self.shape}")
        skipped = sum(a * step for a, step in zip(box.start, self.strides))
        return Lazy(self.elements, self.offset + skipped, box.size, self.strides)

    def narrow(self, dim: int, start: int, size: int) -> Lazy:
        return self.region(Box.whole(self.shape).along(dim, start, size))

    def permute(self, *dims: int) -> Lazy:
        return replace(self, shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def reshape(self, shape: Sequence[int]) -> Lazy:
        if math.prod(shape) != self.numel:
            raise ValueError(f"a tensor of shape {self.shape} cannot have the shape {tuple(shape)}")
        if self.is_contiguous():
            return Lazy.over(self.elements, shape, self.offset)
        return Lazy.over(_Blocks(self.shape, [(Box.whole(self.shape), self)]), shape)

    def flat(self) -> Lazy:
        return self.reshape((self.numel,))

    def take(self, start: int, shape: Sequence[int]) -> Lazy:
        """The tensor that lies at `start` in this flat one."""
        return self.narrow(0, start, math.prod(shape)).reshape(shape)

    def read(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(out)
        return out

    def read_into(self, out: torch.Tensor) -> None:
        """Fill a tensor of this shape, whatever its dtype, device and strides, through a bounded buffer."""
        if not self.numel:
            return
        if self.is_contiguous() and out.is_cpu and out.dtype == self.dtype and out.is_contiguous():
            self.elements.read_range(self.offset, out.as_strided((self.numel,), (1,)))
        elif self.extent * self.dtype.itemsize <= CHUNK_BYTES:
            try:
                memory = _SPARE.pop()
            except IndexError:
                memory = mmap.mmap(-1, CHUNK_BYTES, flags=mmap.MAP_PRIVATE)
            staged = torch.frombuffer(memory, dtype=self.dtype, count=self.extent)
            self.elements.read_range(self.offset, staged)
            out.copy_(staged.as_strided(self.shape, self.strides))
            _SPARE.append(memory)
        else:
            dim = max((d for d, n in enumerate(self.shape) if n > 1), key=lambda d: self.strides[d])
            half = self.shape[dim] // 2
            for start, size in ((0, half), (half, self.shape[dim] - half)):
                self.narrow(dim, start, size).read_into(out.narrow(dim, start, size))


def leaves(tensors: Sequence[Lazy]) -> Iterator[Elements]:
    """What the tensors are read from in the end, each once."""
    seen: set[int] = set()
    waiting = [tensors]
    while waiting:
        parts = waiting.pop()
        if id(parts) not in seen:
            seen.add(id(parts))
            for elements in (part.elements for part in parts):
                if elements.parts:
                    waiting.append(elements.parts)
                elif id(elements) not in seen:
                    seen.add(id(elements))
                    yield elements


def joined(parts: Sequence[Lazy]) -> Lazy:
    """Flat tensors end to end: the ranks' slices of a ZeRO group."""
    return Lazy.over(_Joined(parts), (sum(part.numel for part in parts),))


def striped(flats: Sequence[Lazy], start: int, piece: int, shape: Sequence[int]) -> Lazy:
    """The same range of each flat tensor, end to end and without the padding: a ZeRO-3 parameter."""
    return Lazy.over(_Striped(flats, start, piece), shape)


def assembled(shape: Sequence[int], blocks: Sequence[tuple[Box, Lazy]]) -> Lazy:
    """A tensor from blocks that must cover it exactly once: the shards of a model-parallel weight."""
    filled = [(box, part) for box, part in blocks if box.volume]
    if any(box.size != part.shape for box, part in filled) or not covers_once(tuple(shape), (b for b, _ in filled)):
        raise ValueError(f"the stored blocks do not cover the shape {tuple(shape)} exactly once")
    return blocks[0][1] if len(blocks) == 1 else Lazy.over(_Blocks(tuple(shape), filled or blocks), shape)


def cat(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    *starts, length = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    whole = Box.whole(parts[0].shape).along(dim, 0, length)
    blocks = [(whole.along(dim, start, part.shape[dim]), part) for start, part in zip(starts, parts)]
    return assembled(whole.size, blocks)


def mean(parts: Sequence[Lazy]) -> Lazy:
    return Lazy.over(_Mean([part.flat() for part in parts]), parts[0].shape)


def held(tensor: torch.Tensor) -> Lazy:
    """A tensor that is in memory already. Expanding one element gives zeros of any size."""
    extent = Lazy(_Held(tensor), 0, tuple(tensor.shape), tensor.stride()).extent
    return Lazy(_Held(tensor.as_strided((extent,), (1,))), 0, tuple(tensor.shape), tensor.stride())


class _Held(Elements):
    def __init__(self, flat: torch.Tensor) -> None:
        self._flat, self.dtype = flat, flat.dtype

    def read_range(self, start: int, out: torch.Tensor) -> None:
        out.copy_(self._flat[start : start + len(out)])


class _Mean(Elements):
    def __init__(self, parts: Sequence[Lazy]) -> None:
        self.parts, self.dtype = parts, torch.float32

    def read_range(self, start: int, out: torch.Tensor) -> None:
        out.zero_()
        for part in self.parts:
            out += part.narrow(0, start, len(out)).read()
        out /= len(self.parts)


class _Joined(Elements):
    def __init__(self, parts: Sequence[Lazy]) -> None:
        self.parts, self.dtype = parts, parts[0].dtype
        self._starts = [0, *itertools.accumulate(part.numel for part in parts)]

    def read_range(self, start: int, out: torch.Tensor) -> None:
        stop = start + len(out)
        for number in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            origin = self._starts[number]
            a, b = max(start, origin), min(stop, self._starts[number + 1])
            self.parts[number].narrow(0, a - origin, b - a).read_into(out[a - start : b - start])


class _Striped(Elements):
    def __init__(self, parts: Sequence[Lazy], start: int, piece: int) -> None:
        self.parts, self.dtype, self._start, self._piece = parts, parts[0].dtype, start, piece

    def read_range(self, start: int, out: torch.Tensor) -> None:
        stop, piece = start + len(out), self._piece
        for number in range(start // piece, -(-stop // piece)):
            a, b = max(start, number * piece), min(stop, number * piece + piece)
            self.parts[number].narrow(0, self._start + a % piece, b - a).read_into(out[a - start : b - start])


class _Blocks(Elements):
    def __init__(self, shape: Shape, blocks: Sequence[tuple[Box, Lazy]]) -> None:
        self._shape, self._blocks = shape, blocks
        self.parts, self.dtype = [part for _, part in blocks], blocks[0][1].dtype

    def read_range(self, start: int, out: torch.Tensor) -> None:
        for box in flat_boxes(self._shape, start, start + len(out)):
            view, out = out[: box.volume].view(box.size), out[box.volume :]
            for place, part in self._blocks:
                if shared := place.overlap(box):
                    part.region(shared.moved(place.start, (0,) * len(box.size))).read_into(view[shared.slices(box)])
