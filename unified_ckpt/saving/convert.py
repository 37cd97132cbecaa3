"""Any checkpoint into our format, on one CPU and a window at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from unified_ckpt.errors import log
from unified_ckpt.exporters.outputs import WRITERS, Output, render, stored_slabs
from unified_ckpt.format import small_state
from unified_ckpt.format.encoded import Encoded, members
from unified_ckpt.format.layout import Layout
from unified_ckpt.format.manifest import MANIFEST, Manifest, RankFile, data_folder, new_save_id, rank_file
from unified_ckpt.format.rank_file import entry_name, own_entry_name, write_rank_file
from unified_ckpt.format.safetensors import Computed, from_bytes
from unified_ckpt.format.tensor_table import TensorTable
from unified_ckpt.fragment import STATE, WEIGHT, WORKING, Key, TensorInfo
from unified_ckpt.geometry import Box, Shape
from unified_ckpt.options import Options
from unified_ckpt.planning import lossy
from unified_ckpt.planning.balance import balance
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Store

RankEntries = list[tuple[str, Any]]


def convert(source: Source, folder: Store, beside: Sequence[Output], options: Options, progress: Progress) -> None:
    """Write whole tensors into as many files as there were ranks, so that each keeps its own state."""
    catalog = source.catalog if options.save_master_weights else lossy.without_masters(source.catalog)
    if not options.save_master_weights and not catalog.lossy.masters:
        log.warning(
            "%s records no master weights beside a training precision, so its weights stay as they are.", source.path
        )
    sections, save_id = _encoded(source.states()), new_save_id()
    tensors = {key: info for key, info in catalog.tensors.items() if key.slot != STATE}
    tensors |= {key: TensorInfo(tuple(data.shape), data.dtype) for key, data in sections.items()}
    catalog = replace(catalog, tensors=tensors)
    unfit = partial(_unfit, source)
    encodings = lossy.choose(catalog, source.optimizer, options.optimizer_precision, unfit, log.warning)
    entries, varies = _own_copies(source, sections)
    layouts, numbers = _whole_layouts(tensors, encodings, catalog.world_size)
    for key, info in tensors.items():
        keys = members(key, encodings.get(key))
        if info.nbytes and key == keys[0]:
            if key in encodings:
                data: Any = Encoded(encodings[key], info.shape, partial(_values, source, keys, progress))
            else:
                # Where the model's own copy was edited, that is the weight in training precision.
                working = Key(key.name, WORKING)
                edited = key.slot == WEIGHT and working in source.catalog.tensors and working not in tensors
                data = sections[key] if key in sections else _Copied(source, working if edited else key, info, progress)
            entries[layouts[numbers[key]].ranks[0]].append((entry_name(key, Box.whole(info.shape)), data))

    def write(rank: int) -> RankFile:
        return write_rank_file(folder.child(data_folder(save_id)), rank_file(rank), entries[rank])

    with ThreadPoolExecutor(WRITERS) as pool:
        files = list(pool.map(write, range(catalog.world_size)))
    derived = {}
    for output in beside:
        with folder.writing(output.name, output.most_bytes) as sink:
            derived[output.name] = render(output, sink, stored_slabs(source, output.wanted))
    rest = {"id": save_id, "pinned": False, "derived": derived, "files": files}
    folder.write(
        MANIFEST,
        Manifest.of(TensorTable.describing(catalog, layouts, numbers, varies, encodings), {}, {}, **rest).encode(),
    )


def _whole_layouts(
    tensors: Mapping[Key, TensorInfo], encodings: Mapping[Key, str], ranks: int
) -> tuple[list[Layout], dict[Key, int]]:
    """Each tensor whole in one rank's file. Returns the layouts, and the number of each tensor's."""
    # Tensors that are encoded together share an entry, and so a file.
    entries = dict.fromkeys(tuple(members(key, encodings.get(key))) for key in tensors)
    places: dict[tuple[Shape, int], int] = {}
    numbers: dict[Key, int] = {}
    for rank, share in enumerate(balance(entries, ranks, lambda keys: tensors[keys[0]].nbytes)):
        for keys in share:
            number = places.setdefault((tensors[keys[0]].shape, rank), len(places))
            numbers |= dict.fromkeys(keys, number)
    layouts = [
        Layout(shape, [], []) if 0 in shape else Layout(shape, [Box.whole(shape)], [rank]) for shape, rank in places
    ]
    return layouts, numbers


def _encoded(states: dict[str, Any]) -> dict[Key, torch.Tensor]:
    encoded = small_state.encode_sections(states)
    return {Key(name, STATE): from_bytes(bytearray(data), torch.uint8) for name, data in encoded.items()}


def _own_copies(source: Source, first: dict[Key, torch.Tensor]) -> tuple[list[RankEntries], set[Key]]:
    """Each rank's buffers and sections that are not the first rank's."""
    varies = {key for key in source.varies if key.slot != STATE}
    buffers, entries = sorted(varies), []
    for rank in range(source.catalog.world_size):
        states = {name: value for name, value in source.states(rank).items() if name != "optimizer"} if rank else {}
        own = {key: data for key, data in _encoded(states).items() if not torch.equal(data, first[key])}
        varies.update(own)
        copies = own | {key: _Copied(source, key, source.catalog.tensors[key], lambda _: None, rank) for key in buffers}
        entries.append([(own_entry_name(key), data) for key, data in copies.items()])
    return entries, varies


class _Copied(Computed):
    """Read straight into the writer's one buffer."""

    def __init__(self, source: Source, key: Key, info: TensorInfo, progress: Progress, rank: int | None = None) -> None:
        super().__init__(info.shape, info.dtype, ())
        self._source, self._key, self._progress, self._rank = source, key, progress, rank

    def copy_range(self, start: int, into: torch.Tensor, non_blocking: bool) -> None:
        flat = into.view(self.dtype)
        self._source.fill_range({self._key: flat}, start // self.itemsize, self._rank)
        self._progress(len(flat) * self._source.catalog.tensors[self._key].dtype.itemsize)


def _values(source: Source, keys: list[Key], progress: Progress, start: int, stop: int) -> list[torch.Tensor]:
    flats = {key: torch.empty(stop - start, dtype=source.catalog.tensors[key].dtype, device="cpu") for key in keys}
    source.fill_range(flats, start)
    progress(sum(flat.nbytes for flat in flats.values()))
    return list(flats.values())


def _unfit(source: Source, encodings: Mapping[Key, str]) -> list[str]:
    def parts() -> Iterator[tuple[Key, torch.Tensor]]:
        stream = stored_slabs(source, [(key, torch.float32) for key in encodings])
        for key in encodings:
            left = math.prod(source.catalog.tensors[key].shape)
            while left:
                yield key, (slab := next(stream))
                left -= slab.numel()

    return lossy.out_of_range(parts())
