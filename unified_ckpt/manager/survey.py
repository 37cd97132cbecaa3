"""What the folders of a run hold, put together from all nodes' views of them. Nothing here changes a file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names
from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from unified_ckpt.format.manifest import LATEST, MANIFEST, Summary, save_ids
from unified_ckpt.importers import importer_for
from unified_ckpt.manager import stock_saves
from unified_ckpt.manager.descent import Save
from unified_ckpt.manager.naming import Naming
from unified_ckpt.storage import LocalStore, Store

T = TypeVar("T")


def listed(store: Store, expected: Iterable[str] = (MANIFEST, LATEST)) -> dict[str, int | None]:
    """A folder's entries. A mount may cache them, so the files that matter most are also asked for by name."""
    entries = store.entries()
    for name in expected if isinstance(store, LocalStore) else ():
        if name not in entries and (size := store.size(name)) is not None:
            entries[name] = size
    return entries


class _Listing(NamedTuple):
    """One node's view of one folder, in a few values that are cheap to send."""

    name: str
    data_ids: tuple[str, ...] = ()
    has_manifest: bool = False
    has_files: bool = False
    has_stock: bool = False
    has_trainer_state: bool = False
    linked: bool = False
    denied: str = ""


@dataclass(eq=False)
class Folder:
    """One folder of a run, over all nodes."""

    name: str
    store: Store
    # Of its data folders, committed or not.
    data_ids: set[str] = field(default_factory=set)
    has_manifest: bool = False
    # The committed save. There are several where the nodes' own disks disagree, and none if no manifest was read.
    saves: list[Save] = field(default_factory=list)
    # Whether some node's manifest is damaged, and whether a stock save was made here after ours.
    damaged: bool = False
    superseded: bool = False
    # Whether it has any entry, another program's checkpoint, and Trainer's state file.
    has_files: bool = False
    has_stock: bool = False
    has_trainer_state: bool = False
    # A link leads to a save that has another name, or that belongs to another run.
    linked: bool = False
    # Why nothing can be said of it: it cannot be read, or a newer release wrote it.
    denied: str = ""

    @property
    def save(self) -> Save | None:
        """The checkpoint that a load of this folder would take, if it holds one."""
        if self.saves and not self.superseded:
            return max(self.saves, key=lambda save: save.id)
        return Save.by_name(self.name) if self.has_manifest or self.has_stock else None


class Survey:
    """All ranks make one together. `looks` says whether this rank lists: at least one must for each disk."""

    def __init__(
        self,
        comm: RankGroup,
        root: Store,
        looks: bool,
        *,
        naming: Naming | None,
        also: Collection[str] = (),
        read_all: bool = True,
    ) -> None:
        """Surveys the folders that fit `naming`, if one is given, and those named in `also`.

        Manifests can be large. Without `read_all`, they are read only where something may be left over.
        """
        self.comm, self.root, self.looks = comm, root, looks
        self._mine = self._list(naming, also) if looks else []
        listings = comm.union([None] if self._mine is None else [tuple(listing) for listing in self._mine])
        # Without one node's manifests, another node's data would look dead.
        self.complete = None not in listings
        self.folders: dict[str, Folder] = {}
        for values in filter(None, listings):
            self._add(_Listing(*values))
        self._read_manifests(
            [name for name, folder in self.folders.items() if read_all or name in also or len(folder.data_ids) > 1]
        )

    def saves(self) -> list[Save]:
        return [save for folder in self.folders.values() for save in (*folder.saves, folder.save) if save]

    def data_ids(self) -> set[str]:
        return {save_id for folder in self.folders.values() for save_id in folder.data_ids}

    def each(self, look: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
        """Look at several things at once, on this rank."""
        with ThreadPoolExecutor(self.root.readers, "unified_ckpt-list") as pool:
            return list(pool.map(look, items))

    def on_each_disk(self, action: Callable[[], None]) -> None:
        """Rank 0 goes first, so that on a shared disk the others find nothing left to do."""
        if self.comm.rank == 0:
            action()
        self.comm.barrier()
        if self.looks and self.comm.rank != 0:
            action()
        self.comm.barrier()

    def _list(self, naming: Naming | None, also: Collection[str]) -> list[_Listing] | None:
        try:
            names = naming.folders(self.root.entries()) if naming else []
        except StorageError:
            return None
        return self.each(self._listing, sorted({*names, *also}))

    def _listing(self, name: str) -> _Listing:
        store = self.root.child(name)
        try:
            entries = listed(store, [MANIFEST])
        except StorageError as error:
            return _Listing(name, denied=str(error))
        ids = tuple(sorted(save_ids(entries)))
        # A save of ours puts model files in place before its manifest, so those alone are no stock checkpoint.
        stock = stock_saves.may_hold_one(entries) if ids else importer_for(entries) or folder_names.inner(entries)
        return _Listing(
            name, ids, MANIFEST in entries, bool(entries), bool(stock), TRAINER_STATE in entries, store.is_link()
        )

    def _add(self, listing: _Listing) -> None:
        folder = self.folders.setdefault(listing.name, Folder(listing.name, self.root.child(listing.name)))
        folder.data_ids.update(listing.data_ids)
        folder.has_manifest |= listing.has_manifest
        folder.has_files |= listing.has_files
        folder.has_stock |= listing.has_stock
        folder.has_trainer_state |= listing.has_trainer_state
        folder.linked |= listing.linked
        folder.denied = folder.denied or listing.denied

    def _read_manifests(self, names: Collection[str]) -> None:
        """Rank 0 reads first. Other nodes read only the manifests that may differ from its."""
        wanted = {name for name in names if self.folders[name].has_manifest}
        if not wanted:
            return
        mine = [listing.name for listing in self._mine or () if listing.has_manifest and listing.name in wanted]
        for reading in self.comm.broadcast(self.each(self._read, mine) if self.comm.rank == 0 else None):
            self._note(*reading)
        open_questions = {name for name in wanted if not self._is_settled(self.folders[name])}
        if open_questions and self.comm.size > 1:
            mine = [name for name in mine if name in open_questions and self.comm.rank != 0]
            for readings in self.comm.distinct(self.each(self._read, mine))[0]:
                for reading in readings:
                    self._note(*reading)

    @staticmethod
    def _is_settled(folder: Folder) -> bool:
        return bool(folder.saves) and folder.data_ids <= {folder.saves[0].id}

    def _read(self, name: str) -> tuple[str, str, Any]:
        folder = self.folders[name]
        try:
            if (summary := Summary.read(folder.store)) is None:
                return name, "gone", None
            superseded = folder.has_stock and stock_saves.is_later(folder.store, summary)
        except CorruptCheckpointError:
            return name, "damaged", None
        except CheckpointError as error:
            return name, "denied", str(error)
        return name, "superseded" if superseded else "whole", asdict(Save.of(name, summary))

    def _note(self, name: str, outcome: str, value: Any) -> None:
        folder = self.folders[name]
        folder.damaged |= outcome == "damaged"
        folder.superseded |= outcome == "superseded"
        if outcome == "denied":
            folder.denied = value
        elif value is not None and (save := Save(**value)) not in folder.saves:
            folder.saves.append(save)
