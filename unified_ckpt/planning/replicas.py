"""Parameters of which several model-parallel ranks hold a copy: are the copies equal, and what if they are not?

Kernels that are not deterministic let copies drift, so a save must go on. It stores each rank's copy as well,
which makes a resume on the same layout exact. Another layout gets one copy, and is refused if they are far apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.format.layout import describe_holdings
from unified_ckpt.format.safetensors import Stager
from unified_ckpt.fragment import COPY, WEIGHT, Catalog, Fragment, Key, TensorInfo
from unified_ckpt.geometry import Box, covers_once

_FAR = 0.02  # of the largest value; rounding does not get there
_SAMPLES = 256
# A block that several ranks hold, and those ranks.
Cell = tuple[Box, tuple[int, ...]]


def gaps(comm: RankGroup, catalog: Catalog, fragments: Sequence[Fragment]) -> dict[str, float]:
    """For each parameter whose copies differ, an estimate of by how much, relative to its largest value."""
    if catalog.grid is None:
        return {}
    weights = [f for f in fragments if f.key.slot == WEIGHT and catalog.tensors[f.key].role != "buffer"]
    mine = sorted(_shared_blocks(comm, catalog, weights), key=lambda block: block[:3])
    # One digest for each set of holders keeps the message short while all is well.
    stager, digests = Stager(), {ranks: xxhash.xxh3_128() for ranks, *_ in mine}
    for ranks, _, _, view in mine:
        for chunk in stager.chunks(view):
            digests[ranks].update(chunk)
    unequal = comm.reduce({ranks: digest.digest() for ranks, digest in digests.items()}, _unequal)
    if not unequal:
        return {}
    probes = {(name, *box): _probe(stager, view) for ranks, name, box, view in mine if ranks in unequal}
    return comm.reduce(probes, _measure)


def refuse_far(found: Mapping[str, float]) -> None:
    if far := [name for name, gap in found.items() if gap > _FAR]:
        raise UnsupportedError(
            f"{some(far)} should be equal on all model-parallel ranks that hold them, and are not. If they are "
            "replicas, build them from the same seed. If they are split, say how: "
            f'unified_ckpt.declare_splits(model, {{"{far[0]}": unified_ckpt.Split(dim=...)}}).'
        )


def report(found: Mapping[str, float]) -> str:
    worst = sorted(found, key=lambda name: -found[name])
    return (
        f"The ranks' copies of {some(worst)} should be equal, and differ by up to {found[worst[0]]:.1e} of their size."
    )


def own_copies(rank: int, names: Mapping[str, float], fragments: Sequence[Fragment]) -> list[Fragment]:
    return [_as_copy(rank, fragment) for fragment in fragments if fragment.key.name in names]


def verdict(found: Mapping[str, float], same_layout: bool, strict: bool) -> tuple[list[str], list[str]]:
    """A load's problems and warnings."""
    if not found or same_layout:
        return [], [report(found) + " Each rank gets its own."] if found else []
    if strict and max(found.values()) > _FAR:
        return [report(found) + " They resume exactly on the saved layout; strict=False takes one copy."], []
    return [], [report(found) + " All ranks get one of them."]


def redirected(rank: int, fragments: Sequence[Fragment], stored: Mapping[Key, TensorInfo]) -> list[Fragment]:
    """The fragments, pointed at this rank's own copies where those were saved."""
    return [copy if (copy := _as_copy(rank, fragment)).key in stored else fragment for fragment in fragments]


def _as_copy(rank: int, fragment: Fragment) -> Fragment:
    key = Key(f"{rank}/{fragment.key}{fragment.box}", COPY)
    return replace(fragment, key=key, box=Box.whole(fragment.box.size))


def _shared_blocks(
    comm: RankGroup, catalog: Catalog, weights: list[Fragment]
) -> Iterator[tuple[tuple[int, ...], str, Box, torch.Tensor]]:
    names, cuts = describe_holdings(((f.key, f.box) for f in weights), catalog.tensors)
    all_names, names_of_rank = comm.distinct(names)
    patterns: dict[str, list[tuple[int, int]]] = {}
    for number, entries in enumerate(all_names):
        for name, _, cut in entries:
            patterns.setdefault(name, []).append((number, cut))

    def plan(all_cuts: list[Any]) -> dict[Any, Any]:
        members: list[list[int]] = [[] for _ in all_names]
        for rank, number in enumerate(names_of_rank):
            members[number].append(rank)
        cells = {}
        for pattern in set(map(tuple, patterns.values())):
            held = [(rank, Box(*box)) for n, cut in pattern for rank in members[n] for box in all_cuts[rank][cut]]
            cells[pattern] = [(*box, ranks) for box, ranks in _cells(held)]
        return cells

    cells = {
        pattern: [(Box(start, size), ranks) for start, size, ranks in found if comm.rank in ranks]
        for pattern, found in comm.reduce(cuts, plan).items()
    }
    for fragment in weights:
        for box, ranks in cells[tuple(patterns[fragment.key.name])]:
            if fragment.box.overlap(box) == box:
                yield ranks, fragment.key.name, box, fragment.view(box)


def _cells(held: list[tuple[int, Box]]) -> list[Cell]:
    holders: dict[Box, set[int]] = {}
    for rank, box in held:
        holders.setdefault(box, set()).add(rank)
    cells = [(box, tuple(sorted(ranks))) for box, ranks in holders.items() if len(ranks) > 1]
    if not covers_once(tuple(map(max, zip(*(box.stop for box in holders)))), holders):
        # ZeRO cuts each stage's copy of a tied layer in other places.
        boxes = list(holders)
        for index, box in enumerate(boxes):
            for other in boxes[:index]:
                if shared := box.overlap(other):
                    cells.append((shared, (min(holders[other]), min(holders[box]))))
    return cells


def _unequal(posts: list[dict[Any, bytes]]) -> set[Any]:
    first: dict[Any, bytes] = {}
    return {ranks for post in posts for ranks, digest in post.items() if first.setdefault(ranks, digest) != digest}


def _probe(stager: Stager, view: torch.Tensor) -> tuple[bytes, list[float]]:
    digest = xxhash.xxh3_128()
    for chunk in stager.chunks(view):
        digest.update(chunk)
    count = min(_SAMPLES, view.numel())
    places = torch.arange(count, device=view.device) * view.numel() // count
    return digest.digest(), view.take(places).float().tolist()


def _measure(posts: list[dict[Any, Any]]) -> dict[str, float]:
    first: dict[Any, Any] = {}
    largest: dict[str, float] = {}
    apart: dict[str, float] = {}
    for cell, (digest, values) in (item for post in posts for item in post.items()):
        name, (known, expected) = cell[0], first.setdefault(cell, (digest, values))
        largest[name] = max(largest.get(name, 1e-30), *map(abs, values))
        if digest != known:
            apart[name] = max(apart.get(name, 0), *(abs(a - b) for a, b in zip(values, expected)))
    return {name: gap / largest[name] for name, gap in apart.items()}
