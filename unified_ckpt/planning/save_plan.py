"""The ranks agree on who speaks for each part of the job's state."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.format import small_state
from unified_ckpt.format.layout import Layout, describe_holdings, plan_layouts
from unified_ckpt.format.safetensors import Stager, as_bytes, from_bytes
from unified_ckpt.fragment import STATE, WORKING, Capture, Catalog, Fragment, Key, OptimizerInfo, TensorInfo
from unified_ckpt.geometry import Box, slabs
from unified_ckpt.planning import replicas
from unified_ckpt.planning.catalogs import is_personal, merge_catalogs, merge_optimizers

_COMPARED_AT_ONCE = 1 << 18  # elements; on a CPU the cast copy then stays in the cache


@dataclass
class SavePlan:
    """The whole job's tensors and layouts, and this rank's part in them."""

    catalog: Catalog
    optimizer: OptimizerInfo | None
    layouts: list[Layout]
    layout_numbers: dict[Key, int]
    held: dict[Key, list[Fragment]]
    # This rank's copies that differ from the first holder's, and the keys for which any rank's do.
    own: list[Fragment]
    varies: set[Key]
    # The parameters whose replicas differ, and by how much.
    gaps: dict[str, float] = field(default_factory=dict)

    def layout(self, key: Key) -> Layout:
        return self.layouts[self.layout_numbers[key]]

    def view(self, key: Key, box: Box) -> torch.Tensor:
        return next(f.view(box) for f in self.held[key] if f.box == box or f.box.overlap(box) == box)


def plan_save(comm: RankGroup, capture: Capture) -> SavePlan:
    optimizer = merge_optimizers(comm, capture.optimizer)
    states = dict(capture.states)
    if optimizer and comm.rank == 0:
        states[sections.OPTIMIZER] = vars(optimizer)
    if gaps := replicas.gaps(comm, capture.catalog, capture.fragments):
        comm.warn(replicas.report(gaps))
        states[sections.REPLICAS] = gaps
    tensors, fragments = dict(capture.catalog.tensors), list(capture.fragments)
    if sections.CLIENT_STATE in states:
        states[sections.CLIENT_STATE] = small_state.simplified(states[sections.CLIENT_STATE], sections.CLIENT_STATE)
    for name, encoded in small_state.encode_sections(states).items():
        data = from_bytes(bytearray(encoded), torch.uint8)
        tensors[Key(name, STATE)] = TensorInfo(tuple(data.shape), data.dtype)
        fragments.append(Fragment(Key(name, STATE), Box.whole(data.shape), data))
    fragments += _edited_copies(comm, tensors, fragments)
    copies = replicas.own_copies(comm.rank, gaps, fragments)
    tensors |= {copy.key: TensorInfo(copy.box.size, copy.data.dtype) for copy in copies}
    fragments += copies
    fragments, own, varies = _first_copies(comm, tensors, fragments)
    # Sections differ in length among ranks, so only the rank that speaks for one lists it.
    spoken = {fragment.key for fragment in fragments}
    tensors = {key: info for key, info in tensors.items() if key.slot != STATE or key in spoken}
    catalog = merge_catalogs(comm, replace(capture.catalog, tensors=tensors))

    last_plan = capture.plan_cache.setdefault("layouts", _LastPlan())
    layouts, numbers = _layouts(comm, catalog.tensors, fragments, last_plan)
    held: dict[Key, list[Fragment]] = {}
    for fragment in fragments:
        held.setdefault(fragment.key, []).append(fragment)
    return SavePlan(catalog, optimizer, layouts, numbers, held, own, varies, gaps)


@dataclass
class _LastPlan:
    """Between two saves of a model, as a rule only the lengths of the small state change."""

    inputs: Any = None
    # Equal on the ranks that made this plan together.
    token: str = ""
    layouts: Sequence[Layout] = ()
    numbers: Sequence[int] = ()


def _layouts(
    comm: RankGroup, tensors: dict[Key, TensorInfo], fragments: list[Fragment], last: _LastPlan
) -> tuple[list[Layout], dict[Key, int]]:
    large = {key: info for key, info in tensors.items() if not is_personal(key, tensors)}
    names, cuts = describe_holdings(((f.key, f.box) for f in fragments if f.key in large), large)
    inputs = (comm.rank, comm.size, list(large.items()), names, cuts)
    personal = [tuple(f.key) for f in fragments if f.key not in large]
    tokens, spoken = zip(*comm.all_gather((last.token if inputs == last.inputs else "", personal)))
    if not tokens[0] or len(set(tokens)) > 1:
        all_names, names_of_rank = comm.distinct(names)

        def plan(all_cuts: list[Any]) -> Any:
            layouts, numbers = plan_layouts(large, all_names, names_of_rank, all_cuts)
            return secrets.token_hex(8), [layout.columns() for layout in layouts], numbers

        last.token, columns, last.numbers = comm.reduce(cuts, plan)
        last.inputs, last.layouts = inputs, [Layout.from_columns(**layout) for layout in columns]
    layouts, numbers = list(last.layouts), dict(zip(large, last.numbers))
    alike: dict[tuple[Any, int], int] = {}
    for rank, key in ((rank, Key(*key)) for rank, keys in enumerate(spoken) for key in keys):
        shape = tensors[key].shape
        if key not in numbers:
            numbers[key] = alike.setdefault((shape, rank), len(layouts))
            if numbers[key] == len(layouts):
                layouts.append(Layout(shape, [Box.whole(shape)], [rank]))
    return layouts, {key: numbers[key] for key in tensors}


def _edited_copies(comm: RankGroup, tensors: dict[Key, TensorInfo], fragments: list[Fragment]) -> list[Fragment]:
    """The training-precision copies that are not their cast masters, since in-place edits never reach a master."""
    pairs = [(f, f.working) for f in fragments if f.working is not None]
    edited = set(comm.union(sorted({f.key.name for f, working in pairs if not _is_cast(f.data, working)})))
    for name in sorted(edited):
        if info := tensors.get(Key(name)):
            tensors[Key(name, WORKING)] = TensorInfo(info.shape, info.training_dtype or info.dtype)
    return [Fragment(Key(f.key.name, WORKING), f.box, working) for f, working in pairs if f.key.name in edited]


def _is_cast(master: torch.Tensor, working: torch.Tensor) -> bool:
    on_host = master.is_cpu and working.is_cpu
    whole = Box.whole(master.shape)
    for box in slabs(whole.size, _COMPARED_AT_ONCE if on_host else _COMPARED_AT_ONCE << 4):
        live = working[box.slices(whole)].contiguous()
        # In two steps, or torch would cast an offloaded master on the CPU.
        cast = master[box.slices(whole)].to(live.device).to(live.dtype).contiguous()
        # Comparing bits treats NaN as itself, and NumPy does it several times faster than torch on a CPU.
        if on_host:
            word = np.uint8 if live.nbytes % 8 else np.uint64
            same = np.array_equal(np.frombuffer(as_bytes(cast), word), np.frombuffer(as_bytes(live), word))
        else:
            same = torch.equal(cast.view(-1).view(torch.uint8), live.view(-1).view(torch.uint8))
        if not same:
            return False
    return True


def _first_copies(
    comm: RankGroup, tensors: dict[Key, TensorInfo], fragments: list[Fragment]
) -> tuple[list[Fragment], list[Fragment], set[Key]]:
    """Let the first holder speak for each whole buffer and section, and find the copies that differ from its."""
    copies = {
        f.key: f
        for f in fragments
        if (f.key.slot == STATE or tensors[f.key].role == "buffer") and f.box.size == tensors[f.key].shape
    }
    lists, list_of_rank = comm.distinct([tuple(key) for key in copies])
    speakers: dict[Key, int] = {}
    for number, keys in enumerate(lists):
        speakers = dict.fromkeys((Key(*key) for key in keys), list_of_rank.index(number)) | speakers
    stager = Stager()
    digests = {tuple(key): _digest(stager, f.data) for key, f in copies.items()} if comm.size > 1 else {}
    spoken = {key: digest for key, digest in digests.items() if speakers[Key(*key)] == comm.rank}
    first = comm.reduce(spoken, lambda parts: {key: digest for part in parts for key, digest in part.items()})
    differing = [key for key, digest in digests.items() if digest != first[key]]
    return (
        [f for f in fragments if speakers.get(f.key, comm.rank) == comm.rank],
        [copies[Key(*key)] for key in differing],
        {Key(*key) for key in comm.union(differing)},
    )


def _digest(stager: Stager, tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for chunk in stager.chunks(tensor):
        digest.update(chunk)
    return digest.digest()
