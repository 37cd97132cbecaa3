"""Data that no manifest in sight points at, and what proves that none ever will.

Not seeing a manifest proves nothing: a listing may be stale, and another job may be about to commit. The proofs are:

- the data folder has a tombstone, which only a deletion that had its own proof writes;
- the committed save in the same folder lists it among those that it replaced;
- this process began it, and has stopped writing it;
- we have renamed one of its `writing` notes, after which it cannot commit (see `saving.claims`);
- all processes that could commit it have ended, and the mount that they wrote through shows that they did not: their
  manifest still has its temporary name, or another is in its place.

Each holds only if the manifest, read by name once more, is not this save's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from unified_ckpt.errors import CheckpointError
from unified_ckpt.format.manifest import MANIFEST, RANK_FILE, Summary, data_folder
from unified_ckpt.manager.registry import registry
from unified_ckpt.manager.survey import Folder, Survey, listed
from unified_ckpt.saving import claims, deletion
from unified_ckpt.storage import LocalStore, Store
from unified_ckpt.storage.base import is_unpublished

State = Literal[
    "dead",  # there is proof
    "stopped",  # it has not begun to commit, and a process that it needs has ended
    "running",  # a process that writes it is alive
    "elsewhere",  # it has not begun to commit, and is written from a machine that we cannot look into
    "committing",  # the same, but its manifest may be published at any moment
    "finished",  # it will publish nothing more. Its manifest was replaced, is deleted or is out of sight
    "empty",  # it holds no finished file
]


class _Note(NamedTuple):
    name: str
    liveness: claims.Liveness
    # How many notes the save has in all, and whether this one was written through the reader's mount.
    count_in_all: int
    same_mount: bool


@dataclass(eq=False)
class Leftover:
    """A data folder that is no committed save's, as far as any node can see."""

    folder: Folder
    save_id: str
    size: int = 0
    # None if it has none. That of a deletion is empty, and `claims.declare_dead` leaves a note's content.
    tombstone_size: int | None = None
    has_rank_files: bool = False
    # Whether its folder has a manifest that was written and not published.
    has_staged_manifest: bool = False
    notes: dict[str, _Note] = field(default_factory=dict)

    @property
    def data(self) -> Store:
        return self.folder.store.child(data_folder(self.save_id))

    @property
    def has_tombstone(self) -> bool:
        return self.tombstone_size is not None

    @property
    def writing_notes(self) -> list[str]:
        return sorted(name for name in self.notes if name.startswith("writing"))

    @property
    def state(self) -> State:
        notes, committing = self.notes.values(), len(self.notes) > len(self.writing_notes)
        if self.save_id in registry.writing:
            return "running"
        # In an object store, `declare_dead` takes its tombstone back if the save has begun to commit.
        may_be_taken_back = bool(self.tombstone_size) and committing and not isinstance(self.data, LocalStore)
        entombed = self.has_tombstone and not may_be_taken_back
        replaced = any(self.save_id in save.replaced for save in self.folder.saves)
        if entombed or replaced or self.save_id in registry.uncommitted:
            return "dead"
        if not notes:
            return "finished" if self.has_rank_files else "empty"
        if any(note.liveness == "alive" for note in notes):
            return "running"
        if self.writing_notes:
            return "elsewhere" if all(note.liveness == "unknown" for note in notes) else "stopped"
        ended = all(
            note.liveness != "unknown" and note.same_mount and note.count_in_all == len(notes) for note in notes
        )
        unpublished = self.has_staged_manifest or self.folder.saves or not isinstance(self.data, LocalStore)
        return "dead" if ended and unpublished else "committing"

    @property
    def looks_published(self) -> bool:
        """On a disk, a save stages its manifest before it claims the commit. If that file is gone, it was renamed."""
        if self.state == "committing":
            return isinstance(self.data, LocalStore) and not self.has_staged_manifest
        return self.state == "finished"


def find(survey: Survey, own: str | None, only_own: bool = False) -> list[Leftover]:
    """All ranks call. What some node cannot list is left out, and so is what is behind a link, unless that is `own`."""
    folders = [f for f in survey.folders.values() if f.name == own or not (only_own or f.linked)]
    found = {
        (folder.name, save_id): Leftover(folder, save_id)
        for folder in folders
        if survey.complete and not folder.denied and (folder.saves or folder.damaged or not folder.has_manifest)
        for save_id in sorted(folder.data_ids - {save.id for save in folder.saves})
    }
    if not found:
        return []
    mine = survey.each(_look_into, found.values()) if survey.looks else []
    unlisted = set()
    for name, save_id, seen in survey.comm.union(mine):
        if seen is None:
            unlisted.add((name, save_id))
        else:
            _add(found[name, save_id], *seen)
    return [leftover for key, leftover in found.items() if key not in unlisted]


def clear(survey: Survey, leftovers: list[Leftover], given_up: Collection[str], force: bool = False) -> list[Leftover]:
    """Delete what is dead or can be made so, and return the rest. All ranks call.

    A save that is written from another machine is stopped only if its id is in `given_up`. `force` is the user's word
    that no job is running, and stands in for proof.
    """
    if not leftovers:
        return []
    if force:
        given_up = {leftover.save_id for leftover in leftovers}
    states, given_up = survey.comm.broadcast(([leftover.state for leftover in leftovers], set(given_up)))
    dead, stopping, empty = [], [], []
    for leftover, state in zip(leftovers, states):
        if state == "dead" or (force and state in ("committing", "finished")):
            dead.append(leftover)
        elif state == "stopped" or (state == "elsewhere" and leftover.save_id in given_up):
            stopping.append(leftover)
        elif state == "empty" and leftover.save_id in given_up:
            empty.append(leftover)
    dead = _not_committed(survey, dead, _stop(survey, stopping))

    # On node-local disks, the proof may lie on one disk alone. It must outlive a kill between two disks' deletions.
    claimed = [leftover for leftover in dead if len(leftover.notes) > len(leftover.writing_notes)]
    if claimed and survey.comm.size > 1:
        survey.on_each_disk(partial(_leave_tombstones, claimed))

    def delete() -> None:
        for leftover in dead:
            with deletion.best_effort():
                deletion.remove_data(leftover.folder.store, leftover.save_id)
        for leftover in empty:
            with deletion.best_effort():
                deletion.remove_if_empty(leftover.folder.store, leftover.save_id)

    if dead or empty:
        survey.on_each_disk(delete)
    return [leftover for leftover in leftovers if leftover not in dead + empty]


def _leave_tombstones(dead: list[Leftover]) -> None:
    for leftover in dead:
        with deletion.best_effort():
            deletion.leave_tombstone(leftover.data)


def _look_into(leftover: Leftover) -> tuple[str, str, Any]:
    data = leftover.data
    try:
        # A note that is renamed during the listing can be missed under both names. Asked for in this order, it is not.
        entries = listed(data, [claims.writing_note(0), claims.committing_note(0)])
        notes = tuple(tuple(_read_note(data, name)) for name in sorted(entries) if claims.NOTE.fullmatch(name))
        staged = any(is_unpublished(name, MANIFEST) for name in leftover.folder.store.entries())
    except CheckpointError:
        return leftover.folder.name, leftover.save_id, None
    size = sum(size or 0 for size in entries.values())
    seen = size, entries.get(claims.DEAD), any(map(RANK_FILE.fullmatch, entries)), staged, notes
    return leftover.folder.name, leftover.save_id, None if data.is_link() else seen


def _read_note(data: Store, name: str) -> _Note:
    owner = claims.Owner.read(data, name)
    if owner is None:
        return _Note(name, "unknown", 0, False)
    return _Note(name, owner.liveness(), owner.notes, owner.mount == claims.mount_of(data))


def _add(
    leftover: Leftover, size: int, tombstone_size: int | None, rank_files: bool, staged: bool, notes: Iterable[Any]
) -> None:
    leftover.size += size
    if tombstone_size is not None:
        leftover.tombstone_size = tombstone_size
    leftover.has_rank_files |= rank_files
    leftover.has_staged_manifest |= staged
    for note in map(_Note._make, notes):
        # Only the node that a note's process ran on knows whether it has ended.
        if note.name not in leftover.notes or note.liveness != "unknown":
            leftover.notes[note.name] = note


def _stop(survey: Survey, leftovers: list[Leftover]) -> list[Leftover]:
    """Those that can now never commit."""
    if not leftovers:
        return []
    stopped = []
    for number, leftover in enumerate(leftovers if survey.looks else ()):
        with deletion.best_effort():
            if any(claims.declare_dead(leftover.data, note) for note in leftover.writing_notes):
                stopped.append(number)
    return [leftovers[number] for number in survey.comm.union(stopped)]


def _not_committed(survey: Survey, dead: list[Leftover], stopped: list[Leftover]) -> list[Leftover]:
    """The survey is older than the proofs, and a save may have committed in between."""
    leftovers = dead + stopped
    if not leftovers:
        return []
    in_use = []
    for number, leftover in enumerate(leftovers if survey.looks else ()):
        # A manifest that cannot be read may be this save's, unless the save never came to commit.
        committed = leftover.save_id if leftover in dead and not leftover.has_tombstone else None
        with suppress(CheckpointError):
            summary = Summary.read(leftover.folder.store)
            committed = summary.id if summary else None
        if committed == leftover.save_id:
            in_use.append(number)
    in_use = survey.comm.union(in_use)
    return [leftover for number, leftover in enumerate(leftovers) if number not in in_use]
