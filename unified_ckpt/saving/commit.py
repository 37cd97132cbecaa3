"""Every rank writes its file, and then the manifest commits them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, StorageError, log
from unified_ckpt.exporters.outputs import Output, Wanted, stored_slabs, windows
from unified_ckpt.format.manifest import LATEST, MANIFEST, Manifest, data_folder, rank_file
from unified_ckpt.format.rank_file import Entries, write_rank_file
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.tensor_table import TensorTable
from unified_ckpt.format.views import FolderViews
from unified_ckpt.fragment import Key
from unified_ckpt.manager import retention
from unified_ckpt.planning.save_plan import SavePlan
from unified_ckpt.saving.gather import Stream, gathered, live_slabs
from unified_ckpt.storage import Store, check_name


@dataclass
class Target:
    """Where a save goes: `root` itself, or the folder `tag` among its other saves."""

    root: Store
    tag: str | None = None
    move_latest: bool = False
    # A pinned save is never deleted by retention, and never taken as the latest while there is another.
    pinned: bool = False
    # The caller's own retention. All ranks call it after the commit, and are told if they lead their disk.
    then: Callable[[RankGroup, bool], None] = lambda comm, disk_leader: None

    @property
    def folder(self) -> Store:
        return self.root if self.tag is None else self.root.child(check_name(self.tag, "tag"))


@dataclass
class Plan:
    """A save that the ranks have agreed on."""

    share: SavePlan
    target: Target
    save_id: str
    outputs: list[Output]
    keep_last: int | None
    # Whether derived files are gathered from the job, or read back from what was written.
    live: bool
    encodings: dict[Key, str]


def commit(comm: RankGroup, plan: Plan, entries: Entries) -> None:
    target = plan.target
    disk_leader = _write(comm, plan, entries)
    if disk_leader and target.move_latest and target.tag:
        target.root.write(LATEST, target.tag.encode())
    comm.barrier()
    if target.tag is not None:
        # A pinned save is not one of the last few, so it pushes none of them out.
        retention.thin_out(comm, *target.folder.parent(), None if target.pinned else plan.keep_last, disk_leader)
    target.then(comm, disk_leader)
    log.info("Saved %s", target.folder.location)


def _write(comm: RankGroup, plan: Plan, entries: Entries) -> bool:
    """Write and commit. Returns whether this rank is the disk leader of its folder: the first rank that sees it."""
    share, save_id, folder = plan.share, plan.save_id, plan.target.folder
    data = folder.child(data_folder(save_id))
    committing = disk_leader = False
    try:
        # All ranks have stopped before any clears up, or its deletions would be raised in place of the cause.
        with comm.attempt(), ExitStack() as staged:
            files = comm.all_gather(dict(write_rank_file(data, rank_file(comm.rank), entries)))
            disk_leader = _is_disk_leader(comm.rank, data, files[comm.rank]["size"])
            stream = partial(live_slabs, comm, share) if plan.live else _read_back(comm, plan, files)
            sinks, derived = staged.enter_context(gathered(comm, stream, folder, plan.outputs))
            encoded = _manifest(plan, files, derived).encode() if comm.rank == 0 else b""
            encoded = comm.broadcast(encoded) if any(comm.all_gather(disk_leader)[1:]) else encoded
            # Whatever needs space is written before the first file of the old save is replaced.
            if disk_leader:
                retention.note_copies(folder, save_id, derived)
                manifest = folder.create(MANIFEST, len(encoded))
                staged.callback(manifest.abort)
                manifest.write(encoded)
                manifest.finish()
            comm.barrier()
            for sink in sinks:
                sink.publish()
            committing = True
            comm.barrier()
            if disk_leader:
                manifest.publish()
    except Exception:
        # Give the space back, unless a manifest may already point at these files.
        if not committing:
            with suppress(CheckpointError):
                data.remove(rank_file(comm.rank))
                if comm.rank == 0 or disk_leader:
                    retention.remove_data(folder, [save_id])
                data.tidy()
        raise
    if disk_leader:
        retention.clear_replaced(folder, save_id)
    return disk_leader


def _read_back(comm: RankGroup, plan: Plan, files: list[Any]) -> Stream:
    """Whole tensors from the files just written. Other ranks keep step with rank 0, in case it needs their disks."""
    folder = plan.target.folder

    @cache
    def source() -> UnifiedSource:
        return UnifiedSource(folder, _manifest(plan, files, {}), FolderViews(comm, folder))

    def stream(wanted: Sequence[Wanted]) -> Generator[torch.Tensor, None, None]:
        if wanted and comm.rank == 0:
            yield from stored_slabs(source(), wanted)
            return
        for _ in windows(plan.share.catalog, wanted):
            source().fill([])

    return stream


def _is_disk_leader(rank: int, data: Store, size: int) -> bool:
    if data.size(rank_file(rank)) != size:
        raise StorageError(f"{data.path(rank_file(rank))} vanished during the save. Is another job using this folder?")
    if rank == 0 or data.size(rank_file(0)) is not None:
        return rank == 0
    seen = data.entries()
    return not any(rank_file(lower) in seen for lower in range(rank))


def _manifest(plan: Plan, files: list[Any], derived: dict[str, Any]) -> Manifest:
    share, target = plan.share, plan.target
    return Manifest.of(
        TensorTable.describing(share.catalog, share.layouts, share.layout_numbers, share.varies, plan.encodings),
        {},
        {},
        id=plan.save_id,
        name=target.folder.parent()[1],
        pinned=target.pinned,
        derived=derived,
        files=files,
    )
