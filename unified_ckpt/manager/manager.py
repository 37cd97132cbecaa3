"""The one owner of a run's folder. The engine, Trainer, Accelerate, the plain functions and the commands all use it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, CheckpointNotFoundError, JobStateError, OptionError, StorageError
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.views import FolderViews
from unified_ckpt.manager import leftovers, retention
from unified_ckpt.manager.descent import Save
from unified_ckpt.manager.leftovers import Leftover
from unified_ckpt.manager.managed_save import ManagedSave, Target
from unified_ckpt.manager.naming import TAGS, Naming
from unified_ckpt.manager.registry import place_of, registry, settle
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.manager.screening import Screening
from unified_ckpt.manager.search import Locator, Search
from unified_ckpt.manager.survey import Survey
from unified_ckpt.options import Options
from unified_ckpt.saving import save as saving
from unified_ckpt.saving import signals
from unified_ckpt.saving.background import DURABLE, MEMORY, OPTIONAL, Saved
from unified_ckpt.saving.commit import Destination, PlannedModels
from unified_ckpt.saving.peer_copies import PeerCopies
from unified_ckpt.saving.save import Models, Writer
from unified_ckpt.source import Source
from unified_ckpt.storage import LocalStore, Store
from unified_ckpt.storage.memory import abandoned_spares, remove_abandoned_spares

T = TypeVar("T")
_AGREED = ("keep_last", "gather_optimizer", "async_save", "peer_copies", "save_master_weights", "optimizer_precision")


@dataclass(frozen=True)
class ResumeTerms:
    """Which checkpoints a load may take, and whether it makes the job a part of their run."""

    screening: Screening | None = None
    # False if the load asks for weights alone.
    continues: bool = True
    # A model with no optimizer, such as one to evaluate, takes only weights from a save that has one.
    has_optimizer: bool = True

    def goes_on_from(self, source: Source) -> bool:
        return self.continues and (self.has_optimizer or source.optimizer is None)


@dataclass
class Twin:
    """A second commit of a background save: from the same snapshot, in another folder, and with no derived files."""

    manager: CheckpointManager
    options: Options
    # Raises if it must not begin, and gets the error of one that does not.
    check: Callable[[], None]
    failed: Callable[[Exception], None]


class CheckpointManager:
    """Finds the save to resume, commits new ones and deletes old ones. All ranks call each method together.

    Its users differ only in how their saves are named and how many are kept. It is cheap to make: what must outlast
    one operation is in the process's `registry`.
    """

    def __init__(
        self,
        comm: RankGroup,
        root: Store,
        naming: Naming = TAGS,
        policy: RetentionPolicy | None = None,
        optional: bool = False,
    ) -> None:
        """With `optional`, the job can do without the folder's background saves. See `saving.background`."""
        self.comm, self.root, self.naming, self.policy = comm, root, naming, policy or RetentionPolicy()
        self.optional = optional
        self._locator: Locator | None = None

    @property
    def locator(self) -> Locator:
        """For questions about what the folder holds. `resume` goes by the same answers."""
        if self._locator is None:
            self._locator = Locator(self.comm, self.root.location, naming=self.naming)
        return self._locator

    def resume(self, tag: str | None, use: Callable[[Source], T], terms: ResumeTerms) -> T:
        """As `Locator.use_first`. Unless only weights are loaded, the run goes on from the save that was used."""
        used = []

        def noting(source: Source) -> T:
            used.append(source)
            return use(source)

        try:
            result = self.locator.use_first(tag, noting, terms.screening)
        except CheckpointNotFoundError:
            self.note_nothing_found(tag)
            raise
        if terms.goes_on_from(used[-1]):
            self.note_resume(used[-1], self.locator.search(tag))
        return result

    def note_resume(self, source: Source, search: Search) -> Save:
        """The run goes on from `source`, which the search has taken."""
        assert search.taken is not None
        folder = search.taken.store
        name = folder.parent()[1]
        save = Save.of(name, source.manifest) if isinstance(source, UnifiedSource) else Save.by_name(name)
        registry.note_resume(folder, save)
        # A save that turns up after this search was not passed over by it, so the run does not leave it behind.
        if search.ranking and search.taken.name == name:
            registry.take_stock(search.ranking.survey)
        return save

    def note_stock_resume(self) -> None:
        """Another program's loader has resumed from the folder or, where saves are numbered, from the newest in it."""
        search, folder = self.locator.search(None), self.root
        if self.naming.pattern is not None and search.ranking and search.candidates:
            folder = search.candidates[0].store
            for warning in search.ranking.warnings(search.candidates[0].name, ()):
                self.comm.warn(warning)
        registry.note_resume(folder, Save.by_name(folder.parent()[1]))

    def note_nothing_found(self, tag: str | None) -> None:
        """From here on, the run has no say over a save that turns up in the folder."""
        registry.started_afresh[place_of(self.root if tag is None else self.root.child(tag))] = self.naming
        ranking = self.locator.search(tag).ranking
        if self.comm.broadcast(not registry.line_in(self.root).looked):
            registry.take_stock(ranking.survey if ranking and tag is None else self._survey(self.locator.views))

    def has_resumed(self) -> bool:
        return self.comm.broadcast(registry.line_in(self.root).resumed_here)

    def check_folder(self) -> None:
        """Refuse a folder that cannot take a save."""
        if FolderViews(self.comm, self.root).is_leader:
            self.root.check_writable()
        self.comm.barrier()

    def begin(self) -> None:
        """Before the first step of a job that has resumed or never will: take stock of what the folder holds."""
        line = registry.line_in(self.root)
        if self.comm.broadcast(not line.looked):
            registry.take_stock(self._survey(FolderViews(self.comm, self.root)))
            if not line.resumed_here:
                registry.started_afresh[place_of(self.root)] = self.naming

    def save(self, target: Target, models: Models, options: Options, twin: Twin | None = None) -> Saved:
        """Commit all the models as one checkpoint, at once or in the background, and then apply retention."""
        comm = self.comm
        with signals.held_back(), _not_within_a_save(), comm.operation("save"), torch.no_grad():
            registry.make_way(self._lane(options), self.root)
            self._locator = None
            path = target.folder_in(self.root).location
            call = {"tag": target.tag, "pin": target.pinned, "parts": [name for name in models if name is not None]}
            comm.defer(call | {name: getattr(options, name) for name in _AGREED}, _check_equal)
            # The folder may be in memory on some nodes only.
            lane = comm.defer(self._lane(options), lambda lanes: lanes[0] if len(set(lanes)) == 1 else DURABLE)
            for contents in models.values():
                contents.adapter.check_between_steps()
            managed = self._managed(target, options)
            planned = saving.plan(comm, models, options)
            destination = self._destination(managed, target, planned, options)
            if not options.async_save:
                managed.commit(comm, partial(saving.write, comm, destination, planned, registry.pool))
                return Saved(path)
            registry.make_way(lane())
            writers = [Writer(destination, planned, managed.commit, lane(), comm.timeout)]
            writers += twin.manager._as_twin(twin, target, planned) if twin else []
            pending, *others = saving.in_background(comm, writers, options, registry.pool)
            registry.track(pending, self.root)
            for other in others:
                registry.track(other)
            pending.start()
        return Saved(path, pending)

    def _lane(self, options: Options) -> str:
        if self.optional:
            return OPTIONAL
        in_memory = isinstance(self.root, LocalStore) and self.root.in_memory()
        return MEMORY if options.peer_copies or in_memory else DURABLE

    def _managed(self, target: Target, options: Options) -> ManagedSave:
        # The working directory may change while a background save runs.
        root = self.root.anchored() if options.async_save else self.root
        return ManagedSave(self.comm, root, target, self.naming, self.policy)

    def _destination(
        self, managed: ManagedSave, target: Target, planned: PlannedModels, options: Options
    ) -> Destination:
        destination = managed.destination(lambda: [name for model in planned.values() for name in model.names()])
        if self.policy.keep and target.tag is not None and not destination.pinned:
            spare_folder = self.naming.marker(self.root.anchored()).folder
            destination.folder = registry.pool.reusing(destination.folder, spare_folder)
        if options.peer_copies:
            destination.peer_copies = PeerCopies(options.peer_copies, registry.pool)
        return destination

    def _as_twin(self, twin: Twin, target: Target, planned: PlannedModels) -> list[Writer]:
        """Whatever fails here must not fail the other save."""
        bare = {part: replace(model, outputs=[], weight_files=list, adopted={}) for part, model in planned.items()}
        try:
            with self.comm.attempt():
                twin.check()
                managed = self._managed(target, twin.options)
                destination = self._destination(managed, target, bare, twin.options)
        except CheckpointError as error:
            twin.failed(error)
            return []
        return [Writer(destination, bare, managed.commit, self._lane(twin.options), twin.options.timeout)]

    def keep_only(self, name: str) -> None:
        """Expire all of the run's saves but this one, if it is there."""
        settle()
        survey = self._survey(FolderViews(self.comm, self.root))
        kept = survey.folders[name].save if name in survey.folders else None
        if kept is None:
            return
        survey.on_each_disk(lambda: self.naming.marker(self.root).write(kept))
        newest = Save(**self.comm.broadcast(asdict(registry.next_save(self.root, name))))
        retention.apply(survey, replace(self.policy, keep=1), newest, [])

    def leftovers(self) -> list[Leftover]:
        """What unfinished saves have left in a run's folder, or in one checkpoint's."""
        return [leftover for _, found in self._leftovers() for leftover in found]

    def spares(self) -> dict[str, int]:
        """The memory that killed jobs had kept for their next save on this machine, as bytes by path."""
        return abandoned_spares(self.root.location) if isinstance(self.root, LocalStore) else {}

    def clean(self) -> list[Leftover]:
        """Delete the leftovers on the user's word. Returns those that stay, since their writer is seen to be alive."""
        if isinstance(self.root, LocalStore):
            remove_abandoned_spares(self.root.location)
        return [kept for survey, found in self._leftovers() for kept in leftovers.clear(survey, found, (), force=True)]

    def _leftovers(self) -> Iterator[tuple[Survey, list[Leftover]]]:
        views, (parent, name) = FolderViews(self.comm, self.root), self.root.parent()
        itself = Survey(self.comm, parent, views.is_leader, naming=None, also=[name])
        if denied := itself.folders[name].denied:
            raise StorageError(denied)
        for survey, own in ((itself, name), (self._survey(views), None)):
            # Beside a damaged manifest, finished data may be that manifest's, and the last copy of the weights.
            found = leftovers.find(survey, own)
            yield survey, [item for item in found if not (item.folder.damaged and item.state == "finished")]

    def _survey(self, views: FolderViews) -> Survey:
        return Survey(self.comm, self.root, views.is_leader, naming=self.naming)


def _check_equal(calls: list[dict[str, Any]]) -> None:
    for rank, call in enumerate(calls):
        for name in (name for name in call if call[name] != calls[0][name]):
            raise OptionError(
                f"All ranks must save with the same {name}: "
                f"rank 0 has {calls[0][name]!r}, rank {rank} has {call[name]!r}."
            )


@contextmanager
def _not_within_a_save() -> Iterator[None]:
    thread = threading.get_ident()
    if thread in registry.saving:
        raise JobStateError("A save was called from inside another, as a signal handler may do. Let the first finish.")
    registry.saving.add(thread)
    try:
        yield
    finally:
        registry.saving.discard(thread)
