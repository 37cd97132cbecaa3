"""Where a rank's tensors lie in the whole ones. Model parallelism makes a `Cut`; flat sharding makes a `Run` of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.geometry import Box, Shape, flat_boxes


class Part(NamedTuple):
    """The block `local` of a module's tensor is the block `box` of the whole tensor `name`."""

    name: str
    shape: Shape
    box: Box
    local: Box


class Cut(NamedTuple):
    """A tensor as this rank's module sees it. What no part covers is padding."""

    shape: Shape
    parts: tuple[Part, ...]

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> Cut:
        box = Box.whole(shape)
        return cls(box.size, (Part(name, box.size, box, box),))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.parts))


@dataclass
class Run:
    """Elements `start` to `stop` of a cut, in row-major order, kept at `offset` in a flat tensor."""

    cut: Cut
    start: int
    stop: int
    offset: int = 0
    # The same elements in training precision, when the flat tensor is a master.
    working: torch.Tensor | None = None

    @classmethod
    def whole(cls, cut: Cut, offset: int = 0, working: torch.Tensor | None = None) -> Run:
        return cls(cut, 0, cut.numel, offset, working)

    def fragments(self, tensor: torch.Tensor, slot: str, with_working: bool = False) -> Iterator[Fragment]:
        working = self.working if with_working else None
        data, used = local(tensor), 0
        for block in flat_boxes(self.cut.shape, self.start, self.stop):
            view = self._block(data, self.offset + used, block)
            twin = None if working is None else self._block(working, used, block)
            used += block.volume
            for part in self.cut.parts:
                if shared := part.local.overlap(block):
                    index = ... if shared == block else shared.slices(block)
                    box = shared.moved(part.local.start, part.box.start)
                    yield Fragment(Key(part.name, slot), box, view[index], None if twin is None else twin[index])

    def _block(self, tensor: torch.Tensor, offset: int, block: Box) -> torch.Tensor:
        # A tensor in its own shape may be channels-last, which has no flat view.
        if block.size == tensor.shape == self.cut.shape:
            return tensor
        return tensor.view(-1)[offset : offset + block.volume].view(block.size)


class Shelf(NamedTuple):
    """The arrangement of one kind of optimizer state, where it is not the master's."""

    runs: list[Run]
    numel: int
    dtype: torch.dtype


@dataclass
class Stepped:
    """One tensor that an optimizer steps: a parameter, its master, or a flat shard of many masters."""

    master: torch.Tensor
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    # All parameters that share the tensor's step and settings, in their original order, held here or not.
    params: list[torch.Tensor]
    runs: list[Run]
    shelves: dict[str, Shelf] = field(default_factory=dict)

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.master, {})

    def fragments(self, tensor: torch.Tensor, slot: str, shelf: str | None = None) -> Iterator[Fragment]:
        for run in self.shelves[shelf].runs if shelf in self.shelves else self.runs:
            yield from run.fragments(tensor, slot, with_working=tensor is self.master)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's memory, outside autograd."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def window_runs(
    cuts: Sequence[Cut], offsets: Sequence[int], params: Sequence[torch.Tensor], start: int, size: int
) -> list[Run]:
    """What a window holds of parameters that lie at `offsets` in one long flat tensor."""
    runs = []
    for cut, offset, param in zip(cuts, offsets, params):
        first, stop = max(start - offset, 0), min(start + size - offset, cut.numel)
        if first < stop:
            runs.append(Run(cut, first, stop, offset + first - start, local(param).view(-1)[first:stop]))
    return runs
