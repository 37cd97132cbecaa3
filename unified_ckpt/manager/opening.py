"""One folder as a `Source`, in whichever format it holds, for ranks that may each see other files in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names, sections
from unified_ckpt.errors import CorruptCheckpointError, OptionError, StorageError, some
from unified_ckpt.format.manifest import LATEST, MANIFEST, MOST_BYTES, Manifest, save_ids
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.views import FolderViews
from unified_ckpt.importers import importer_for
from unified_ckpt.importers.deepspeed import tag_folder
from unified_ckpt.manager import stock_saves
from unified_ckpt.manager.descent import Save
from unified_ckpt.manager.survey import listed
from unified_ckpt.source import Source
from unified_ckpt.storage import Store, check_name


class Opener:
    """All ranks call each method together."""

    def __init__(self, comm: RankGroup, root: Store, facts: dict[str, Any]) -> None:
        self.comm, self.views, self._facts = comm, FolderViews(comm, root), facts
        self._entries: dict[str, dict[str, int | None]] = {}
        self._manifests: dict[str, Manifest] = {}
        self._superseded: dict[str, bool] = {}

    def entries(self, store: Store) -> dict[str, int | None]:
        """What any rank sees in a folder. A refusal is raised on all."""
        if store.location not in self._entries:
            views = self.views.distinct(lambda: _listed_or_why_not(store))
            for refusal in (view for view in views if isinstance(view, str)):
                raise StorageError(refusal)
            self._entries[store.location] = {name: size for view in views for name, size in view.items()}
        return self._entries[store.location]

    def open(self, folder: Store, named_by: str | None = None) -> Source:
        store = self.innermost(folder)
        names = self.entries(store)
        if self._superseded.get(folder.location):
            self.comm.warn(f"{folder.location} holds a unified save and a later stock one. The stock one is read.")
        elif MANIFEST in names:
            return self._unified(store, names)
        elif save_ids(names) and tag_folder.recognises(names):
            self.comm.warn(f"{store.path(MANIFEST)} is missing, so the stock checkpoint beside it is read.")
        elif save_ids(names):
            raise CorruptCheckpointError(
                f"{store.path(MANIFEST)} is missing: the save did not finish, or it was deleted."
            )
        if importer := importer_for(names):
            return importer(store, self.comm, self._facts)
        said = f", although {named_by} names it" if named_by else ""
        found = f"holds no checkpoint that can be read ({some(sorted(names))})" if names else "is missing or empty"
        raise CorruptCheckpointError(f"{store.location} {found}{said}.")

    def is_ours(self, store: Store) -> bool:
        """Whether the last save into the folder is in our format, whole or not."""
        names = self.entries(store)
        if MANIFEST not in names:
            return bool(save_ids(names))
        if store.location not in self._superseded:
            self._superseded[store.location] = stock_saves.may_hold_one(names) and self._stock_is_later(store)
        return not self._superseded[store.location]

    def is_unfinished(self, folder: Store) -> bool:
        names = self.entries(self.innermost(folder))
        return MANIFEST not in names and (bool(save_ids(names)) or not importer_for(names))

    def innermost(self, store: Store) -> Store:
        """Other programs nest one checkpoint in another."""
        if self.is_ours(store):
            return store
        names = self.entries(store)
        inner = self.pointed_at(store, names)[1] or folder_names.inner(n for n, size in names.items() if size is None)
        return store.child(inner[0]) if inner else store

    def pointed_at(self, store: Store, names: Mapping[str, Any]) -> tuple[str, list[str]]:
        """The file that names the latest tag, and the tags that the ranks find in it."""
        pointer = next((name for name in folder_names.POINTERS if names.get(name) is not None), None)
        if pointer is None:
            return LATEST, []
        contents = self.views.distinct(lambda: store.read(pointer, 4096))
        texts = {data.decode("utf-8-sig", "replace").strip() for data in contents if data is not None}
        try:
            tags = sorted(folder_names.main_tag(check_name(text, "tag"), names) for text in texts)
        except OptionError as error:
            self.comm.warn(f"{store.path(pointer)} is damaged, so the newest checkpoint there is taken. {error}")
            return pointer, []
        gone = folder_names.outlives_inner(names) and importer_for(names) and not names.keys() & tags
        return pointer, [] if gone else tags

    def manifest(self, store: Store) -> Manifest:
        """The newest that any node has. Its data was durable everywhere before any node committed it."""
        if store.location in self._manifests:
            return self._manifests[store.location]
        whole, damage = [], None
        for data in self.views.distinct(lambda: store.read(MANIFEST, MOST_BYTES)):
            try:
                whole += [] if data is None else [Manifest.decode(data, store.path(MANIFEST))]
            except CorruptCheckpointError as error:
                damage = error
        if not whole:
            raise damage or CorruptCheckpointError(f"{store.path(MANIFEST)} is missing.")
        newest = max(whole, key=lambda manifest: manifest.id)
        if damage:
            # The damaged copy may be the only one of a later save.
            if max(save_ids(self.entries(store)), default="") > newest.id:
                raise damage
            self.comm.warn(f"Another node's copy is used. {damage}")
        return self._manifests.setdefault(store.location, newest)

    def _stock_is_later(self, store: Store) -> bool:
        try:
            manifest = self.manifest(store)
        except CorruptCheckpointError:
            return False  # opening it raises the error
        if not Save.of("", manifest).run:
            self.comm.warn(
                f"{store.location} also holds a stock checkpoint, and nothing says which of the two is later. "
                f"The unified one is read. To read the stock one, move {MANIFEST} and its data folder away."
            )
        return any(self.views.distinct(lambda: stock_saves.is_later(store, manifest)))

    def _unified(self, store: Store, names: Mapping[str, Any]) -> UnifiedSource:
        source = UnifiedSource(store, self.manifest(store), self.views)
        if not Save.of("", source.manifest).run and any(map(folder_names.is_further_model, names)):
            source.parts = {**source.parts, **self._model_folders(source)}
        return source

    def _model_folders(self, main: UnifiedSource) -> dict[str, Source]:
        """In format 1, each of Accelerate's further models is a save of its own, tied to the first by a token."""
        states, parts = main.states(), {}
        for name in map(folder_names.further_model, range(1, states.get(sections.ACCELERATE, {}).get("models", 1))):
            part = self.open(main.store.child(name))
            if part.states().get("part", {}).get("token") != states["part"]["token"]:
                raise CorruptCheckpointError(f"{part.path} is from another save than {main.path}.")
            parts[name] = part
        return parts


def _listed_or_why_not(store: Store) -> dict[str, int | None] | str:
    try:
        return listed(store)
    except StorageError as error:
        return str(error)
