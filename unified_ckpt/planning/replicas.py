"""Parameters and moments of which several ranks hold a copy: are the copies equal, and what if they are not?

Kernels that are not deterministic let copies drift, and some parameters are meant to be each rank's own, so a save
must go on. It stores each rank's copy as well, which makes a resume on the same layout exact. Another layout gets one
copy, and is refused if they are far apart.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.format.layout import describe_holdings
from unified_ckpt.fragment import COPY, RANK, STATE, WEIGHT, WORKING, Catalog, Fragment, Key, TensorInfo
from unified_ckpt.geometry import Box, covers_once
from unified_ckpt.planning import fingerprints
from unified_ckpt.planning.cache import reused
from unified_ckpt.planning.catalogs import is_personal
from unified_ckpt.source import Request, advise

_FAR = 0.02  # of the largest value; rounding does not get there


class _SharedBlock(NamedTuple):
    """A block of one of this rank's fragments that other ranks hold too."""

    key: Key
    box: Box
    # The number of the set of ranks that hold it, and whether this rank is the first of those.
    holders: int
    is_first: bool
    # The fragment's place among those that are compared.
    fragment: int

    @property
    def label(self) -> tuple[Any, ...]:
        return self.holders, *self.key, *self.box


def is_compared(key: Key, tensors: dict[Key, TensorInfo]) -> bool:
    """Buffers and small state are expected to differ, and are compared whole."""
    return tensors[key].role != "buffer" and key.slot not in (STATE, RANK, COPY) and not is_personal(key, tensors)


def find_gaps(
    comm: RankGroup, catalog: Catalog, fragments: Sequence[Fragment], cache: dict[str, Any]
) -> dict[Key, float]:
    """For each tensor whose copies differ, an estimate of by how much, relative to its largest value."""
    if comm.size == 1:
        return {}
    compared = [fragment for fragment in fragments if is_compared(fragment.key, catalog.tensors)]
    holdings = [(fragment.key, fragment.box) for fragment in compared]
    shapes = [catalog.tensors[key].shape for key, _ in holdings]
    blocks = reused(comm, cache, "replicas", (holdings, shapes), lambda comm: _shared_blocks(comm, catalog, holdings))
    if blocks is None:
        return {}
    views = {block: compared[block.fragment].view(block.box) for block in blocks}
    # Optimizer state follows from gradients, so it differs all over, or its weight differs too.
    thorough = [block.key.slot in (WEIGHT, WORKING) for block in blocks]
    prints = dict(zip(blocks, fingerprints.fingerprints(list(views.values()), thorough)))
    # One digest for each set of holders keeps the message short while all is well.
    digests = {block.holders: xxhash.xxh3_128() for block in blocks}
    for block in blocks:
        digests[block.holders].update(prints[block])
    unequal = comm.reduce({holders: digest.digest() for holders, digest in digests.items()}, _unequal)
    if not unequal:
        return {}
    suspects = {block: view for block, view in views.items() if block.holders in unequal}
    return _measure(comm.unguessed, suspects, prints)


def as_section(gaps: Mapping[Key, float]) -> dict[str, float]:
    """A weight goes by its name, and optimizer state by its slot and name."""
    return {key.name if key.slot == WEIGHT else str(key): gap for key, gap in gaps.items()}


def refuse_far(gaps: Mapping[str, float]) -> None:
    """At the start of a model-parallel job, far copies are as a rule the shares of a split that was not declared."""
    if far := [name for name, gap in gaps.items() if gap > _FAR]:
        raise UnsupportedError(
            f"{some(far)} should be equal on all model-parallel ranks that hold them, and are not. If they are "
            "replicas, build them from the same seed. If they are split, say how: "
            f'unified_ckpt.declare_splits(model, {{"{far[0]}": unified_ckpt.Split(dim=...)}}).'
        )


def report(gaps: Mapping[str, float]) -> str:
    weights_first = sorted(gaps, key=lambda name: ("/" in name, -gaps[name]))
    return f"The ranks' copies of {some(weights_first)} differ, by up to {max(gaps.values()):.1e} of their size."


def verdict(gaps: Mapping[str, float], same_cuts: bool, request: Request) -> tuple[list[str], list[str]]:
    """A load's problems and warnings."""
    if not request.optimizer:
        gaps = {
            name: gap for name, gap in gaps.items() if not name.startswith(("optimizer.", "opaque.")) or "/" not in name
        }
    if not gaps:
        return [], []
    if same_cuts:
        return [], [f"{report(gaps)} Each rank gets its own."]
    if max(gaps.values()) <= _FAR or request.rank_state == "first" or not request.strict:
        return [], [f"{report(gaps)} All ranks get one of them."]
    advice = advise(request.spelling.first_rank_state, "Or, to give all ranks the first rank's, {}.")
    return [f"{report(gaps)} Resume on the saved layout, where each rank gets its own.{advice}"], []


def copies_to_store(
    rank: int, catalog: Catalog, names: Collection[str], fragments: Sequence[Fragment]
) -> tuple[list[Fragment], set[Key]]:
    """How this rank keeps its own of these names: further fragments, and the whole tensors that it compares in full.

    The second way adds nothing to the manifest, and needs all that hold the tensor to hold it whole.
    """
    blocks, whole = [], set()
    for fragment in fragments:
        if fragment.key.name in names and is_compared(fragment.key, catalog.tensors):
            if catalog.grid is None and fragment.box.size == catalog.tensors[fragment.key].shape:
                whole.add(fragment.key)
            else:
                blocks.append(_as_copy(rank, fragment))
    return blocks, whole


def redirected(rank: int, fragments: Sequence[Fragment], stored: Mapping[Key, TensorInfo]) -> list[Fragment]:
    """The fragments, pointed at this rank's own copies where those were saved."""
    return [copy if (copy := _as_copy(rank, fragment)).key in stored else fragment for fragment in fragments]


def _as_copy(rank: int, fragment: Fragment) -> Fragment:
    key = Key(f"{rank}/{fragment.key}{fragment.box}", COPY)
    return replace(fragment, key=key, box=Box.whole(fragment.box.size))


def _shared_blocks(comm: RankGroup, catalog: Catalog, holdings: list[tuple[Key, Box]]) -> list[_SharedBlock] | None:
    """This rank's, in an order that all their holders share. None if no rank has any."""
    names, boxes = describe_holdings(holdings, catalog.tensors)
    all_names, names_of_rank = comm.distinct(names)
    # Tensors with one pattern are held alike: by the ranks with these lists of names, under these numbers.
    patterns: dict[Key, list[tuple[int, int]]] = {}
    for number, entries in enumerate(all_names):
        for name, slot, boxes_number in entries:
            patterns.setdefault(Key(name, slot), []).append((number, boxes_number))

    def plan(all_boxes: list[Any]) -> Any:
        members: list[list[int]] = [[] for _ in all_names]
        for rank, number in enumerate(names_of_rank):
            members[number].append(rank)
        holder_sets: dict[tuple[int, ...], int] = {}
        overlaps = {}
        for pattern in dict.fromkeys(map(tuple, patterns.values())):
            held = [(rank, Box(*box)) for n, cut in pattern for rank in members[n] for box in all_boxes[rank][cut]]
            overlaps[pattern] = [
                (*box, holder_sets.setdefault(ranks, len(holder_sets))) for box, ranks in _overlaps(held)
            ]
        return list(holder_sets), overlaps

    holder_sets, overlaps = comm.reduce(boxes, plan)
    if not holder_sets:
        return None
    mine = {number: ranks[0] == comm.rank for number, ranks in enumerate(holder_sets) if comm.rank in ranks}
    my_overlaps = {
        pattern: [(Box(start, size), holders) for start, size, holders in found if holders in mine]
        for pattern, found in overlaps.items()
    }
    return sorted(
        _SharedBlock(key, box, holders, mine[holders], place)
        for place, (key, held) in enumerate(holdings)
        for box, holders in my_overlaps[tuple(patterns[key])]
        if held.overlap(box) == box
    )


def _overlaps(held: list[tuple[int, Box]]) -> list[tuple[Box, tuple[int, ...]]]:
    """The blocks of one tensor that several ranks hold, and those ranks."""
    holders: dict[Box, set[int]] = {}
    for rank, box in held:
        if box.volume:
            holders.setdefault(box, set()).add(rank)
    found = [(box, tuple(sorted(ranks))) for box, ranks in holders.items() if len(ranks) > 1]
    shape = tuple(map(max, zip(*(box.stop for box in holders))))
    if len(holders) > 1 and not covers_once(shape, holders):
        # ZeRO cuts each stage's copy of a tied layer in other places.
        boxes = list(holders)
        for index, box in enumerate(boxes):
            for other in boxes[:index]:
                if shared := box.overlap(other):
                    found.append((shared, tuple(sorted({min(holders[other]), min(holders[box])}))))
    return found


def _unequal(posts: list[dict[int, bytes]]) -> set[int]:
    first: dict[int, bytes] = {}
    return {
        holders for post in posts for holders, digest in post.items() if first.setdefault(holders, digest) != digest
    }


def _measure(
    comm: RankGroup, views: dict[_SharedBlock, torch.Tensor], prints: dict[_SharedBlock, bytes]
) -> dict[Key, float]:
    """Only a block's first holder sends anything of it. The others compare, and report by tensor."""
    first_prints = comm.reduce({block.label: prints[block] for block in views if block.is_first}, _joined)
    differing = [block for block in views if prints[block] != first_prints[block.label]]
    keys = {Key(*key) for key in comm.union(sorted({tuple(block.key) for block in differing}))}
    probes = {block: fingerprints.probe(view) for block, view in views.items() if block.key in keys}
    first_probes = comm.reduce({block.label: probe for block, probe in probes.items() if block.is_first}, _joined)
    measured = [
        (tuple(block.key), *fingerprints.distance(probes[block], first_probes[block.label])) for block in probes
    ]

    def relative(posts: list[list[Any]]) -> dict[Any, float]:
        apart: dict[Any, float] = {}
        largest: dict[Any, float] = {}
        for key, gap, size in (item for post in posts for item in post):
            apart[key] = max(apart.get(key, 0.0), gap)
            largest[key] = max(largest.get(key, 1e-30), size)
        return {key: gap / largest[key] for key, gap in apart.items()}

    return {Key(*key): gap for key, gap in comm.reduce(measured, relative).items()}


def _joined(posts: list[dict[Any, Any]]) -> dict[Any, Any]:
    return {key: value for post in posts for key, value in post.items()}
