"""A node-local folder that holds a run's latest save, beside the folder of its durable ones.

Nodes come and go with whatever they hold, so the fast folder cannot say which of its saves are still the run's. A note
in the durable folder does. Each start of training replaces it, and only the saves that it admits are ever resumed.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress

import xxhash
from pydantic import BaseModel, ValidationError

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, some
from unified_ckpt.format.manifest import new_save_id
from unified_ckpt.format.views import FolderViews
from unified_ckpt.manager.descent import Save
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.places import Found, Places, found_in
from unified_ckpt.manager.registry import place_of, registry
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.saving import deletion
from unified_ckpt.storage import LocalStore, Store

NOTE = "_unified_fast.json"


class _Start(BaseModel):
    """The note's content: the last start of training that had a fast folder."""

    launch: str
    # Sorts after the ids of all saves that were made before the start, and before those that were made after it.
    since: str
    # The id of the save that it went on from.
    resumed: str

    def admits(self, save: Save) -> bool:
        return save.id == self.resumed or (save.launch == self.launch and save.id > self.since)


class FastFolder:
    """All ranks call each method together. `durable` is the manager of the run's durable folder."""

    def __init__(self, durable: CheckpointManager, local_dir: LocalStore) -> None:
        self.comm, self.durable = durable.comm, durable
        # A folder of the run's own, so that nothing else in `local_dir` is ever deleted.
        name = self.comm.broadcast("run-" + xxhash.xxh3_64_hexdigest(ascii(place_of(durable.root)).encode()))
        self.root = local_dir.anchored().child(name)

    def manager(self, comm: RankGroup | None = None) -> CheckpointManager:
        policy = RetentionPolicy(keep=1, whole_folders=True)
        return CheckpointManager(comm or self.comm, self.root, self.durable.naming, policy, optional=True)

    def holds(self, folder: Store) -> bool:
        return self.comm.broadcast(place_of(folder.parent()[0]) == place_of(self.root))

    def places(self) -> Places:
        return _FastAndDurable(self)

    def last_start(self) -> _Start | None:
        """Where the durable folder is node-local too, the nodes may have different notes."""
        root, starts = self.durable.root, []
        for content in FolderViews(self.comm, root).distinct(lambda: _note_in(root)):
            with suppress(ValidationError):
                starts.append(_Start.model_validate_json(content))
        return max(starts, key=lambda start: start.since, default=None)

    def start(self, resumed: str) -> None:
        """From now on, the run's fast saves are the one with the id `resumed` and those that this process makes."""
        self.durable.begin()
        last = self.last_start()
        since = new_save_id(after=max(registry.highest, last.since if last else ""))
        launch, registry.highest = self.comm.broadcast((registry.launch, since))
        if FolderViews(self.comm, self.durable.root).is_leader:
            start = _Start(launch=launch, since=registry.highest, resumed=resumed)
            self.durable.root.write(NOTE, start.model_dump_json().encode())
        self.comm.barrier()

    def make_ready(self, keep: Collection[str]) -> list[str]:
        """After `start`, whose note is the proof that no job will resume the others: delete all but these saves.

        Returns the names of the saves that it has deleted.
        """
        manager, names = self.manager(), []
        manager.check_folder()
        registry.pool.spares.release(self.root.location)
        if FolderViews(self.comm, self.root).is_leader:
            names = sorted(self.root.entries().keys() - set(keep))
            for name in names:
                _delete(self.root, name)
        deleted = self.comm.union(list(filter(manager.naming.fits, names)))
        manager.begin()
        registry.join_lines([self.durable.root, self.root])
        return deleted

    def free(self) -> None:
        """Once a durable save has made all of it useless."""
        registry.pool.spares.release(self.root.location)
        if FolderViews(self.comm, self.root).is_leader:
            shutil.rmtree(self.root.location, ignore_errors=True)
        if FolderViews(self.comm, self.durable.root).is_leader:
            with deletion.best_effort():
                self.durable.root.remove(NOTE)
        self.comm.barrier()


class _FastAndDurable(Places):
    """Whatever is wrong with the fast folder, the run goes on as it would without one."""

    def __init__(self, folder: FastFolder) -> None:
        super().__init__([folder.manager(), folder.durable])
        self._folder = folder

    def _found(self, tag: str | None) -> list[list[Found]]:
        fast, durable = self.managers
        in_durable, start = found_in(durable, tag), self._folder.last_start()
        try:
            with self.comm.attempt():
                in_fast = found_in(fast, tag)
                unfinished = fast.locator.search(tag).unfinished
        except CheckpointError as error:
            self.comm.warn(f"Passing over {fast.root.location}. {error}")
            self.managers = [durable]
            return [in_durable]
        in_fast = [found for found in in_fast if found.save.name not in unfinished]
        own = [found for found in in_fast if start and start.admits(found.save) and self._is_last(start, found.save)]
        if others := [found.path for found in in_fast if found not in own]:
            self.comm.warn(f"Passing over {some(others)}, which is of another run or of a branch that this one left.")
        for found in own:
            found.attempt.optional = True
        return [own, in_durable]

    def _is_last(self, start: _Start, fast: Save) -> bool:
        """Whether no job has trained since that start. One without a fast folder leaves the note as it is."""
        ranking = self._folder.durable.locator.search(None).ranking
        for folder in ranking.survey.folders.values() if ranking else ():
            for save in folder.saves:
                if save.launch != start.launch and (save.id > start.since or save.has_left(fast)):
                    return False
            is_stock = folder.has_trainer_state and not (folder.data_ids or folder.has_manifest)
            if is_stock and not fast.knows(Save.by_name(folder.name)):
                return False
        return True

    def _nothing_whole(self, tag: str | None, tried: list[Found]) -> Exception:
        durable = self._folder.durable
        if durable.locator.attempts(tag) or durable.locator.why_not_afresh(tag):
            self.managers = [durable]
            return super()._nothing_whole(tag, tried)
        if tried:
            self.comm.warn(f"No fast save is whole, and the run has made no durable one. {tried[0].attempt.error}")
        return self._start_afresh(tag, [durable])


def _note_in(root: Store) -> bytes:
    with suppress(CorruptCheckpointError):
        return root.read(NOTE, 4096) or b""
    return b""


def _delete(folder: Store, name: str) -> None:
    path = folder.path(name)
    # Unlike pathlib's, these raise no OSError on a failing disk.
    if os.path.islink(path) or not os.path.isdir(path):
        folder.remove(name)
        return
    # Several machines may be deleting the same folder on a shared disk.
    shutil.rmtree(path, ignore_errors=True)
