"""From the path that a user gives to the checkpoint that they mean, on every rank alike."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names
from unified_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DivergedError,
    OptionError,
    StorageError,
    some,
)
from unified_ckpt.format.manifest import DATA_FOLDER, LATEST, MANIFEST, save_ids
from unified_ckpt.importers import importer_for
from unified_ckpt.manager import leftovers
from unified_ckpt.manager.descent import Save, newest_first
from unified_ckpt.manager.marker import MARKER, Marker, marked_save
from unified_ckpt.manager.naming import TAGS, TRAINER, Naming
from unified_ckpt.manager.opening import Opener
from unified_ckpt.manager.ranking import Ranking
from unified_ckpt.manager.registry import settle
from unified_ckpt.manager.screening import Screening
from unified_ckpt.manager.survey import Survey
from unified_ckpt.source import Request, Source
from unified_ckpt.storage import Location, Store, check_name, open_store

T = TypeVar("T")


@dataclass
class Candidate:
    """A folder that should hold a checkpoint."""

    store: Store
    # Its name in the run's folder, if it was found in one.
    name: str = ""
    # The file that says so, if one does.
    named_by: str | None = None
    # Whether it is only a guess, with an older one to try if its save never finished.
    may_skip: bool = False
    # The part that the path names, if it is not the main model.
    part: str | None = None


@dataclass
class Search:
    """What one path leads to."""

    # Newest first.
    candidates: list[Candidate] = field(default_factory=list)
    # Set if the path is a run's folder.
    ranking: Ranking | None = None
    # The path of the run's marker, if there is one: some save has been committed here.
    marker: str | None = None
    # The numbered folders whose save is known never to have been committed.
    unfinished: Collection[str] = ()
    # The one that was used.
    taken: Candidate | None = None


class Locator:
    """Looks into folders for a rank group whose ranks may each see other files. All ranks call together.

    It remembers what it has found, so make one for each operation.
    """

    def __init__(
        self, comm: RankGroup, location: Location, facts: Mapping[str, Any] | None = None, naming: Naming = TAGS
    ) -> None:
        settle()
        self.comm, self.root, self._naming = comm, open_store(location), naming
        self._opener = Opener(comm, self.root, dict(facts or {}))
        self.views, self.entries = self._opener.views, self._opener.entries
        self._searches: dict[str | None, Search] = {}

    def search(self, tag: str | None) -> Search:
        if tag not in self._searches:
            self._searches[tag] = self._search(tag)
        return self._searches[tag]

    def attempts(self, tag: str | None) -> list[Attempt]:
        search = self.search(tag)
        return [Attempt(self, search, number) for number in range(len(search.candidates))]

    def use_first(self, tag: str | None, use: Callable[[Source], T], screening: Screening | None = None) -> T:
        """Call `use` on the checkpoint meant. If the latest was meant and is damaged, go on to the one before."""
        if not (attempts := self.attempts(tag)):
            raise self._not_found(tag)
        with _explaining_marker(self.search(tag)):
            return use_first_of(attempts, use, screening)[2]

    def newest(self, tag: str | None = None) -> Source:
        """The checkpoint meant. Saves that never finished are passed over, but damaged ones are not."""
        search = self.search(tag)
        for number, candidate in enumerate(search.candidates):
            if not (candidate.may_skip and self._opener.is_unfinished(candidate.store)):
                with _explaining_marker(search):
                    return self.take(search, number)
            self.comm.warn(f"Passing over {candidate.store.location}, which has no {MANIFEST}.")
        raise self._not_found(tag)

    def holds_unified(self, tag: str | None) -> bool:
        """Whether the checkpoint meant is in our format, whole or not."""
        try:
            search = self.search(tag)
        except OptionError:  # a tag that only another program's loader accepts
            return False
        for candidate in search.candidates:
            if self.entries(candidate.store):
                return self._opener.is_ours(candidate.store)
        return search.marker is not None

    def holds_any_unified(self) -> bool:
        """Whether a run's folder has anything of ours."""
        search = self.search(None)
        return search.marker is not None or bool(search.ranking and search.ranking.survey.data_ids())

    def newest_name(self) -> str:
        """In a run's folder, the name of the checkpoint that a resume would try first, of those that were committed."""
        search = self.search(None)
        for candidate in search.candidates:
            if candidate.name not in search.unfinished and (self.entries(candidate.store) or not candidate.may_skip):
                return candidate.name
        raise self._not_found(None)

    def finds_nothing(self, tag: str | None) -> bool:
        with suppress(OptionError):
            return not self.search(tag).candidates
        return False

    def meant(self, tag: str | None) -> Store | None:
        """The folder that `use_first` would try first."""
        with suppress(OptionError, CorruptCheckpointError):
            for candidate in self.search(tag).candidates:
                return self._opener.innermost(candidate.store)
        return None

    def finds_only_another_run(self) -> bool:
        """Whether the checkpoint meant is in a run of its own inside this folder, such as an archived one."""
        with suppress(OptionError, CorruptCheckpointError):
            for candidate in self.search(None).candidates[:1]:
                is_guess = candidate.name and not candidate.named_by and not folder_names.numbered([candidate.name])
                return bool(is_guess) and self._opener.innermost(candidate.store) is not candidate.store
        return False

    def why_not_afresh(self, tag: str | None) -> str:
        """Empty unless a marker shows that a save was committed here."""
        marker = self.search(tag).marker
        return _never_afresh(marker) if marker else ""

    def save_of(self, search: Search, candidate: Candidate) -> Save:
        """Where a candidate stands in its run, as well as that can be told."""
        if search.ranking:
            return search.ranking.places[candidate.name]
        name = candidate.store.parent()[1]
        with suppress(CorruptCheckpointError):
            if self._opener.is_ours(candidate.store):
                return Save.of(name, self._opener.manifest(candidate.store))
        return Save.by_name(name, max(save_ids(self.entries(candidate.store)), default=""))

    def open_if_ours(self, candidate: Candidate) -> Source | None:
        """For a look at one that may never be taken. Other programs' checkpoints are slow to open."""
        return self._opener.open(candidate.store) if self._opener.is_ours(candidate.store) else None

    def take(self, search: Search, number: int) -> Source:
        """Open a candidate, and warn of the newer ones in its folder."""
        candidate = search.candidates[number]
        search.taken = None
        source = self._opener.open(candidate.store, candidate.named_by)
        search.taken = candidate
        if search.ranking:
            for warning in search.ranking.warnings(candidate.name, [c.name for c in search.candidates[:number]]):
                self.comm.warn(warning)
        return source if candidate.part is None else source.parts[candidate.part]

    def _search(self, tag: str | None) -> Search:
        store = self.root if tag is None else self.root.child(check_name(tag, "tag"))
        if alias := self._within_ours(store):
            return Search([alias])
        names = self.entries(store)
        if (MANIFEST in names or save_ids(names)) and not self._is_a_run_too(store, names):
            return Search([Candidate(store)])
        if tag is not None and not names:
            search = self._search_run(self.root, {}, only=tag)
            return search if search.candidates else Search()
        return self._search_run(store, names)

    def _is_a_run_too(self, store: Store, names: Mapping[str, int | None]) -> bool:
        """People copy their best checkpoint to the top of the run's folder. That must not hide the saves below it."""
        if self._naming.pattern is not None:
            return bool(self._naming.folders(names))
        if (last := self._marked_child(store, names)) is None:
            return False
        step = None
        with suppress(CorruptCheckpointError):
            step = self._opener.manifest(store).step
        # A subclass of Trainer may have an engine save inside its checkpoint, at the same step.
        if step is not None and last.step is not None and last.step <= step:
            return False
        if LATEST in names:
            self.comm.warn(f"{store.location} holds a checkpoint itself. It is passed over for the one in {LATEST!r}.")
        else:
            self._warn_of_save_below(store, last)
        return LATEST in names

    def _warn_of_save_below(self, store: Store, last: Save) -> None:
        self.comm.warn(
            f"{store.location} holds a checkpoint or a model itself, which is taken. The last save in it is "
            f"{store.path(last.name)}: give that path to take that one."
        )

    def _marked_child(self, store: Store, names: Mapping[str, int | None]) -> Save | None:
        """The run's last save, if the folder has a marker and that save is still there."""
        if MARKER not in names:
            return None
        saves = [marked_save(content) for content in self.views.distinct(Marker(store).read) if content]
        return next((save for save in saves if save and save.name.partition("/")[0] in names), None)

    def _search_run(self, root: Store, names: Mapping[str, int | None], only: str | None = None) -> Search:
        any_name = self._naming.pattern is None
        pointer, pointed = self._opener.pointed_at(root, names) if any_name else (LATEST, [])
        folders = [name for name in self._naming.folders(names) if not DATA_FOLDER.fullmatch(name)]
        if any_name and importer_for(names) and not pointed and not folder_names.numbered(folders):
            if last := self._marked_child(root, names):
                self._warn_of_save_below(root, last)
            return Search([Candidate(root)])
        marker = self._naming.marker(root)
        contents = [content for content in self.views.distinct(marker.read) if content is not None]
        found = [marked_save(content) for content in contents]
        saves = [save for save in found if save and self._naming.fits(save.name)]
        # ZeRO-3's `save_model` may leave an engine's save in a Trainer's folder, with no checkpoint-N before it.
        found = [save for save in found if save is None or save in saves or save.follows or save.saw]
        marked = next(iter(newest_first({save.name: save for save in saves}.values())), None)
        named = dict.fromkeys([marked.name] if marked else [], marker.path) | dict.fromkeys(pointed, root.path(pointer))
        search = Search(marker=marker.path if found else None)
        if only is not None:
            search.candidates = [Candidate(root.child(only), only, marker.path)] if only in named else []
            return search
        survey = Survey(self.comm, root, self.views.is_leader, naming=None, also={*folders, *named})
        # An export for stock DeepSpeed leaves this pointer. It says nothing of the saves that the run has made since.
        if pointer == folder_names.LATEST_UNIVERSAL and survey.data_ids():
            pointed = []
        search.ranking = Ranking(survey, marked, pointed, root.path(pointer))
        order = search.ranking.names()
        if not any_name:
            search.unfinished = [name for name in _unfinished(survey) if name not in named]
            # If no save ever finished, there is nothing to resume, and nothing has been lost.
            if not found and set(order) <= set(search.unfinished):
                return search
        for name in order:
            may_skip = name != order[-1] and pointed != [name]
            search.candidates.append(Candidate(root.child(name), name, named.get(name), may_skip))
        return search

    def _within_ours(self, store: Store) -> Candidate | None:
        """Scripts add to a checkpoint's path the name of a folder that stock has inside it. Ours has no such level."""
        parent, name = store.parent()
        step, is_model = folder_names.inner_step(name), folder_names.is_further_model(name)
        if not is_model and (step is None or self.entries(store)):
            return None
        with suppress(StorageError):  # the folder above may be closed to us
            if MANIFEST in self.entries(parent):
                manifest = self._opener.manifest(parent)
                if name in manifest.parts:
                    return Candidate(parent, part=name)
                if step is not None and manifest.step == step:
                    return Candidate(parent)
        return None

    def _not_found(self, tag: str | None) -> Exception:
        store = self.root if tag is None else self.root.child(tag)
        if marker := self.search(tag).marker:
            return CorruptCheckpointError(f"No checkpoint can be found in {store.location}. {_never_afresh(marker)}")
        if self._naming.pattern is not None:
            return CheckpointNotFoundError(f"There is no finished checkpoint-N to resume from in {store.location}.")
        if names := sorted(self.entries(store)):
            return CheckpointNotFoundError(
                f"{store.location} holds no checkpoint that can be read. It has {some(names)}."
            )
        parent, name = store.parent()
        near = []
        with suppress(StorageError):  # credentials may be limited to the folder itself
            near = difflib.get_close_matches(name, [other for other in self.entries(parent) if other != name], n=1)
        hint = f" Did you mean {parent.path(near[0])}?" if near else ""
        return CheckpointNotFoundError(f"There is no checkpoint at {store.location}: it is missing or empty.{hint}")


@dataclass(eq=False)
class Attempt:
    """One of a search's candidates, as a resume tries it."""

    locator: Locator
    search: Search
    number: int
    # Whether the job can do without it. Then any failure to read it passes it over, even if it is the last.
    optional: bool = False
    # Why it was passed over.
    error: CheckpointError | None = None

    @property
    def candidate(self) -> Candidate:
        return self.search.candidates[self.number]

    def save(self) -> Save:
        return self.locator.save_of(self.search, self.candidate)


def use_first_of(
    attempts: Sequence[Attempt], use: Callable[[Source], T], screening: Screening | None
) -> tuple[Attempt, Source, T]:
    """Call `use` on each in turn, until one is not damaged. If all are, the first one's error is raised."""
    screening = screening or Screening()
    for number, attempt in enumerate(attempts):
        comm, later = attempt.locator.comm, attempts[number + 1 :]
        try:
            with comm.attempt():
                source = attempt.locator.take(attempt.search, attempt.number)
                screening.check(source, attempt, later)
                return attempt, source, use(source)
        except (CorruptCheckpointError, StorageError, DivergedError) as error:
            if isinstance(error, DivergedError) and not screening.passes_over(later):
                raise
            if isinstance(error, StorageError) and not attempt.optional:
                raise
            attempt.error = error
            if later:
                comm.warn(f"Passing over {attempt.candidate.store.location} for the checkpoint before it. {error}")
    assert attempts[0].error is not None
    raise attempts[0].error


@contextmanager
def _explaining_marker(search: Search) -> Iterator[None]:
    """For when a run's only save, which its marker names, cannot be opened."""
    try:
        yield
    except CorruptCheckpointError as error:
        if search.marker and not search.taken and [c.named_by for c in search.candidates] == [search.marker]:
            raise CorruptCheckpointError(f"{error}\n{_never_afresh(search.marker)}") from None
        raise


def _unfinished(survey: Survey) -> list[str]:
    """Trainer writes its state file last. Data with no manifest may be whole, unless a note says otherwise."""
    folders = [folder for folder in survey.folders.values() if not (folder.has_manifest or folder.denied)]
    ours = [folder for folder in folders if folder.data_ids]
    whole = {item.folder for item in leftovers.find(survey, None) if item.state == "finished"} if ours else set()
    stock = {
        folder for folder in folders if folder.has_stock and (folder.has_trainer_state or not TRAINER.fits(folder.name))
    }
    return [folder.name for folder in folders if folder not in whole | stock and not folder.linked]


def _never_afresh(marker: str) -> str:
    return (
        f"{marker} shows that a save was committed here, so the run is not started afresh. If this mount caches "
        "listings, try again later. To start afresh, delete that file."
    )


def open_source(location: Location, tag: str | None = None, facts: Mapping[str, Any] | None = None) -> Source:
    """Any checkpoint that can be read, for this process alone."""
    source = Locator(RankGroup(alone=True), location, facts).newest(tag)
    for model in (source, *source.parts.values()):
        model.facts = dict(facts or {})
        model.meet(None, Request())
    return source
