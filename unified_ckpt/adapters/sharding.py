"""Where a rank's tensors lie in the whole ones. Model parallelism makes a `Cut`; flat sharding makes a `Run` of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
import xxhash
from torch.distributed.tensor import DTensor

from unified_ckpt.conventions.optimizers import is_scratch
from unified_ckpt.fragment import CUT, Fragment, Key
from unified_ckpt.geometry import Box, Shape, flat_boxes

# Ranges of a whole tensor along one dimension, in the order in which a rank holds them.
Spans = Sequence[range]


class Block(NamedTuple):
    """The block `local` of a module's tensor is the block `box` of the whole tensor `name`."""

    name: str
    shape: Shape
    box: Box
    local: Box
    # Where the two are arranged differently: for each dimension of the whole, the local one. Others have size 1.
    axes: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        # `cut_name` hashes this text, and checkpoints hold the digests, so it must never change.
        box, held = (f"Box(start={box.start!r}, size={box.size!r})" for box in (self.box, self.local))
        return f"Part(name={self.name!r}, shape={self.shape!r}, box={box}, local={held}, axes={self.axes!r})"

    def place(self, block: Box) -> Box:
        """Where a block of the local tensor lies in the whole."""
        if self.axes is None:
            return block.moved(self.local.start, self.box.start)
        start = tuple(at + block.start[axis] - self.local.start[axis] for at, axis in zip(self.box.start, self.axes))
        return Box(start, tuple(block.size[axis] for axis in self.axes))

    def turned(self, view: torch.Tensor) -> torch.Tensor:
        if self.axes is None:
            return view
        dropped = [axis for axis in range(view.ndim) if axis not in self.axes]
        return view.permute(*dropped, *self.axes)[(0,) * len(dropped)]


class Cut(NamedTuple):
    """A tensor as this rank's module sees it. What no block covers is padding."""

    shape: Shape
    blocks: tuple[Block, ...]

    def __repr__(self) -> str:
        # As fixed as that of a `Block`.
        return f"Cut(shape={self.shape!r}, parts={self.blocks!r})"

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> Cut:
        box = Box.whole(shape)
        return cls(box.size, (Block(name, box.size, box, box),))

    @classmethod
    def of_spans(cls, name: str, whole: Sequence[int], spans: Mapping[int, Spans]) -> Cut:
        """The tensor made by joining `spans` in the dimensions that have them."""
        held = [spans.get(dim, [range(size)]) for dim, size in enumerate(whole)]
        placed = [zip(ranges, itertools.accumulate(map(len, ranges), initial=0)) for ranges in held]
        parts = []
        for corner in itertools.product(*placed):
            size = tuple(len(span) for span, _ in corner)
            box = Box(tuple(span.start for span, _ in corner), size)
            parts.append(Block(name, tuple(whole), box, Box(tuple(at for _, at in corner), size)))
        return cls(tuple(sum(map(len, ranges)) for ranges in held), tuple(parts))

    def is_whole(self, shape: Sequence[int]) -> bool:
        """Whether it is all of one whole tensor of that shape."""
        return bool(self.blocks) and self == Cut.whole(self.blocks[0].name, shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def padded(self) -> bool:
        return sum(part.local.volume for part in self.blocks) < self.numel

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.blocks))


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
        for block, views in self._blocks(tensor, with_working):
            for part in self.cut.blocks:
                if shared := part.local.overlap(block):
                    index = ... if shared == block else shared.slices(block)
                    yield Fragment(Key(part.name, slot), part.place(shared), *(part.turned(v[index]) for v in views))

    def padding(self, tensor: torch.Tensor, with_working: bool = False) -> Iterator[torch.Tensor]:
        for block, views in self._blocks(tensor, with_working) if self.cut.padded else ():
            left = [block]
            for part in self.cut.blocks:
                left = [rest for box in left for rest in box.without(part.local)]
            yield from (view[box.slices(block) or ...] for box in left for view in views)

    def _blocks(self, tensor: torch.Tensor, with_working: bool) -> Iterator[tuple[Box, list[torch.Tensor]]]:
        data, used = local(tensor), 0
        for block in flat_boxes(self.cut.shape, self.start, self.stop):
            views = [self._block(data, self.offset + used, block)]
            if with_working and self.working is not None:
                views.append(self._block(self.working, used, block))
            used += block.volume
            yield block, views

    def _block(self, tensor: torch.Tensor, offset: int, block: Box) -> torch.Tensor:
        # A tensor in its own shape may be channels-last, which has no flat view.
        if block.size == tensor.shape == self.cut.shape:
            return tensor
        return tensor.view(-1)[offset : offset + block.volume].view(block.size)


class StateLayout(NamedTuple):
    """The arrangement of one kind of optimizer state, where it is not the master's."""

    runs: list[Run]
    numel: int
    dtype: torch.dtype


@dataclass
class FlatParameter:
    """One tensor that an optimizer steps: a parameter, its master, or a flat shard of many masters."""

    master: torch.Tensor
    # The optimizer that holds the tensor's state, and the parameter group that holds its settings.
    optimizer: Any
    group: dict[str, Any]
    # All parameters that share the tensor's step and settings, in their original order, held here or not.
    params: list[torch.Tensor]
    # Where this rank's pieces of those lie in the tensor.
    runs: list[Run]
    # The slots of state that are arranged otherwise.
    state_layouts: dict[str, StateLayout] = field(default_factory=dict)
    # Whether the group lists the tensor between steps. ZeRO-3's do not.
    listed: bool = True

    @classmethod
    def of(cls, param: torch.Tensor, cut: Cut, optimizer: Any, group: dict[str, Any]) -> FlatParameter:
        """A parameter that is stepped itself."""
        return cls(param, optimizer, group, [param], [Run.whole(cut)])

    @property
    def has_master(self) -> bool:
        return self.master is not self.params[0]

    @property
    def stepped_elsewhere(self) -> bool:
        """Whether another rank holds all its state, as under ZeroRedundancyOptimizer."""
        return not self.runs and not self.has_master

    @property
    def resting(self) -> bool:
        """Whether it is in no group now, and the optimizer only keeps its state."""
        return "params" not in self.group

    def cut_name(self) -> str:
        """Equal in two jobs only if this tensor holds the same elements in the same places."""
        if len(self.runs) == 1:
            run = self.runs[0]
            if run.cut.is_whole(self.master.shape) and (run.start, run.stop) == (0, run.cut.numel):
                return run.cut.names[0]
        # Checkpoints hold these digests, so the text must never change.
        places = [(run.cut, run.start, run.stop, run.offset) for run in self.runs]
        return CUT + xxhash.xxh3_64_hexdigest(repr((tuple(self.master.shape), places)).encode())

    def is_shaped_like(self, slot: str, value: Any) -> TypeGuard[torch.Tensor]:
        """Whether a value of state is a dense tensor with an element for each of those that the slot stands for."""
        if isinstance(self.master, DTensor):
            if not (isinstance(value, DTensor) and value.placements == self.master.placements):
                return False
        elif isinstance(value, DTensor) or not isinstance(value, torch.Tensor):
            return False
        shape = (self.state_layouts[slot].numel,) if slot in self.state_layouts else self.master.shape
        return value.shape == shape and value.layout == torch.strided and type(local(value)) is torch.Tensor

    @property
    def state(self) -> dict[str, Any]:
        state = getattr(self.optimizer, "state", {}).get(self.master, {})
        return {slot: value for slot, value in state.items() if not is_scratch(slot)}

    def set_state(self, state: dict[str, Any]) -> None:
        if state:
            self.optimizer.state[self.master] = state
        else:
            self.optimizer.state.pop(self.master, None)

    def new_moment(self, slot: str, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_like(self.master, dtype=dtype, requires_grad=False)

    def fragments(self, tensor: torch.Tensor, slot: str, state_layout: str | None = None) -> Iterator[Fragment]:
        for run in self.state_layouts[state_layout].runs if state_layout in self.state_layouts else self.runs:
            yield from run.fragments(tensor, slot)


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
