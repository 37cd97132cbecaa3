"""Any checkpoint into our format, on one CPU and a window at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from unified_ckpt.format import small_state
from unified_ckpt.format.layout import Layout
from unified_ckpt.format.manifest import (
    MANIFEST,
    LayoutColumns,
    Manifest,
    RankFile,
    TensorColumns,
    data_folder,
    new_save_id,
    rank_file,
)
from unified_ckpt.format.rank_file import Fetched, entry_name, own_entry_name, write_rank_file
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes, from_bytes, typed
from unified_ckpt.fragment import STATE, Fragment, Key, TensorInfo
from unified_ckpt.geometry import Box, flat_boxes
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Store
from unified_ckpt.verbs.export import WRITERS, Output, render, stored_slabs

Entries = list[tuple[str, Any]]


def convert(source: Source, folder: Store, beside: Sequence[Output], progress: Progress | None = None) -> str:
    """Write whole tensors into as many files as there were ranks, so that each keeps its own state. Returns the id."""
    catalog, save_id = source.catalog, new_save_id()
    sections = _encoded(source.states())
    tensors = {key: info for key, info in catalog.tensors.items() if key.slot != STATE}
    entries, varies = _own_copies(source, sections)
    tensors |= {key: TensorInfo(tuple(data.shape), data.dtype) for key, data in sections.items()}
    load, numbers = [0] * catalog.world_size, {}
    layouts: dict[tuple[Any, int], int] = {}
    for key, info in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
        rank = load.index(min(load))
        load[rank] += info.nbytes
        numbers[key] = layouts.setdefault((info.shape, rank), len(layouts))
        if info.nbytes:
            data = sections[key] if key in sections else _fetched(source, key, None, progress)
            entries[rank].append((entry_name(key, Box.whole(info.shape)), data))

    def write(rank: int) -> RankFile:
        return write_rank_file(folder.child(data_folder(save_id)), rank_file(rank), entries[rank])

    with ThreadPoolExecutor(WRITERS) as pool:
        files = list(pool.map(write, range(catalog.world_size)))
    derived = {}
    for output in beside:
        with folder.writing(output.name, output.most_bytes) as sink:
            derived[output.name] = render(output, sink, stored_slabs(source, output.wanted))
    placed = [Layout(shape, *(([], []) if 0 in shape else ([Box.whole(shape)], [rank]))) for shape, rank in layouts]
    manifest = Manifest(
        id=save_id,
        step=catalog.step,
        pinned=False,
        job=catalog.layout,
        derived=derived,
        aliases=catalog.aliases,
        omitted=sorted(catalog.omitted),
        varies=[number for number, key in enumerate(tensors) if key in varies],
        files=files,
        tensors=TensorColumns.of(tensors, [numbers[key] for key in tensors]),
        layouts=[LayoutColumns(**layout.columns()) for layout in placed],
    )
    folder.write(MANIFEST, manifest.encode())
    return save_id


def _encoded(states: dict[str, Any]) -> dict[Key, torch.Tensor]:
    return {Key(n, STATE): from_bytes(bytearray(small_state.encode(v, n)), torch.uint8) for n, v in states.items()}


def _own_copies(source: Source, first: dict[Key, torch.Tensor]) -> tuple[list[Entries], set[Key]]:
    """Each rank's buffers and sections that are not the first rank's."""
    varies = {key for key in source.varies if key.slot != STATE}
    buffers, entries = sorted(varies), []
    for rank in range(source.catalog.world_size):
        states = {name: value for name, value in source.states(rank).items() if name != "optimizer"} if rank else {}
        own = {key: data for key, data in _encoded(states).items() if not torch.equal(data, first[key])}
        varies.update(own)
        copies = own | {key: _fetched(source, key, rank, None) for key in buffers}
        entries.append([(own_entry_name(key), data) for key, data in copies.items()])
    return entries, varies


def _fetched(source: Source, key: Key, rank: int | None, progress: Progress | None) -> Fetched:
    info = source.catalog.tensors[key]

    def chunks() -> Iterator[memoryview]:
        buffer, size = torch.empty(min(info.nbytes, CHUNK_BYTES), dtype=torch.uint8, device="cpu"), info.dtype.itemsize
        for start in range(0, info.nbytes, CHUNK_BYTES):
            fragments, used = [], 0
            for box in flat_boxes(info.shape, start // size, min(start + CHUNK_BYTES, info.nbytes) // size):
                fragments.append(Fragment(key, box, typed(buffer, used, box.size, info.dtype)))
                used += box.volume * size
            source.fill(fragments, rank)
            if progress:
                progress(used)
            yield as_bytes(buffer[:used])

    return Fetched(info.shape, info.dtype, info.nbytes, chunks())
