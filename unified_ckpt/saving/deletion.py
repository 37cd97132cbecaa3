"""Deleting the files of one save, in an order that a kill cannot spoil. Only files that a save wrote are touched."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, log
from unified_ckpt.format.added_state import ADDED_FILE
from unified_ckpt.format.manifest import (
    MANIFEST,
    MOST_BYTES,
    RANK_FILE,
    DerivedFile,
    DerivedFiles,
    Summary,
    data_folder,
    save_ids,
)
from unified_ckpt.format.reader import derived_fault
from unified_ckpt.saving.claims import DEAD, NOTE
from unified_ckpt.storage import RemoteStore, Store

# In a save's data folder while it commits: the files with fixed names that a kill could leave in no manifest.
_COPIES = "copies.json"


@contextmanager
def best_effort() -> Iterator[None]:
    """No checkpoint is the worse for a failure to delete, so that is only logged."""
    try:
        yield
    except CheckpointError as error:
        log.warning("Older files could not be cleared, and are left for a later save: %s", error)


def note_copies(folder: Store, save_id: str, derived: Mapping[str, DerivedFile]) -> None:
    """Record the copies that a save is about to publish, and those of the save that it replaces."""
    copies = dict(derived)
    with suppress(CheckpointError):
        if replaced := Summary.read(folder):
            copies = replaced.derived | copies
    if copies:
        folder.child(data_folder(save_id)).write(_COPIES, DerivedFiles.dump_json(copies, exclude_none=True))


def remove_stale_copies(folder: Store, save_id: str) -> None:
    """Delete the noted copies that are not the committed save's. Their checksums prove that a save wrote them."""
    data = folder.child(data_folder(save_id))
    noted = data.read(_COPIES, MOST_BYTES)
    if noted is None:
        return
    committed = Summary.read(folder)
    live = committed.derived if committed else {}
    with suppress(ValidationError):
        copies = DerivedFiles.validate_json(noted).items()
        stale = [name for name, file in copies if live.get(name) != file and not derived_fault(folder, name, file)]
        _remove_derived(folder, stale)
    data.remove(_COPIES)


def remove_committed(folder: Store, ids: Collection[str]) -> bool:
    """Copies go first, while the manifest still names them. Data goes last, once nothing points at it.

    Returns False, and deletes nothing, if another job has since committed a save that is not one of these.
    """
    committed = Summary.read(folder)
    if committed and committed.id not in ids:
        return False
    if committed:
        _remove_derived(folder, committed.derived)
        if not _uncommit(folder, committed.id):
            return False
    for save_id in sorted(ids):
        remove_data(folder, save_id)
    return True


def remove_damaged_manifest(folder: Store, ids: Collection[str]) -> bool:
    """Returns False, and deletes nothing, if another job has since committed a save that is not one of these."""
    version = folder.version(MANIFEST) if isinstance(folder, RemoteStore) else None
    with suppress(CorruptCheckpointError):
        if (committed := Summary.read(folder)) and committed.id not in ids:
            return False
    if isinstance(folder, RemoteStore):
        return version is None or folder.remove_version(MANIFEST, version)
    folder.remove(MANIFEST)
    return True


def remove_data(folder: Store, save_id: str, keep_tombstone: bool = False) -> None:
    """Delete a data folder that is known to be dead, and then the folder above it if nothing else is there."""
    data = folder.child(data_folder(save_id))
    if data.is_link():
        return
    if names := data.entries():
        if DEAD not in names:
            _mark_dead(data)
        remove_stale_copies(folder, save_id)
        with ThreadPoolExecutor(data.readers, "unified_ckpt-delete") as pool:
            list(pool.map(data.remove, [*filter(RANK_FILE.fullmatch, names), *filter(ADDED_FILE.fullmatch, names)]))
        for note in filter(NOTE.fullmatch, names):
            data.remove(note)
        data.tidy()
        _tidy_unless_in_use(folder)
        if not keep_tombstone:
            data.remove(DEAD)
    remove_if_empty(folder, save_id)


def leave_tombstone(data: Store) -> None:
    """In a data folder that is known to be dead, if this disk has it."""
    if not data.is_link() and (names := data.entries()) and DEAD not in names:
        _mark_dead(data)


def leave_tombstones_beside_notes(folder: Store, ids: Iterable[str]) -> None:
    """For expired saves, where this disk has their notes and no manifest of theirs."""
    for save_id in ids:
        data = folder.child(data_folder(save_id))
        if _has_notes(data) and not ((committed := Summary.read(folder)) and committed.id == save_id):
            leave_tombstone(data)


def remove_if_empty(folder: Store, save_id: str) -> None:
    """Drop a data folder that holds no finished file. This needs no proof: a folder with files refuses to go."""
    folder.child(data_folder(save_id)).tidy()
    _tidy_unless_in_use(folder)


def is_in_use(folder: Store) -> bool:
    """Whether a save into the folder may be under way."""
    return any(_has_notes(folder.child(data_folder(save_id))) for save_id in save_ids(folder.entries()))


def _uncommit(folder: Store, save_id: str) -> bool:
    """Remove the manifest, and leave a tombstone by which a later job can finish a deletion that was killed."""
    if isinstance(folder, RemoteStore):
        return _uncommit_in_bucket(folder, save_id)
    data, tombstone = folder.child(data_folder(save_id)), f"{data_folder(save_id)}/{DEAD}"
    if data.is_link() or not data.entries():
        folder.remove(MANIFEST)
        return True
    # In one step, or a mount that hides the manifest would take the data from under it.
    if not folder.move(MANIFEST, tombstone):
        return False
    # Another job may have committed under this name just now.
    with suppress(CorruptCheckpointError):
        if (moved := Summary.read(folder, tombstone)) and moved.id != save_id:
            return not folder.move(tombstone, MANIFEST)
    return True


def _uncommit_in_bucket(folder: RemoteStore, save_id: str) -> bool:
    """A bucket hides no manifest, so the tombstone can come first. After a kill in between, the save is still whole."""
    # Asked before the manifest is read, so that it cannot be the version of one that another job commits afterwards.
    version = folder.version(MANIFEST)
    committed = Summary.read(folder)
    if version is None or committed is None or committed.id != save_id:
        return committed is None
    leave_tombstone(folder.child(data_folder(save_id)))
    return folder.remove_version(MANIFEST, version)


def _tidy_unless_in_use(folder: Store) -> None:
    # The unpublished files beside the manifest may be those of a save that is about to commit.
    if not is_in_use(folder):
        folder.tidy()


def _mark_dead(data: Store) -> None:
    with suppress(CheckpointError):  # deleting must work on a full disk
        data.write(DEAD, b"")


def _has_notes(data: Store) -> bool:
    return any(map(NOTE.fullmatch, data.entries()))


def _remove_derived(folder: Store, names: Iterable[str]) -> None:
    for name in names:
        parents = [name[:at] for at in reversed(range(len(name))) if name[at] == "/"]
        if not any(folder.child(parent).is_link() for parent in parents):
            folder.remove(name)
            for parent in parents:
                folder.child(parent).tidy()
