"""Deleting old saves and what dead ones left. Only files that a save wrote are touched.

A failure to delete is logged rather than raised, since no checkpoint is the worse for it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, StorageError, log
from unified_ckpt.format.manifest import (
    DATA_FOLDER,
    LATEST,
    MANIFEST,
    MOST_BYTES,
    RANK_FILE,
    DerivedFile,
    FileName,
    Manifest,
    data_folder,
    new_save_id,
)
from unified_ckpt.format.reader import derived_fault
from unified_ckpt.storage import Store

# In a save's data folder while it commits: the files with fixed names that a kill could leave in no manifest.
_COPIES = "copies.json"
_Copies = TypeAdapter(dict[FileName, DerivedFile])


class _Process:
    """The saves that this process has begun."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.started = self.newest = new_save_id()
        self.ids: set[str] = set()
        self.roots: set[str] = set()

    def outlived(self, save_id: str) -> bool:
        """Any other uncommitted save may be one that another job is writing into the same folder."""
        return save_id < self.started or save_id in self.ids


_process = _Process()


def abandoned(ids: Iterable[str]) -> bool:
    """Whether nobody can still be writing any of these uncommitted saves."""
    return all(map(_process.outlived, ids))


@contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        log.warning("Older files could not be cleared, and are left for a later save: %s", error)


def _manifest(folder: Store) -> Manifest | None:
    data = folder.read(MANIFEST, MOST_BYTES)
    return None if data is None else Manifest.decode(data, folder.path(MANIFEST))


def readable_manifest(folder: Store) -> Manifest | None:
    with suppress(CheckpointError):
        return _manifest(folder)
    return None


def save_ids(names: Iterable[str]) -> list[str]:
    return [match[1] for name in names if (match := DATA_FOLDER.fullmatch(name))]


def note_copies(folder: Store, save_id: str, derived: Mapping[str, DerivedFile]) -> None:
    """Record the copies that a save is about to publish, and those of the save that it replaces."""
    replaced = readable_manifest(folder)
    if copies := {**(replaced.derived if replaced else {}), **derived}:
        folder.child(data_folder(save_id)).write(_COPIES, _Copies.dump_json(copies))


def clear_replaced(folder: Store, save_id: str) -> None:
    """Clear a folder of the saves that `save_id` has replaced."""
    with best_effort():
        _remove_orphans(folder, folder.child(data_folder(save_id)))
        remove_data(folder, [other for other in save_ids(folder.entries()) if other != save_id])


def remove_save(folder: Store) -> None:
    """Copies go first, while the manifest still names them; data goes last, once nothing points at it."""
    with suppress(CorruptCheckpointError):
        if manifest := _manifest(folder):
            _remove_derived(folder, list(manifest.derived))
    folder.remove(MANIFEST)
    remove_data(folder, save_ids(folder.entries()))


def remove_data(folder: Store, ids: list[str]) -> None:
    for save_id in ids:
        data = folder.child(data_folder(save_id))
        if not data.is_link():
            _remove_orphans(folder, data)
            with ThreadPoolExecutor(data.readers, "unified_ckpt-delete") as pool:
                list(pool.map(data.remove, filter(RANK_FILE.fullmatch, data.entries())))
            data.tidy()
    folder.tidy()


def open_save(comm: RankGroup, folder: Store, among_tags: bool) -> str:
    """Clear dead saves before a new one needs their space, and give it an id that sorts after those there."""
    root, name = folder.parent()
    views = comm.distinct(root.identity())[1]
    first_time = comm.broadcast(root.location not in _process.roots)
    names = []
    if views.index(views[comm.rank]) == comm.rank:
        names = list({name, *_folders(root)}) if among_tags and first_time else [name]
    survey = _Survey(comm, root, names, read_all=False)
    survey.clear(expired=[], taken_over=name)
    newest = max([_process.newest, *(other for ids in survey.here.values() for other in ids)])
    _process.newest = comm.reduce(newest, lambda ids: new_save_id(after=max(ids)))
    _process.ids.add(_process.newest)
    _process.roots.add(root.location)
    return _process.newest


def thin_out(comm: RankGroup, root: Store, tag: str, keep_last: int | None, disk_leader: bool) -> None:
    """Apply `keep_last` and clear dead saves beside `tag`, in every node's folder by one shared decision."""
    names = None
    with best_effort():
        names = [name for name in (_folders(root) if disk_leader else []) if name != tag]
    # Another node's data would look dead without this one's manifests.
    if comm.reduce(names is None, any):
        return
    survey = _Survey(comm, root, names or [], read_all=keep_last is not None)
    protected = {name for name, _, kept in survey.committed if kept}
    newest_first = list(dict.fromkeys(name for name, _, _ in survey.committed if name not in protected))
    survey.clear(expired=newest_first[keep_last - 1 :] if keep_last else [])
    if disk_leader:
        with best_effort():
            root.tidy(only=LATEST)


def _folders(root: Store) -> list[str]:
    return [name for name, size in root.entries().items() if size is None]


@dataclass
class _Found:
    """One node's view of one folder."""

    ids: list[str] = field(default_factory=list)
    # The committed id ("" where it is not known), and whether `keep_last` must leave it alone.
    committed: tuple[str, bool] | None = ("", True)

    @classmethod
    def look(cls, folder: Store, name: str, read_all: bool) -> _Found:
        # A link leads to a save that has another name, or that belongs to another run.
        if folder.is_link():
            return cls()
        try:
            entries = folder.entries()
        except StorageError:  # such as lost+found
            return cls()
        ids = save_ids(entries)
        if MANIFEST not in entries:
            return cls(ids, None)
        # Manifests can be large, so they are read only where something may go.
        manifest = readable_manifest(folder) if read_all or len(ids) > 1 else None
        # Under another name, it is a copy that the user made in order to keep it.
        return cls(ids, (manifest.id, manifest.pinned or manifest.name != name)) if manifest else cls(ids)


class _Survey:
    """The saves in some folders of `root`: on this node, and those that any node has committed."""

    def __init__(self, comm: RankGroup, root: Store, names: list[str], read_all: bool) -> None:
        with ThreadPoolExecutor(root.readers, "unified_ckpt-list") as pool:
            found = dict(zip(names, pool.map(lambda name: _Found.look(root.child(name), name, read_all), names)))
        self.root = root
        self.here = {name: folder.ids for name, folder in found.items()}
        mine = [(name, *folder.committed) for name, folder in found.items() if folder.committed]
        self.committed: list[tuple[str, str, bool]] = sorted(comm.union(mine), key=lambda save: save[1], reverse=True)

    def clear(self, expired: list[str], taken_over: str | None = None) -> None:
        in_use = {(name, save_id) for name, save_id, _ in self.committed}
        for name, ids in self.here.items():
            loose = [other for other in ids if (name, other) not in in_use]
            dead = [other for other in loose if name == taken_over or _process.outlived(other)]
            with best_effort():
                if name in expired:
                    remove_save(self.root.child(name))
                elif dead and (name, "") not in in_use:
                    remove_data(self.root.child(name), dead)


def _remove_orphans(folder: Store, data: Store) -> None:
    """Delete the noted copies that are not the committed save's. Their checksums prove that a save wrote them."""
    noted = data.read(_COPIES, MOST_BYTES)
    if noted is None:
        return
    manifest = _manifest(folder)
    live = manifest.derived if manifest else {}
    with suppress(ValidationError):
        copies = _Copies.validate_json(noted).items()
        orphans = [name for name, file in copies if live.get(name) != file and not derived_fault(folder, name, file)]
        _remove_derived(folder, orphans)
    data.remove(_COPIES)


def _remove_derived(folder: Store, names: list[str]) -> None:
    for name in names:
        parents = [name[:at] for at in reversed(range(len(name))) if name[at] == "/"]
        if not any(folder.child(parent).is_link() for parent in parents):
            folder.remove(name)
            for parent in parents:
                folder.child(parent).tidy()
