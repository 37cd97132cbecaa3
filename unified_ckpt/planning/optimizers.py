"""The ranks' optimizers as one. What is equal on all ranks is stored once. Where they differ, each keeps its own."""

from __future__ import annotations

import marshal
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.optimizers import LOCAL_SETTINGS, merge_groups
from unified_ckpt.format import small_state
from unified_ckpt.fragment import MOMENT, WEIGHT, Capture, Fragment, Key, OptimizerInfo, TensorInfo

# For each name, the slots of its elementwise state and their dtypes' names.
Moments = dict[str, dict[str, str]]


def merge(comm: RankGroup, capture: Capture) -> OptimizerInfo | None:
    """The whole job's optimizer, with the first holder's values. Adds to the capture what this rank must also store."""
    mine, my_moments = capture.optimizer, _moments_of(capture)
    parts, all_alike = _first_of_each_kind(comm, mine, my_moments)
    if not parts:
        return None
    merged = _joined([info for info, _ in parts])
    mine = mine or OptimizerInfo(shared=merged.shared)
    if merged.opaque_names:
        # Under ZeRO these are each rank's own, so they travel apart from the long lists of names.
        values, _ = _first_with_each(
            comm, list(mine.opaque_values), small_state.encode(mine.opaque_values, "optimizer")
        )
        for _, data in reversed(values):
            merged.opaque_values |= _decoded(data)
    elif all_alike:
        return merged
    moments: Moments = {}
    for _, theirs in parts:
        for name, slots in theirs.items():
            moments[name] = slots | moments.get(name, {})
    lacking = {name: moments.get(name, {}).keys() - my_moments.get(name, {}) for name in capture.optimizer_held}
    found = {
        *_differences(mine, merged, capture.optimizer_held),
        *(slot for slots in lacking.values() for slot in slots),
    }
    if differences := sorted(comm.union(sorted(found))):
        _fill_with_zeros(capture, lacking, moments)
        capture.states[sections.RANK_OPTIMIZER] = {
            "differences": differences,
            "cuts": capture.optimizer_cuts(),
            "optimizer": vars(mine),
            "moments": {name: list(slots) for name, slots in my_moments.items()},
        }
    return merged


def _moments_of(capture: Capture) -> Moments:
    moments: Moments = {}
    for (name, slot), info in capture.catalog.tensors.items():
        if slot.startswith(MOMENT):
            moments.setdefault(name, {})[slot.removeprefix(MOMENT)] = str(info.dtype).removeprefix("torch.")
    return moments


def _first_of_each_kind(
    comm: RankGroup, mine: OptimizerInfo | None, moments: Moments
) -> tuple[list[tuple[OptimizerInfo, Moments]], bool]:
    """Among ranks that list the same names, the first speaks for all. Also whether all ranks are equal."""
    names, values = None, b""
    if mine is not None:
        names = ([group["params"] for group in mine.groups], list(mine.scalars), list(mine.opaque_names), moments)
        common = replace(mine, scalars=_pooled(mine.scalars), opaque_values={})
        values = small_state.encode(vars(common), "optimizer")
    parts, all_alike = _first_with_each(comm, names, values)
    if all_alike and mine is not None:
        return [(OptimizerInfo(**small_state.copied(vars(common))), moments)], True
    return [(OptimizerInfo(**_decoded(data)), theirs[-1]) for theirs, data in parts if data], all_alike


def _first_with_each(comm: RankGroup, names: Any, values: bytes) -> tuple[list[tuple[Any, bytes]], bool]:
    """The names and values of the first rank with each list of names, and whether all ranks have the same of both.

    Values that differ by rank thus never make a message grow with names times ranks.
    """
    digests = xxhash.xxh3_128_digest(marshal.dumps(names, 2)), xxhash.xxh3_128_digest(values)

    def choose(posts: list[tuple[bytes, bytes]]) -> list[int] | None:
        first = {of_names: rank for rank, (of_names, _) in reversed(list(enumerate(posts)))}
        return None if len(set(posts)) == 1 else list(first.values())

    speakers = comm.reduce(digests, choose)
    if speakers is None:
        return [(names, values)], True
    spoken = comm.unguessed.all_gather((names, values) if comm.rank in speakers else None)
    return [post for post in spoken if post is not None], False


def _decoded(data: bytes) -> Any:
    return small_state.decode(data, "The optimizer's state")


def _joined(parts: list[OptimizerInfo]) -> OptimizerInfo:
    merged = OptimizerInfo(parts[0].kind, shared=parts[0].shared)
    for part in parts:
        merged.scalars = part.scalars | merged.scalars
        merged.opaque_names |= {
            name: slots for name, slots in part.opaque_names.items() if name not in merged.opaque_names
        }
    numbered = [(number, group) for part in parts for number, group in enumerate(part.groups)]
    number_of = {name: number for number, group in reversed(numbered) for name in group["params"]}
    merged.groups = sorted(merge_groups(numbered), key=lambda group: number_of[group["params"][0]])
    return replace(merged, scalars=_pooled(merged.scalars))


def _differences(mine: OptimizerInfo, merged: OptimizerInfo, held: set[str]) -> Iterator[str]:
    """The slots and settings of which this rank has other values than those that are stored for all."""
    yield from _unequal(mine.shared, merged.shared)
    for cut, values in mine.opaque_values.items():
        yield from _unequal(values, merged.opaque_values[cut])
    for name in held:
        yield from _unequal(mine.scalars.get(name, {}), merged.scalars.get(name, {}))
        yield from {*mine.opaque_names.get(name, ())} ^ {*merged.opaque_names.get(name, ())}
    group_of = merged.group_of()
    for group in mine.groups:
        for number in {group_of[name] for name in held.intersection(group["params"])}:
            yield from (key for key in _unequal(group, merged.groups[number]) if key not in LOCAL_SETTINGS)


def _unequal(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> list[str]:
    both = first.keys() & second.keys()
    return [str(key) for key in {**first, **second} if key not in both or _exact(first[key]) != _exact(second[key])]


def _exact(value: Any) -> Any:
    """Something that is equal for equal values, NaN included."""
    if isinstance(value, dict):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    return repr(value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value)


def _fill_with_zeros(capture: Capture, lacking: Mapping[str, set[str]], moments: Moments) -> None:
    """Complete a moment that only other ranks have, such as one that Prodigy keeps as a scalar where it is zero."""
    for weight in [fragment for fragment in capture.fragments if fragment.key.slot == WEIGHT]:
        for slot in sorted(lacking.get(weight.key.name, ())):
            key, dtype = Key(weight.key.name, MOMENT + slot), getattr(torch, moments[weight.key.name][slot])
            capture.catalog.tensors[key] = TensorInfo(capture.catalog.tensors[weight.key].shape, dtype)
            capture.fragments.append(Fragment(key, weight.box, torch.zeros(weight.box.size, dtype=dtype, device="cpu")))


def _pooled(scalars: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """One tensor for each value. A `step` of its own for every parameter would take most of a save's planning."""
    pool: dict[Any, torch.Tensor] = {}

    @cache
    def first(tensor: torch.Tensor) -> torch.Tensor:
        return pool.setdefault((tensor.dtype, tensor.shape, repr(tensor.item())), tensor)

    return {
        name: {slot: first(value) if torch.is_tensor(value) else value for slot, value in values.items()}
        for name, values in scalars.items()
    }
