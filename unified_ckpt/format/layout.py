"""How whole tensors are cut into stored boxes, and which rank writes each box."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from unified_ckpt.errors import UnsupportedError
from unified_ckpt.fragment import Key, TensorInfo
from unified_ckpt.geometry import Box, Shape, covers_once

# One rank's holdings, as plain data. The names are alike on many ranks and travel once; only the cuts differ.
Names = list[tuple[str, str, int]]  # name, slot, index into the cuts
BoxLists = list[list[tuple[Shape, Shape]]]


@dataclass
class Layout:
    """Boxes that cover a tensor once, and the rank of each. Tensors that are cut alike share one."""

    shape: Shape
    boxes: list[Box]
    ranks: list[int]
    _found: dict[Box, list[tuple[int, Box]]] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_columns(cls, shape: Sequence[int], ranks: list[int], starts: list[int], sizes: list[int]) -> Layout:
        n = len(shape)
        boxes = [Box(tuple(starts[i * n : i * n + n]), tuple(sizes[i * n : i * n + n])) for i in range(len(ranks))]
        return cls(tuple(shape), boxes, ranks)

    def columns(self) -> dict[str, Any]:
        return {
            "shape": list(self.shape),
            "ranks": self.ranks,
            "starts": [a for box in self.boxes for a in box.start],
            "sizes": [n for box in self.boxes for n in box.size],
        }

    def overlapping(self, wanted: Box) -> list[tuple[int, Box]]:
        """The rank and the stored box of everything that overlaps `wanted`."""
        if wanted not in self._found:
            starts, stops = self._bounds
            hits = np.flatnonzero(((starts < wanted.stop) & (stops > wanted.start)).all(axis=1))
            self._found[wanted] = [(self.ranks[i], self.boxes[i]) for i in hits] if wanted.volume else []
        return self._found[wanted]

    def of_rank(self, rank: int) -> list[Box]:
        return self._by_rank.get(rank, [])

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        table = np.array(self.boxes, np.int64).reshape(len(self.boxes), 2, len(self.shape))
        return table[:, 0], table[:, 0] + table[:, 1]

    @cached_property
    def _by_rank(self) -> dict[int, list[Box]]:
        boxes: dict[int, list[Box]] = {}
        for rank, box in zip(self.ranks, self.boxes):
            boxes.setdefault(rank, []).append(box)
        return boxes


def describe_holdings(held: Iterable[tuple[Key, Box]], tensors: Mapping[Key, TensorInfo]) -> tuple[Names, BoxLists]:
    boxes: dict[Key, list[Box]] = {}
    for key, box in held:
        boxes.setdefault(key, []).append(box)
    cuts: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    names = [(*key, cuts.setdefault((tensors[key].shape, tuple(cut)), len(cuts))) for key, cut in boxes.items()]
    return names, [[(box.start, box.size) for box in cut] for _, cut in cuts]


def plan_layouts(
    tensors: Mapping[Key, TensorInfo], names: Sequence[Names], names_of_rank: Sequence[int], cuts: Sequence[BoxLists]
) -> tuple[list[Layout], list[int]]:
    """Give every element one writer, spreading replicas over their holders.

    Returns the distinct layouts and the number of each tensor's. The work grows with layouts times ranks.
    """
    members: list[list[int]] = [[] for _ in names]
    for rank, number in enumerate(names_of_rank):
        members[number].append(rank)
    patterns: dict[Key, list[tuple[int, int]]] = {key: [] for key in tensors}
    for number, entries in enumerate(names):
        for name, slot, cut in entries:
            patterns[Key(name, slot)].append((number, cut))

    choices: dict[Any, _Choice] = {}
    chosen: dict[Key, _Choice] = {}
    for key, pattern in patterns.items():
        shape = tensors[key].shape
        if (shape, *pattern) not in choices:
            held = ((rank, Box(*box)) for number, cut in pattern for rank in members[number] for box in cuts[rank][cut])
            choices[(shape, *pattern)] = _Choice(key, shape, held)
        chosen[key] = choices[(shape, *pattern)]

    load = np.zeros(len(cuts), np.int64)
    layouts: list[Layout] = []
    numbers: dict[Any, int] = {}
    number_of: dict[Key, int] = {}
    # Tensors with one holder go first and then the largest, so that the small ones can even out the load.
    for key in sorted(tensors, key=lambda key: (chosen[key].copies > 1, -tensors[key].nbytes)):
        choice = chosen[key]
        copy = choice.take_least_loaded(load, tensors[key].dtype.itemsize)
        if (choice, copy) not in numbers:
            numbers[choice, copy] = len(layouts)
            layouts.append(Layout(tensors[key].shape, choice.boxes, choice.writers[copy].tolist()))
        number_of[key] = numbers[choice, copy]
    return layouts, [number_of[key] for key in tensors]


class _Choice:
    """Disjoint boxes that cover a tensor, and the sets of ranks that could write them."""

    def __init__(self, key: Key, shape: Shape, held: Iterable[tuple[int, Box]]) -> None:
        holders: dict[Box, list[int]] = {}
        for rank, box in held:
            if box.volume:
                holders.setdefault(box, []).append(rank)
        if not covers_once(shape, holders):
            holders = _disjoint(holders)
            if not covers_once(shape, holders):
                covered = sum(box.volume for box in holders)
                raise UnsupportedError(f"The ranks hold {covered:,} elements of {key}, whose shape is {shape}.")
        self.boxes = list(holders)
        self.copies = max(map(len, holders.values()), default=1)
        self.volumes = np.array([box.volume for box in holders], np.int64)
        self.writers = np.array(
            [[ranks[copy % len(ranks)] for ranks in holders.values()] for copy in range(self.copies)], np.int64
        )

    def take_least_loaded(self, load: np.ndarray, itemsize: int) -> int:
        copy = int(load[self.writers].sum(axis=1).argmin()) if self.copies > 1 else 0
        np.add.at(load, self.writers[copy], self.volumes * itemsize)
        return copy


def _disjoint(holders: dict[Box, list[int]]) -> dict[Box, list[int]]:
    """Trim replicas that are cut in different places."""
    kept: dict[Box, list[int]] = {}
    for box, ranks in holders.items():
        parts = [box]
        for earlier in kept:
            parts = [rest for part in parts for rest in part.without(earlier)]
        kept.update(dict.fromkeys(parts, ranks))
    return kept
