"""From the path that a user gives to the checkpoint that they mean, on every rank alike."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names
from unified_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, OptionError, StorageError, some
from unified_ckpt.format.manifest import LATEST, MANIFEST, MOST_BYTES, Manifest
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.views import FolderViews
from unified_ckpt.importers import importer_for
from unified_ckpt.importers.deepspeed import stock
from unified_ckpt.manager.retention import readable_manifest, save_ids
from unified_ckpt.saving import background
from unified_ckpt.source import Request, Source
from unified_ckpt.storage import Location, Store, check_name, open_store

T = TypeVar("T")


@dataclass
class Candidate:
    """A folder that should hold a checkpoint."""

    store: Store
    # The file that says so, if one does.
    named_by: str | None = None
    # Whether it is only a guess, with an older one to try if its save never finished.
    may_skip: bool = False


class Locator:
    """Looks into folders for a rank group whose ranks may each see other files. All ranks call together."""

    def __init__(self, comm: RankGroup, location: Location, facts: Mapping[str, Any] | None = None) -> None:
        background.settle()
        self.comm, self._facts = comm, dict(facts or {})
        self.root = open_store(location)
        self._folder_views = FolderViews(comm, self.root)

    def use_first(self, tag: str | None, use: Callable[[Source], T]) -> T:
        """Call `use` on the checkpoint meant. If the latest was meant and is damaged, go on to the one before."""
        first: Exception | None = None
        passed: dict[str, Exception] = {}
        for candidate in self._candidates(tag):
            for path, error in list(passed.items())[-1:]:
                self.comm.warn(f"Passing over {path} for the checkpoint before it. {error}")
            try:
                with self.comm.attempt():
                    source = self._open(candidate)
                    if tag is None and isinstance(source, UnifiedSource):
                        self._warn_of_later_saves(source.manifest.id, passed)
                    return use(source)
            except CorruptCheckpointError as damage:
                first = first or damage
                passed[candidate.store.location] = damage
        raise first or self._not_found(tag)

    def newest(self, tag: str | None = None) -> Source:
        """The checkpoint meant. Saves that never finished are passed over, but damaged ones are not."""
        for candidate in self._candidates(tag):
            if not (candidate.may_skip and self._is_unfinished(candidate.store)):
                return self._open(candidate)
            self.comm.warn(f"Passing over {candidate.store.location}, whose save did not finish.")
        raise self._not_found(tag)

    def holds_unified(self, tag: str | None) -> bool:
        """Whether the checkpoint meant is in our format, whole or not."""
        try:
            for candidate in self._candidates(tag):
                if names := self.entries(candidate.store):
                    return MANIFEST in names or bool(save_ids(names))
        except OptionError:  # a tag that only another program's loader accepts
            pass
        return False

    def meant(self, tag: str | None) -> Store | None:
        """The folder that `use_first` would try first."""
        try:
            return next((candidate.store for candidate in self._candidates(tag)), None)
        except (OptionError, CorruptCheckpointError):
            return None

    def _open(self, candidate: Candidate) -> Source:
        store = candidate.store
        names = self.entries(store)
        if MANIFEST in names:
            return UnifiedSource(store, self._manifest(store), self._folder_views)
        if save_ids(names) and stock.recognises(names):
            self.comm.warn(f"{store.path(MANIFEST)} is missing, so the stock checkpoint beside it is read.")
        elif save_ids(names):
            raise CorruptCheckpointError(
                f"{store.path(MANIFEST)} is missing: the save did not finish, or it was deleted."
            )
        if importer := importer_for(names):
            return importer(store, self.comm, self._facts)
        said = f", although {candidate.named_by} names it" if candidate.named_by else ""
        found = f"holds no checkpoint that can be read ({some(sorted(names))})" if names else "is missing or empty"
        raise CorruptCheckpointError(f"{store.location} {found}{said}.")

    def entries(self, store: Store) -> dict[str, int | None]:
        """What any rank sees in a folder."""
        return {name: size for view in self._views(store.entries) for name, size in view.items()}

    def _is_unfinished(self, store: Store) -> bool:
        names = self.entries(store)
        return MANIFEST not in names and (bool(save_ids(names)) or not importer_for(names))

    def _warn_of_later_saves(self, taken: str, passed: Collection[str]) -> None:
        """A deleted manifest, or a changed digit in `latest`, must not set a run back in silence."""

        def look() -> list[tuple[str, bool]]:
            later = []
            for folder in (self.root.child(name) for name, size in self.root.entries().items() if size is None):
                if folder.location not in passed and max(save_ids(_listed(folder)), default="") > taken:
                    manifest = readable_manifest(folder)
                    if manifest is None or (manifest.id > taken and not manifest.pinned):
                        later.append((folder.location, manifest is not None))
            return later

        for path, whole in dict(sorted(save for view in self._views(look) for save in view)).items():
            reason = f"{self.root.path(LATEST)} does not name it" if whole else f"it has no readable {MANIFEST}"
            self.comm.warn(f"Passing over {path}, which was saved later, because {reason}.")

    def _views(self, look: Callable[[], Any]) -> list[Any]:
        return list({id(view): view for view in self._folder_views.survey(look)}.values())

    def _manifest(self, store: Store) -> Manifest:
        """The newest that any node has. Its data was durable everywhere before any node committed it."""
        whole, damage = [], None
        for data in self._views(lambda: store.read(MANIFEST, MOST_BYTES)):
            try:
                whole += [] if data is None else [Manifest.decode(data, store.path(MANIFEST))]
            except CorruptCheckpointError as error:
                damage = error
        if damage:
            # The damaged copy may be the only one of a later save.
            if not whole or max(save_ids(self.entries(store)), default="") > max(manifest.id for manifest in whole):
                raise damage
            self.comm.warn(f"Another node's copy is used. {damage}")
        return max(whole, key=lambda manifest: manifest.id)

    def _candidates(self, tag: str | None) -> Iterator[Candidate]:
        """The folders to try, newest first."""
        store = self.root if tag is None else self.root.child(check_name(tag, "tag"))
        names = self.entries(store)
        if not names:
            store = self._without_inner(store)
            names = self.entries(store)
        if MANIFEST in names or save_ids(names):
            yield Candidate(store)
            return
        folders = sorted(name for name, size in names.items() if size is None)
        pointer, pointed = self._pointed_at(store, names)
        if len(pointed) == 1:
            # The usual case reads no other manifest.
            yield Candidate(store.child(pointed[0]), store.path(pointer))
            rest = self._ranked(store, [name for name in folders if name not in pointed], fallback=True)
        elif importer_for(names) and not pointed and not folder_names.numbered(folders):
            yield Candidate(self._inner(store))
            return
        else:
            rest = self._ranked(store, sorted({*folders, *pointed}), fallback=False)
        for name in rest:
            yield Candidate(self._inner(store.child(name)), may_skip=name != rest[-1])

    def _inner(self, store: Store) -> Store:
        """Other programs nest one checkpoint in another."""
        names = self.entries(store)
        if MANIFEST in names or save_ids(names):
            return store
        inner = self._pointed_at(store, names)[1] or folder_names.inner(
            name for name, size in names.items() if size is None
        )
        return store.child(inner[0]) if inner else store

    def _without_inner(self, store: Store) -> Store:
        """Scripts add the inner folder's name to a checkpoint's path. Ours has no such level."""
        parent, name = store.parent()
        step = folder_names.inner_step(name)
        if step is not None and MANIFEST in self.entries(parent) and self._manifest(parent).step == step:
            return parent
        return store

    def _pointed_at(self, store: Store, names: Mapping[str, Any]) -> tuple[str, list[str]]:
        """The file that names the latest tag, and the tags that the ranks find in it."""
        pointer = next((name for name in folder_names.POINTERS if names.get(name) is not None), None)
        if pointer is None:
            return LATEST, []
        texts = {
            data.decode("utf-8-sig", "replace").strip()
            for data in self._views(lambda: store.read(pointer, 4096))
            if data is not None
        }
        try:
            tags = sorted(check_name(text, "tag") for text in texts)
        except OptionError as error:
            self.comm.warn(f"{store.path(pointer)} is damaged, so the newest checkpoint there is taken. {error}")
            return pointer, []
        gone = folder_names.outlives_inner(names) and importer_for(names) and not names.keys() & tags
        return pointer, [] if gone else tags

    def _ranked(self, store: Store, folders: list[str], fallback: bool) -> list[str]:
        """The folders that hold checkpoints, or should, newest first."""
        if not fallback and (numbered := folder_names.numbered(folders)):
            return numbered
        orders: dict[str, Any] = {}
        for view in self._views(lambda: {name: _order(store.child(name), name) for name in folders}):
            for name, order in view.items():
                if order and (order[0] or not fallback):
                    orders[name] = max(order, orders.get(name, order))
        ranked = sorted(orders, key=lambda name: orders[name], reverse=True)
        if not fallback and ranked[1:] and orders[ranked[0]] == orders[ranked[1]]:
            raise OptionError(
                f"{store.location} has no `latest` file, and nothing says which of {some(ranked)} is the newest. "
                "Give the path of one."
            )
        return ranked

    def _not_found(self, tag: str | None) -> CheckpointNotFoundError:
        store = self.root if tag is None else self.root.child(tag)
        names = sorted(self.entries(store))
        if names:
            return CheckpointNotFoundError(
                f"{store.location} holds no checkpoint that can be read. It has {some(names)}."
            )
        parent, name = store.parent()
        near = difflib.get_close_matches(name, [other for other in self.entries(parent) if other != name], n=1)
        hint = f" Did you mean {parent.path(near[0])}?" if near else ""
        return CheckpointNotFoundError(f"There is no checkpoint at {store.location}: it is missing or empty.{hint}")


def _listed(store: Store) -> dict[str, int | None]:
    """A folder that may not be ours, such as lost+found."""
    try:
        return store.entries()
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError):
            return {}
        raise


def _order(store: Store, name: str) -> tuple[bool, str, list[int]] | None:
    """A sort key: unpinned before pinned, then by the time of the save, then by the numbers in the name."""
    names, numbers = _listed(store), folder_names.numbers(name)
    if MANIFEST in names and (manifest := readable_manifest(store)):
        return not manifest.pinned, manifest.id, numbers
    if MANIFEST in names:
        return True, max(save_ids(names), default=""), numbers
    return (True, "", numbers) if importer_for(names) and not save_ids(names) else None


def open_source(location: Location, tag: str | None = None, facts: Mapping[str, Any] | None = None) -> Source:
    """Any checkpoint that can be read, for this process alone."""
    source = Locator(RankGroup(alone=True), location, facts).newest(tag)
    source.facts = dict(facts or {})
    source.meet(None, Request())
    return source
