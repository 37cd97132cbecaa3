"""Save: every rank writes its file, and then the manifest commits them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from unified_ckpt.comm import Team
from unified_ckpt.errors import CheckpointError, OptionError, StorageError, log
from unified_ckpt.format.manifest import (
    LATEST,
    MANIFEST,
    LayoutColumns,
    Manifest,
    RankFile,
    TensorColumns,
    data_folder,
    rank_file,
    within_limits,
)
from unified_ckpt.format.rank_file import entry_name, own_entry_name, write_rank_file
from unified_ckpt.fragment import Catalog
from unified_ckpt.options import Options
from unified_ckpt.source import Adapter
from unified_ckpt.storage import Store, check_name
from unified_ckpt.verbs import retention
from unified_ckpt.verbs.export import Output
from unified_ckpt.verbs.gather import gathered
from unified_ckpt.verbs.optimizer_file import OPTIMIZER_FILE, optimizer_output
from unified_ckpt.verbs.share import Share, agree


@dataclass(frozen=True)
class Saved:
    """A save's result."""

    path: str

    def wait(self) -> Saved:
        """Return once the checkpoint is committed. A blocking save already is."""
        return self


@dataclass
class Contents:
    """What a save holds beyond the adapter's own state, and what it leaves out."""

    states: Mapping[str, Any] = field(default_factory=dict)
    optimizer: bool = True
    omit: Collection[str] = ()
    step: int | None = None
    # Files with fixed names. Called on rank 0 only.
    derive: Callable[[Catalog], list[Output]] = lambda catalog: []


@dataclass
class Target:
    """Where a save goes: `root` itself, or the folder `tag` among its other saves."""

    root: Store
    tag: str | None = None
    move_latest: bool = False
    # A pinned save is never deleted by retention, and never taken as the latest while there is another.
    pinned: bool = False
    # The caller's own retention. All ranks call it after the commit, and are told if they are their folder's keeper.
    then: Callable[[Team, bool], None] = lambda team, keeper: None

    @property
    def folder(self) -> Store:
        return self.root if self.tag is None else self.root.child(check_name(self.tag, "tag"))


def save(team: Team, adapter: Adapter, target: Target, options: Options, contents: Contents) -> Saved:
    with team.operation("save"), torch.no_grad():
        folder = target.folder
        if target.tag == LATEST and target.move_latest:
            raise OptionError(f"The tag {LATEST!r} is the name of the file that points to the latest tag.")
        team.reduce((target.tag, options.keep_last, options.gather_optimizer), _check_calls)
        adapter.check_between_steps()
        save_id = retention.open_save(team, folder, among_tags=target.tag is not None)
        capture = adapter.capture(optimizer=contents.optimizer, omit=contents.omit)
        capture.states.update(contents.states)
        if contents.step is not None:
            capture.catalog.step = contents.step
        share = agree(team, capture)
        outputs = contents.derive(share.catalog) if team.rank == 0 else []
        if team.rank == 0 and options.gather_optimizer and share.optimizer:
            outputs.append(optimizer_output(OPTIMIZER_FILE, share.catalog, share.optimizer))
        keeper = write_checkpoint(team, share, target, save_id, outputs)
        if keeper and target.move_latest and target.tag:
            target.root.write(LATEST, target.tag.encode())
        team.barrier()
        if target.tag is not None:
            # A pinned save is not one of the last few, so it pushes none of them out.
            keep_last = None if target.pinned else options.keep_last
            retention.thin_out(team, *folder.parent(), keep_last, keeper)
        target.then(team, keeper)
    log.info("Saved %s", folder.location)
    return Saved(folder.location)


def _check_calls(calls: list[Any]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise OptionError(
                f"All ranks must save with the same tag, keep_last and gather_optimizer: "
                f"rank 0 has {calls[0]}, rank {rank} has {call}."
            )


def write_checkpoint(team: Team, share: Share, target: Target, save_id: str, outputs: list[Output]) -> bool:
    """Write and commit. Returns whether this rank is the keeper of its folder: the first rank that sees it."""
    folder = target.folder
    data = folder.child(data_folder(save_id))
    committing = keeper = False
    try:
        # All ranks have stopped before any clears up, or its deletions would be raised in place of the cause.
        with team.attempt(), ExitStack() as staged:
            entries = [
                (entry_name(key, box), share.view(key, box))
                for key in share.held
                for box in share.layout(key).of_rank(team.rank)
            ]
            entries += [(own_entry_name(fragment.key), fragment.data) for fragment in share.own]
            files = team.all_gather(dict(write_rank_file(data, rank_file(team.rank), entries)))
            keeper = _is_keeper(team.rank, data, files[team.rank]["size"])
            sinks, derived = staged.enter_context(gathered(team, share, folder, outputs))
            encoded = _manifest(share, save_id, target, files, derived).encode() if team.rank == 0 else b""
            encoded = team.broadcast(encoded) if any(team.all_gather(keeper)[1:]) else encoded
            # Whatever needs space is written before the first file of the old save is replaced.
            if keeper:
                retention.note_copies(folder, save_id, derived)
                manifest = folder.create(MANIFEST, len(encoded))
                staged.callback(manifest.abort)
                manifest.write(encoded)
                manifest.finish()
            team.barrier()
            for sink in sinks:
                sink.publish()
            committing = True
            team.barrier()
            if keeper:
                manifest.publish()
    except Exception:
        # Give the space back, unless a manifest may already point at these files.
        if not committing:
            with suppress(CheckpointError):
                data.remove(rank_file(team.rank))
                if team.rank == 0 or keeper:
                    retention.remove_data(folder, [save_id])
                data.tidy()
        raise
    if keeper:
        retention.clear_replaced(folder, save_id)
    return keeper


def _is_keeper(rank: int, data: Store, size: int) -> bool:
    if data.size(rank_file(rank)) != size:
        raise StorageError(f"{data.path(rank_file(rank))} vanished during the save. Is another job using this folder?")
    if rank == 0 or data.size(rank_file(0)) is not None:
        return rank == 0
    seen = data.entries()
    return not any(rank_file(lower) in seen for lower in range(rank))


@within_limits()
def _manifest(share: Share, save_id: str, target: Target, files: list[Any], derived: dict[str, Any]) -> Manifest:
    catalog = share.catalog
    return Manifest(
        id=save_id,
        step=catalog.step,
        name=target.folder.parent()[1],
        pinned=target.pinned,
        job=catalog.layout,
        derived=derived,
        aliases=catalog.aliases,
        omitted=sorted(catalog.omitted),
        varies=[number for number, key in enumerate(catalog.tensors) if key in share.varies],
        files=[RankFile(**file) for file in files],
        tensors=TensorColumns.of(catalog.tensors, list(share.layout_numbers.values())),
        layouts=[LayoutColumns(**layout.columns()) for layout in share.layouts],
    )
