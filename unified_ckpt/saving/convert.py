"""Any checkpoint into our format, on one CPU and a window at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from unified_ckpt.conventions import sections
from unified_ckpt.errors import log
from unified_ckpt.exporters.outputs import WRITERS, Output, render, slabs_of, stored_slabs
from unified_ckpt.format import added_state, finiteness, small_state
from unified_ckpt.format.encoded import Encoded, members
from unified_ckpt.format.layout import Layout
from unified_ckpt.format.manifest import MANIFEST, Manifest, RankFile, data_folder, new_save_id, rank_file
from unified_ckpt.format.rank_file import entry_name, own_entry_name, part_prefix, write_rank_file
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.safetensors import Computed, from_bytes
from unified_ckpt.format.tensor_table import TensorTable
from unified_ckpt.fragment import STATE, WEIGHT, WORKING, Catalog, Key, TensorInfo
from unified_ckpt.geometry import Box, Shape
from unified_ckpt.options import Options
from unified_ckpt.planning import lossy
from unified_ckpt.planning.balance import balance
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Store


def convert(source: Source, folder: Store, beside: Sequence[Output], options: Options, progress: Progress) -> None:
    """Write whole tensors into as many files as there were ranks, so that each rank keeps its own state.

    The source's parts go into the same files. `beside` are further files, made from the main model.
    """
    models = list(source.models().values())
    ranks, save_id = max(model.catalog.world_size for model in models), new_save_id()
    plans = [_Plan(model, ranks, options, progress) for model in models]

    def write(rank: int) -> RankFile:
        entries = [
            (part_prefix(number) + name, data)
            for number, plan in enumerate(plans)
            for name, data in plan.contents[rank].items()
        ]
        return write_rank_file(folder.child(data_folder(save_id)), rank_file(rank), entries)

    with ThreadPoolExecutor(WRITERS) as pool:
        files = list(pool.map(write, range(ranks)))
    if isinstance(source, UnifiedSource):
        added_state.copy(source.store.child(data_folder(source.manifest.id)), folder.child(data_folder(save_id)))
    derived = {}
    for output in beside:
        with folder.writing(output.name, output.most_bytes) as sink:
            derived[output.name] = render(output, sink, stored_slabs(source, output.wanted))
    parts = {name: plan.table for name, plan in zip(source.parts, plans[1:])}
    facts = finiteness.facts({part: model.finiteness for part, model in source.models().items()})
    manifest = Manifest.of(plans[0].table, parts, facts, id=save_id, pinned=False, derived=derived, files=files)
    folder.write(MANIFEST, manifest.encode())


class _Plan:
    """Where one model's tensors go. They are read only as the files are written."""

    # What the manifest says of the model.
    table: TensorTable
    # For each rank's file, the data by the name of its entry.
    contents: list[dict[str, Any]]

    def __init__(self, source: Source, ranks: int, options: Options, progress: Progress) -> None:
        self._source, self._progress = source, progress
        self._sections = _serialised(source.states())
        self._catalog = _new_catalog(source, self._sections, options)
        self._encodings = lossy.choose(
            self._catalog, source.optimizer, options.optimizer_precision, partial(_out_of_range, source), log.warning
        )
        self.contents = [{} for _ in range(ranks)]
        varies = self._add_own_copies()
        layouts, numbers = self._add_tensors()
        self.table = TensorTable.describing(self._catalog, layouts, numbers, varies, self._encodings)

    def _add_own_copies(self) -> set[Key]:
        """Each rank's copy of what differs among ranks. Returns the keys of all that."""
        source = self._source
        tensors = sorted(key for key in source.varies if key.slot != STATE)
        varies = set(tensors)
        for rank in range(source.catalog.world_size):
            states = source.states(rank) if rank else {}
            if Key(sections.OPTIMIZER, STATE) not in source.varies:
                states.pop(sections.OPTIMIZER, None)  # it is large, and known to be equal
            for key, data in _serialised(states).items():
                if not torch.equal(data, self._sections[key]):
                    varies.add(key)
                    self.contents[rank][own_entry_name(key)] = data
            for key in tensors:
                self.contents[rank][own_entry_name(key)] = _Copied(source, key, source.catalog.tensors[key], rank=rank)
        return varies

    def _add_tensors(self) -> tuple[list[Layout], dict[Key, int]]:
        """Give each tensor, whole, to one file. Returns the layouts, and the number of each tensor's among them."""
        tensors = self._catalog.tensors
        # Tensors that are encoded together share the entry of the first.
        sharing = {key: members(key, self._encodings.get(key)) for key in tensors}
        firsts = [key for key in tensors if sharing[key][0] == key]
        shares = balance(firsts, len(self.contents), lambda key: tensors[key].nbytes)
        writer = {key: rank for rank, keys in enumerate(shares) for key in keys}

        places: dict[tuple[Shape, int], int] = {}
        numbers: dict[Key, int] = {}
        for key in firsts:
            shape, rank = tensors[key].shape, writer[key]
            numbers |= dict.fromkeys(sharing[key], places.setdefault((shape, rank), len(places)))
            if tensors[key].nbytes:
                self.contents[rank][entry_name(key, Box.whole(shape))] = self._data(sharing[key])
        return [_whole_layout(shape, rank) for shape, rank in places], numbers

    def _data(self, keys: list[Key]) -> torch.Tensor | Computed:
        source, key = self._source, keys[0]
        info = self._catalog.tensors[key]
        if key in self._sections:
            return self._sections[key]
        if key in self._encodings:
            return Encoded(self._encodings[key], info.shape, partial(_values, source, keys, self._progress))
        # Where the model's own copy was edited, that is the weight in training precision.
        working = Key(key.name, WORKING)
        edited = key.slot == WEIGHT and working in source.catalog.tensors and working not in self._catalog.tensors
        return _Copied(source, working if edited else key, info, self._progress)


def _new_catalog(source: Source, small: Mapping[Key, torch.Tensor], options: Options) -> Catalog:
    catalog = source.catalog if options.save_master_weights else lossy.without_masters(source.catalog)
    if not options.save_master_weights and not catalog.lossy.masters:
        log.warning(
            "%s records no master weights beside a training precision, so its weights stay as they are.", source.label
        )
    tensors = {key: info for key, info in catalog.tensors.items() if key.slot != STATE}
    tensors |= {key: TensorInfo(tuple(data.shape), data.dtype) for key, data in small.items()}
    # Each rank's own copy is stored exactly, so the shared one must not be rounded either.
    return replace(catalog, tensors=tensors, by_rank={key.name for key in source.varies if key.slot != STATE})


def _whole_layout(shape: Shape, rank: int) -> Layout:
    return Layout(shape, [], []) if 0 in shape else Layout(shape, [Box.whole(shape)], [rank])


def _serialised(states: Mapping[str, Any]) -> dict[Key, torch.Tensor]:
    encoded = small_state.encode_sections(states)
    return {Key(name, STATE): from_bytes(bytearray(data), torch.uint8) for name, data in encoded.items()}


class _Copied(Computed):
    """Read straight into the writer's one buffer. With `rank`, it is that rank's own copy."""

    def __init__(
        self, source: Source, key: Key, info: TensorInfo, progress: Progress | None = None, rank: int | None = None
    ) -> None:
        super().__init__(info.shape, info.dtype, ())
        self._source, self._key, self._progress, self._rank = source, key, progress, rank

    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        flat = into.view(self.dtype)
        self._source.fill_range({self._key: flat}, start // self.itemsize, self._rank)
        if self._progress:
            self._progress(len(flat) * self._source.catalog.tensors[self._key].dtype.itemsize)


def _values(source: Source, keys: list[Key], progress: Progress, start: int, stop: int) -> list[torch.Tensor]:
    flats = {key: torch.empty(stop - start, dtype=source.catalog.tensors[key].dtype, device="cpu") for key in keys}
    source.fill_range(flats, start)
    progress(sum(flat.nbytes for flat in flats.values()))
    return list(flats.values())


def _out_of_range(source: Source, encodings: Mapping[Key, str]) -> list[str]:
    def labelled_slabs() -> Iterator[tuple[Key, torch.Tensor]]:
        stream = stored_slabs(source, [(key, torch.float32) for key in encodings])
        for key in encodings:
            for slab in slabs_of(math.prod(source.catalog.tensors[key].shape), stream):
                yield key, slab

    return lossy.out_of_range(labelled_slabs())
