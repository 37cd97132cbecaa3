"""Every rank writes its file, and then one manifest commits them all."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, StorageError
from unified_ckpt.exporters.outputs import Output, Wanted, stored_slabs, windows
from unified_ckpt.format.manifest import MANIFEST, DerivedFile, Manifest, data_folder, rank_file
from unified_ckpt.format.rank_file import Entries, write_rank_file
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.tensor_table import TensorTable
from unified_ckpt.format.views import FolderViews
from unified_ckpt.fragment import Key
from unified_ckpt.planning.save_plan import SavePlan
from unified_ckpt.saving import claims, deletion
from unified_ckpt.saving.gather import Stream, gathered, live_slabs
from unified_ckpt.saving.peer_copies import PeerCopies
from unified_ckpt.source import Adapter
from unified_ckpt.storage import Sink, Store


@dataclass
class Destination:
    """Where a save goes, and what its manifest says of its place in the run."""

    folder: Store
    save_id: str
    # One rank for each view of the folder, as `FolderViews` chose them.
    view_leaders: Sequence[int]
    # Whether retention must leave the save alone.
    pinned: bool = False
    # Further keys of the manifest's `job`.
    run: Mapping[str, str] = field(default_factory=dict)
    peer_copies: PeerCopies | None = None


@dataclass
class PlannedModel:
    """One model of a save, as the ranks have agreed on it."""

    adapter: Adapter
    plan: SavePlan
    # The lossy encoding of each tensor that has one.
    encodings: dict[Key, str]
    # On rank 0, the files with fixed names that are made from this model.
    outputs: list[Output]
    # Whether those are gathered from the job, or read back from what was written.
    live: bool

    def table(self) -> TensorTable:
        plan = self.plan
        return TensorTable.describing(plan.catalog, plan.layouts, plan.layout_numbers, plan.varies, self.encodings)


# By part name. The main model comes first, under None.
PlannedModels = Mapping[str | None, PlannedModel]


def commit(comm: RankGroup, destination: Destination, models: PlannedModels, entries: Entries) -> bool:
    """Write `entries` and commit. Returns whether this rank leads its disk: no lower rank sees the same folder."""
    folder, save_id = destination.folder, destination.save_id
    data = folder.child(data_folder(save_id))
    has_note = comm.rank in destination.view_leaders
    publishing = False
    try:
        # All ranks have stopped before any clears up, or its deletions would be raised in place of the cause.
        with comm.attempt(), ExitStack() as staged:
            if has_note:
                claims.announce(data, comm.rank, len(destination.view_leaders))
            comm.barrier()
            files = comm.all_gather(dict(write_rank_file(data, rank_file(comm.rank), entries)))
            disk_leader = _is_disk_leader(comm.rank, data, files[comm.rank]["size"])
            manifest_with = partial(_manifest, destination, models, files)
            copies, derived = _stage_copies(comm, staged, folder, models, manifest_with)
            if destination.peer_copies:
                outputs = [output for model in models.values() for output in model.outputs]
                copies += destination.peer_copies.make(comm, data, [file["size"] for file in files], outputs, staged)
            encoded = manifest_with(derived).encode() if comm.rank == 0 else b""
            if any(comm.all_gather(disk_leader)[1:]):
                encoded = comm.broadcast(encoded)
            # Whatever needs space is written before the first file of the old save is replaced.
            if disk_leader:
                deletion.note_copies(folder, save_id, derived)
                manifest = _stage_manifest(staged, folder, encoded)
            if has_note:
                claims.claim_commit(data, comm.rank)
            comm.barrier()
            for copy in copies:
                copy.publish()
            comm.barrier()
            publishing = True
            if disk_leader:
                manifest.publish()
    except Exception:
        # Give the space back, unless a manifest may already point at these files.
        if not publishing:
            with suppress(CheckpointError):
                data.remove(rank_file(comm.rank))
                if has_note:
                    deletion.remove_data(folder, save_id)
        raise
    with deletion.best_effort():
        if disk_leader:
            deletion.remove_stale_copies(folder, save_id)
        if has_note:
            data.remove(claims.committing_note(comm.rank))
    return disk_leader


def _stage_copies(
    comm: RankGroup, staged: ExitStack, folder: Store, models: PlannedModels, manifest_with: Callable[..., Manifest]
) -> tuple[list[Sink], dict[str, DerivedFile]]:
    """Write the files with fixed names, unpublished. Those that are not published when `staged` ends are dropped."""

    @cache
    def written() -> UnifiedSource:
        return UnifiedSource(folder, manifest_with({}), FolderViews(comm, folder))

    sinks: list[Sink] = []
    derived: dict[str, DerivedFile] = {}
    for part, model in models.items():
        stream: Stream = partial(_read_back, comm, written, part, model.plan)
        if model.live:
            comm.bind(model.adapter.device, model.adapter.process_groups())
            stream = partial(live_slabs, comm, model.plan)
        model_sinks, model_files = staged.enter_context(gathered(comm, stream, folder, model.outputs))
        sinks += model_sinks
        derived |= model_files
    return sinks, derived


def _stage_manifest(staged: ExitStack, folder: Store, encoded: bytes) -> Sink:
    sink = folder.create(MANIFEST, len(encoded))
    staged.callback(sink.abort)
    sink.write(encoded)
    sink.finish()
    return sink


def _read_back(
    comm: RankGroup, written: Callable[[], UnifiedSource], part: str | None, plan: SavePlan, wanted: Sequence[Wanted]
) -> Generator[torch.Tensor, None, None]:
    """Whole tensors from the files just written. Other ranks keep step with rank 0, in case it needs their disks."""
    if not wanted:
        return
    source = written() if part is None else written().parts[part]
    if comm.rank == 0:
        yield from stored_slabs(source, wanted)
        return
    for _ in windows(plan.catalog, wanted):
        source.fill([])


def _is_disk_leader(rank: int, data: Store, size: int) -> bool:
    if data.size(rank_file(rank)) != size:
        raise StorageError(f"{data.path(rank_file(rank))} vanished during the save. Is another job using this folder?")
    if rank == 0 or data.size(rank_file(0)) is not None:
        return rank == 0
    seen = data.entries()
    return not any(rank_file(lower) in seen for lower in range(rank))


def _manifest(
    destination: Destination, models: PlannedModels, files: list[Any], derived: dict[str, DerivedFile]
) -> Manifest:
    return Manifest.of(
        models[None].table(),
        {part: model.table() for part, model in models.items() if part is not None},
        destination.run,
        id=destination.save_id,
        name=destination.folder.parent()[1],
        pinned=destination.pinned,
        derived=derived,
        files=files,
    )
