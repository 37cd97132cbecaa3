"""Spreading work evenly."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def balance(items: Iterable[T], bins: int, size: Callable[[T], int]) -> list[list[T]]:
    """Put each item, largest first, into the lightest bin. Ties go by order, so all ranks get one result."""
    filled: list[list[T]] = [[] for _ in range(bins)]
    loads = [(0, number) for number in range(bins)]
    for item in sorted(items, key=size, reverse=True):
        load, number = loads[0]
        filled[number].append(item)
        heapq.heapreplace(loads, (load + size(item), number))
    return filled
