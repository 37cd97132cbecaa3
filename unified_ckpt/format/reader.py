"""A unified checkpoint as a `Source`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash

from unified_ckpt.errors import CorruptCheckpointError, listing
from unified_ckpt.format import added_state, encoded, finiteness, reads, small_state
from unified_ckpt.format.manifest import MANIFEST, DerivedFile, Manifest, data_folder, digest_of_ranges, rank_file
from unified_ckpt.format.rank_file import (
    PADDING,
    Entry,
    check_index,
    entry_name,
    own_entry_name,
    parse_index,
    part_prefix,
)
from unified_ckpt.format.relay import Relay
from unified_ckpt.format.safetensors import CHUNK_BYTES, as_bytes
from unified_ckpt.format.views import FolderViews
from unified_ckpt.fragment import STATE, Fragment, Key
from unified_ckpt.geometry import Box, Shape
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import Store


class RankFiles:
    """The data files of one save, and the indexes that have been read of them. All its parts share them."""

    def __init__(self, store: Store, manifest: Manifest, folder_views: FolderViews) -> None:
        self._store, self._files = store, manifest.files
        sizes = {rank_file(rank): file.size for rank, file in enumerate(manifest.files)}
        self.relay = Relay(folder_views, store.child(data_folder(manifest.id)), sizes)
        self.indexes: dict[int, dict[str, Entry]] = {}
        # If given, the indexes keep only the boxes of these. A thousand whole ones would take gigabytes.
        self.only: set[str] | None = None
        # An entry's name is one of these with a box after it, or the own copy of one.
        self._names = set()
        for number, table in enumerate((manifest, *manifest.parts.values())):
            for key in map(Key, table.tensors.name, table.tensors.slot):
                self._names |= {part_prefix(number) + str(key), part_prefix(number) + own_entry_name(key)}

    def open(self, ranks: Iterable[int]) -> None:
        files = {rank: self._files[rank] for rank in ranks if rank not in self.indexes}
        ends = {rank: (bytearray(file.header_size), bytearray(file.table_size)) for rank, file in files.items()}
        planned: list[reads.Read] = []
        for rank, (header, table) in ends.items():
            name, file = rank_file(rank), files[rank]
            for offset, into, digest in (
                (0, header, file.header_digest),
                (file.size - len(table), table, file.table_digest),
            ):
                check = partial(check_index, self.relay.store.path(name), digest)
                planned.append(reads.Read(name, offset, len(into), check, memoryview(into)))
        self.relay.perform([read for read in planned if read.size])
        for rank, (header, table) in ends.items():
            index = parse_index(self.relay.store.path(rank_file(rank)), files[rank], header, table)
            # A tensor that the manifest has lost or renamed would otherwise just not be loaded.
            for name in index.keys() - {PADDING}:
                if name.rpartition("[")[0] not in self._names and name not in self._names:
                    raise self.disagreement(rank, name)
            if self.only is not None:
                kept = (entry for name, entry in index.items() if name.rpartition("[")[0] in self.only)
                index = {entry.name: entry._replace(digests=memoryview(bytes(entry.digests))) for entry in kept}
            self.indexes[rank] = index

    def disagreement(self, rank: int, name: str) -> CorruptCheckpointError:
        path = self.relay.store.path(rank_file(rank))
        return CorruptCheckpointError(f"{path} does not hold {name} as {self._store.path(MANIFEST)} describes it.")


class UnifiedSource(Source):
    """The main model of a checkpoint or, with `part`, one of its further ones."""

    format = "unified"

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        folder_views: FolderViews,
        part: str | None = None,
        files: RankFiles | None = None,
    ) -> None:
        self.store, self.manifest, self.path, self.part = store, manifest, store.location, part
        table = manifest if part is None else manifest.parts[part]
        self._prefix = "" if part is None else part_prefix(list(manifest.parts).index(part) + 1)
        self.catalog, self._layouts = table.contents(store.path(MANIFEST), [file.size for file in manifest.files])
        self._encodings = table.encodings()
        self.finiteness = finiteness.read(manifest.job, part)
        keys = list(self.catalog.tensors)
        self.varies = {keys[number] for number in table.varies}
        self._files = files or RankFiles(store, manifest, folder_views)
        self._own_parts = {
            name: UnifiedSource(store, manifest, folder_views, name, self._files)
            for name in (manifest.parts if part is None else ())
        }
        self.parts = dict(self._own_parts)

    def expect_only(self, weights: Iterable[Key]) -> None:
        """Say that no other tensors will be read, of any part."""
        self._files.only = {self._prefix + str(key) for key in weights}

    def fill(self, fragments: Sequence[Fragment], rank: int | None = None) -> None:
        self._files.open([rank] if rank is not None and any(f.key in self.varies for f in fragments) else [])
        targets: dict[tuple[int, Key, Box, bool], list[Fragment]] = {}
        for fragment in fragments:
            key = fragment.key
            if rank is not None and (own := self._own(key, rank)):
                targets.setdefault((rank, key, Box.whole(own.shape), True), []).append(fragment)
                continue
            for writer, box in self._layouts[key].overlapping(fragment.box):
                targets.setdefault((writer, self._sharing(key)[0], box, False), []).append(fragment)
        self._files.open(writer for writer, *_ in targets)
        planned: list[reads.Read] = []
        for (writer, key, box, is_own), wanting in targets.items():
            entry = (
                self._files.indexes[writer][self._prefix + own_entry_name(key)]
                if is_own
                else self._entry(writer, key, box)
            )
            if encoding := self._encodings.get(key):
                dtype = self.catalog.tensors[key].dtype
                planned += encoded.plan_entry(rank_file(writer), entry, box, wanting, encoding, dtype)
            else:
                planned += reads.plan_entry(rank_file(writer), entry, box, wanting)
        self._files.relay.perform(planned)

    def states(self, rank: int | None = None) -> dict[str, Any]:
        self._files.open([] if rank is None else [rank])
        fragments = []
        for key, info in self.catalog.tensors.items():
            if key.slot == STATE:
                own = None if rank is None else self._own(key, rank)
                shape = own.shape if own else info.shape
                fragments.append(Fragment(key, Box.whole(shape), torch.empty(shape, dtype=torch.uint8, device="cpu")))
        self.fill(fragments, rank)
        return {f.key.name: small_state.decode(as_bytes(f.data), f"{f.key} of {self.path}") for f in fragments}

    def section(self, name: str) -> Any:
        key = Key(name, STATE)
        return small_state.decode(as_bytes(self.read(key)), f"{key} of {self.path}") if self.has_section(name) else None

    def has_section(self, name: str) -> bool:
        return Key(name, STATE) in self.catalog.tensors

    def stored_with(self, key: Key) -> Key:
        return self._sharing(key)[0]

    def stored_bytes(self, key: Key) -> int:
        if key not in self._encodings:
            return super().stored_bytes(key)
        forms = [self._form(key, box) for box in self._layouts[key].boxes]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms) // len(self._sharing(key))

    def verify(self, progress: Progress | None = None) -> None:
        self.verify_data(progress)
        faults = [fault for name in self.manifest.derived if (fault := self.derived_fault(name, progress))]
        if faults:
            raise CorruptCheckpointError(
                f"Copies derived from {self.path} are not as they were saved:{listing(faults)}\n"
                "A resume does not read them."
            )

    def verify_data(self, progress: Progress | None = None) -> None:
        """Check all that a resume could read, of all parts. Each rank takes its share of the files."""
        relay = self._files.relay
        mine = [n for n in range(len(self.manifest.files)) if relay.reader_of(rank_file(n), n) == relay.comm.rank]
        self._files.open(mine)
        for source in (self, *self._own_parts.values()):
            source._check_entries(mine)
        planned = [
            read for n in mine for e in self._files.indexes[n].values() for read in reads.plan_check(rank_file(n), e)
        ]
        relay.perform([replace(read, use=partial(_reported, read, progress)) for read in planned])
        data = self.store.child(data_folder(self.manifest.id))
        for rank in added_state.ranks_in(data) if relay.comm.rank == 0 else ():
            added_state.read(data, rank)
        # Accelerate's further models may have been saved in folders of their own.
        for name in (name for name in self.parts if name not in self._own_parts):
            self.parts[name].verify(progress)

    def derived_fault(self, name: str, progress: Progress | None = None) -> str | None:
        """What is wrong with a file that has a fixed name, if anything."""
        return derived_fault(self.store, name, self.manifest.derived[name], progress)

    def _check_entries(self, writers: list[int]) -> None:
        for key, layout in self._layouts.items():
            for writer in set(layout.ranks).intersection(writers):
                for box in layout.of_rank(writer):
                    self._entry(writer, self._sharing(key)[0], box)

    def _sharing(self, key: Key) -> list[Key]:
        return encoded.members(key, self._encodings.get(key))

    def _form(self, key: Key, box: Box) -> tuple[Shape, torch.dtype]:
        encoding = self._encodings.get(key)
        return encoded.stored_as(encoding, box.size) if encoding else (box.size, self.catalog.tensors[key].dtype)

    def _entry(self, writer: int, key: Key, box: Box) -> Entry:
        entry = self._files.indexes[writer].get(self._prefix + entry_name(key, box))
        if entry is None or (entry.shape, entry.dtype) != self._form(key, box):
            raise self._files.disagreement(writer, entry_name(key, box))
        return entry

    def _own(self, key: Key, rank: int) -> Entry | None:
        entry = self._files.indexes[rank].get(self._prefix + own_entry_name(key)) if key in self.varies else None
        info = self.catalog.tensors[key]
        if entry and (entry.dtype != info.dtype or (key.slot != STATE and entry.shape != info.shape)):
            raise self._files.disagreement(rank, entry.name)
        return entry


def derived_fault(store: Store, name: str, expected: DerivedFile, progress: Progress | None = None) -> str | None:
    size = store.size(name)
    if size != expected.size:
        return f"{store.path(name)} " + ("is missing" if size is None else f"has {size:,} bytes, not {expected.size:,}")
    buffer, digests = memoryview(bytearray(min(size, CHUNK_BYTES))), []
    step = expected.range_size or size + 1
    for first in range(0, size or 1, step):
        digest, stop = xxhash.xxh3_64(), min(first + step, size)
        for start in range(first, stop, CHUNK_BYTES):
            chunk = buffer[: stop - start]
            store.read_into(name, start, chunk)
            digest.update(chunk)
            if progress:
                progress(len(chunk))
        digests.append(digest.digest())
    return None if digest_of_ranges(digests) == expected.digest else f"{store.path(name)} does not match its checksum"


def _reported(read: reads.Read, progress: Progress | None, data: memoryview) -> None:
    read.use(data)
    if progress:
        progress(read.size)
