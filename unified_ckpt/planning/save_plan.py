"""The ranks agree on who writes each part of the job's state."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from unified_ckpt.comm import RankGroup, guessing
from unified_ckpt.conventions import sections
from unified_ckpt.format import small_state
from unified_ckpt.format.layout import Layout, describe_holdings, plan_layouts
from unified_ckpt.format.safetensors import Stager, as_bytes, from_bytes
from unified_ckpt.fragment import (
    RANK,
    STATE,
    WEIGHT,
    WORKING,
    Capture,
    Catalog,
    Fragment,
    Key,
    OptimizerInfo,
    TensorInfo,
)
from unified_ckpt.geometry import Box
from unified_ckpt.planning import optimizers, replicas
from unified_ckpt.planning.cache import reused
from unified_ckpt.planning.catalogs import is_personal, merge_catalogs
from unified_ckpt.planning.edits import edited_names


@dataclass
class SavePlan:
    """The whole job's tensors and layouts, and this rank's part in them."""

    # All ranks' tensors, sections of small state included.
    catalog: Catalog
    # All ranks' optimizers as one, or None if none is saved.
    optimizer: OptimizerInfo | None
    # The distinct ways in which tensors are cut among their writers, and each tensor's place in that list.
    layouts: list[Layout]
    layout_numbers: dict[Key, int]
    # What this rank could write. The layouts say which of it it does.
    held: dict[Key, list[Fragment]]
    # This rank's whole copies that differ from the first holder's, and the keys for which any rank's do.
    own: list[Fragment]
    varies: set[Key]
    # In a model-parallel job: the weights whose replicas differ, and by how much.
    gaps: dict[str, float] = field(default_factory=dict)
    # This rank's sections of small state, with those that planning has added.
    states: dict[str, Any] = field(default_factory=dict)
    # As `Capture.began_not_finite`.
    began_not_finite: Collection[str] = ()

    def layout(self, key: Key) -> Layout:
        return self.layouts[self.layout_numbers[key]]

    def view(self, key: Key, box: Box) -> torch.Tensor:
        """The live memory of a box that this rank holds."""
        return next(held.view(box) for held in self.held[key] if held.box == box or held.box.overlap(box) == box)


def plan_save(comm: RankGroup, capture: Capture) -> SavePlan:
    """All ranks call. The capture is left as it is. While the job's layout stays, this takes one exchange."""
    edited = edited_names(capture.fragments)
    memory = capture.plan_cache.setdefault("exchanges", guessing.Memory())
    return guessing.guessed(comm, memory, lambda comm: _plan(comm, capture, edited))


def _plan(comm: RankGroup, capture: Capture, edited: set[str]) -> SavePlan:
    mine = replace(capture.catalog, tensors=dict(capture.catalog.tensors), step=None)
    step = capture.catalog.step
    capture = replace(capture, catalog=mine, fragments=list(capture.fragments), states=dict(capture.states))
    optimizer = optimizers.merge(comm, capture)
    if optimizer and comm.rank == 0:
        capture.states[sections.OPTIMIZER] = vars(optimizer)
    _add_edited_copies(capture, set(comm.union(sorted(edited))))

    gaps = replicas.find_gaps(comm, mine, capture.fragments, capture.plan_cache)
    by_rank = {key.name for key in gaps}
    if gaps:
        comm.warn(f"{replicas.report(replicas.as_section(gaps))} Each rank's is saved.")
        capture.states[sections.REPLICAS] = replicas.as_section(gaps)
    copies, compared_whole = replicas.copies_to_store(comm.rank, mine, by_rank, capture.fragments)
    _add(capture, copies)

    fragments, own, varies = _first_copies(comm, mine.tensors, capture.fragments, compared_whole)
    catalog = merge_catalogs(comm, mine)
    catalog.by_rank = by_rank
    layouts, numbers = _layouts(comm, catalog.tensors, fragments, capture.plan_cache)
    weight_gaps = {key.name: gap for key, gap in gaps.items() if key.slot == WEIGHT and catalog.grid}
    plan = SavePlan(catalog, optimizer, layouts, numbers, {}, own, varies, weight_gaps, capture.states)
    for fragment in fragments:
        plan.held.setdefault(fragment.key, []).append(fragment)
    plan.began_not_finite = capture.began_not_finite
    _add_sections(comm.unguessed, plan, step)
    return plan


def _add_sections(comm: RankGroup, plan: SavePlan, step: int | None) -> None:
    """Settle the step and the small state, which change with every save. A section's first holder writes it."""
    mine = {fragment.key.name: fragment for fragment in _section_fragments(plan.states)}
    digests = {name: (len(held.data), xxhash.xxh3_128_digest(as_bytes(held.data))) for name, held in mine.items()}

    def compare(posts: list[Any]) -> Any:
        first: dict[str, tuple[int, int, bytes]] = {}
        varying = set()
        for rank, (_, held) in enumerate(posts):
            for name, (length, digest) in held.items():
                if first.setdefault(name, (rank, length, digest))[2] != digest:
                    varying.add(name)
        return posts[0][0], first, varying

    plan.catalog.step, first, varying = comm.reduce((step, digests), compare)
    for name, (writer, length, digest) in first.items():
        key, shape = Key(name, STATE), (length,)
        plan.catalog.tensors[key] = TensorInfo(shape, torch.uint8)
        plan.layout_numbers[key] = len(plan.layouts)
        plan.layouts.append(Layout(shape, [Box.whole(shape)], [writer]))
        if writer == comm.rank:
            plan.held[key] = [mine[name]]
        elif name in mine and digests[name][1] != digest:
            plan.own.append(mine[name])
    plan.varies.update(Key(name, STATE) for name in varying)


def _section_fragments(states: dict[str, Any]) -> list[Fragment]:
    if (name := sections.CLIENT_STATE) in states:
        states = states | {name: small_state.simplified(states[name], name)}
    fragments = []
    for name, encoded in small_state.encode_sections(states).items():
        data = from_bytes(bytearray(encoded), torch.uint8)
        fragments.append(Fragment(Key(name, STATE), Box.whole(data.shape), data))
    return fragments


def _add(capture: Capture, wholes: list[Fragment]) -> None:
    capture.catalog.tensors |= {whole.key: TensorInfo(whole.box.size, whole.data.dtype) for whole in wholes}
    capture.fragments += wholes


def _layouts(
    comm: RankGroup, tensors: dict[Key, TensorInfo], fragments: list[Fragment], cache: dict[str, Any]
) -> tuple[list[Layout], dict[Key, int]]:
    common = {key: info for key, info in tensors.items() if not is_personal(key, tensors)}
    holdings = [(fragment.key, fragment.box) for fragment in fragments if fragment.key in common]
    inputs = (list(common.items()), holdings)
    planned, planned_numbers = reused(comm, cache, "layouts", inputs, lambda comm: _plan_common(comm, common, holdings))
    layouts, numbers = list(planned), dict(zip(common, planned_numbers))
    # A personal tensor is written whole by the first rank that has it.
    personal = comm.all_gather([tuple(fragment.key) for fragment in fragments if fragment.key not in common])
    alike: dict[tuple[Any, int], int] = {}
    for rank, keys in enumerate(personal):
        for key in (Key(*key) for key in keys):
            shape = tensors[key].shape
            if key not in numbers:
                numbers[key] = alike.setdefault((shape, rank), len(layouts))
            if numbers[key] == len(layouts):
                layouts.append(Layout(shape, [Box.whole(shape)], [rank]))
    return layouts, {key: numbers[key] for key in tensors}


def _plan_common(
    comm: RankGroup, tensors: dict[Key, TensorInfo], holdings: list[tuple[Key, Box]]
) -> tuple[list[Layout], list[int]]:
    names, boxes = describe_holdings(holdings, tensors)
    all_names, names_of_rank = comm.distinct(names)

    def plan(all_boxes: list[Any]) -> Any:
        layouts, numbers = plan_layouts(tensors, all_names, names_of_rank, all_boxes)
        return [layout.columns() for layout in layouts], numbers

    columns, numbers = comm.reduce(boxes, plan)
    return [Layout.from_columns(**layout) for layout in columns], numbers


def _add_edited_copies(capture: Capture, edited: set[str]) -> None:
    tensors = capture.catalog.tensors
    for name in sorted(edited):
        if info := tensors.get(Key(name)):
            tensors[Key(name, WORKING)] = TensorInfo(info.shape, info.training_dtype or info.dtype)
    capture.fragments += [
        Fragment(Key(master.key.name, WORKING), master.box, master.working)
        for master in capture.fragments
        if master.working is not None and master.key.name in edited
    ]


def _first_copies(
    comm: RankGroup, tensors: dict[Key, TensorInfo], fragments: list[Fragment], also: Collection[Key]
) -> tuple[list[Fragment], list[Fragment], set[Key]]:
    """Let the first holder write each whole buffer, and the keys in `also`. Compare the others' with its.

    Returns the fragments without those that another rank writes, this rank's copies that differ, and all such keys.
    """
    copies = {}
    for fragment in fragments:
        key, info = fragment.key, tensors[fragment.key]
        if (key.slot == RANK or info.role == "buffer" or key in also) and fragment.box.size == info.shape:
            copies[key] = fragment
    lists, list_of_rank = comm.distinct([tuple(key) for key in copies])
    writers: dict[Key, int] = {}
    for number, keys in enumerate(lists):
        writers = dict.fromkeys((Key(*key) for key in keys), list_of_rank.index(number)) | writers
    stager = Stager()
    digests = {tuple(key): _digest(stager, copy.data) for key, copy in copies.items()} if comm.size > 1 else {}
    differing: list[Any] = []
    varies: list[Any] = []
    if any(comm.kinds(digests)):
        written = {key: digest for key, digest in digests.items() if writers[Key(*key)] == comm.rank}
        first = comm.unguessed.reduce(written, lambda parts: {key: part[key] for part in parts for key in part})
        differing = [key for key, digest in digests.items() if digest != first[key]]
        varies = comm.union(differing)
    return (
        [fragment for fragment in fragments if writers.get(fragment.key, comm.rank) == comm.rank],
        [copies[Key(*key)] for key in differing],
        {Key(*key) for key in varies},
    )


def _digest(stager: Stager, tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for chunk in stager.chunks(tensor):
        digest.update(chunk)
    return digest.digest()
