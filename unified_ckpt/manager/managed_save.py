"""What happens in a run's folder around one commit: before it, making room, and after it, `latest` and retention."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.group import numbered
from unified_ckpt.errors import OptionError, StorageError, log, some
from unified_ckpt.format.manifest import LATEST, MANIFEST
from unified_ckpt.format.views import FolderViews
from unified_ckpt.manager import leftovers, retention, stock_saves
from unified_ckpt.manager.descent import Save
from unified_ckpt.manager.leftovers import Leftover
from unified_ckpt.manager.naming import Naming
from unified_ckpt.manager.registry import place_of, registry
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.manager.survey import Folder, Survey, listed
from unified_ckpt.saving import deletion
from unified_ckpt.saving.commit import AfterCommit, Destination
from unified_ckpt.storage import Store, check_name


@dataclass(frozen=True)
class Target:
    """Which of a run's saves is being made."""

    # Its name in the manager's folder. With None, that folder is the save, and the one above is not ours to change.
    tag: str | None = None
    move_latest: bool = False
    # Retention neither deletes nor counts a save that is either. One that is set aside is resumed only by its name.
    pinned: bool = False
    aside: bool = False

    def folder_in(self, root: Store) -> Store:
        if self.tag == LATEST and self.move_latest:
            raise OptionError(f"The tag {LATEST!r} is the name of the file that points to the latest tag.")
        return root if self.tag is None else root.child(check_name(self.tag, "tag"))


class _Glance(NamedTuple):
    """What a rank knows of the save's folder before anybody has surveyed it."""

    identity: str
    name: str
    # Whether the rank has listed the folder, and found nothing in it.
    seen_empty: bool


class ManagedSave:
    """All ranks make one together, before they plan. It clears what is dead, and gives the save its place in the run.

    Making one sends nothing: its questions travel with the plan's exchange. As a rule they find a new folder in a run
    that the job knows, and then there is nothing more to ask.
    """

    def __init__(self, comm: RankGroup, root: Store, target: Target, naming: Naming, policy: RetentionPolicy) -> None:
        self._comm, self._root, self._target, self._naming, self._policy = comm, root, target, naming, policy
        self._folder = target.folder_in(root)
        # A tag may have a slash, and is then counted among the saves beside it.
        self._siblings, self._name = self._folder.parent()
        self._before = Folder(self._name, self._folder)
        self._answer = comm.defer(tuple(self._glance()), self._answer_glances)

    def destination(self, outputs: Callable[[], list[str]]) -> Destination:
        """`outputs` lists, on rank 0, the files with fixed names that the save will have."""
        comm = self._comm
        # As in DeepSpeed, it is rank 0 that says whether `latest` moves.
        target, view_of_rank, has_one_name, described = self._answer()
        self._target, self._views = Target(**target), FolderViews(comm, self._folder, view_of_rank)
        # A pinned save is not one of the last few, so it pushes none of them out.
        if self._target.pinned or self._target.aside:
            self._policy = replace(self._policy, keep=None)
        if self._target.tag is None and not has_one_name:
            # Each node has its own name for the folder, and a survey needs one that all share.
            self._siblings, self._name = self._folder, "."
        self._line = registry.line_in(self._siblings)
        self._line.leads_view = self._views.is_leader
        if described is None:
            self._before, left = self._make_room(comm)
            described = comm.broadcast(asdict(self._describe(left)) if comm.rank == 0 else None)
        self._save = Save(**described)
        registry.highest = max(registry.highest, self._save.id)
        facts = self._save.facts()
        if self._before.has_stock:
            names = comm.broadcast(outputs() if comm.rank == 0 else None)
            found = comm.union(stock_saves.fingerprints(self._folder, names) if self._views.is_leader else [])
            facts[stock_saves.FINGERPRINTS] = " ".join(found)
        return Destination(self._folder, self._save.id, self._views.leaders, self._save.protected, facts)

    def commit(self, comm: RankGroup, write: Callable[[AfterCommit], None]) -> None:
        """`write` commits, and then calls what it is given. `comm` may be a background thread's."""
        registry.uncommitted.add(self._save.id)
        registry.writing.add(self._save.id)
        try:
            write(self._after_commit)
        finally:
            registry.writing.discard(self._save.id)
        self._note_committed()
        log.info("Saved %s", self._folder.location)

    def _after_commit(self, comm: RankGroup, disk_leader: bool) -> None:
        self._note_committed()
        if disk_leader and self._target.tag is not None:
            self._point_at(self._target.tag)
        # Nothing may go before `latest` has moved on every disk.
        comm.barrier()
        self._clear_up(comm, disk_leader)

    def _note_committed(self) -> None:
        registry.writing.discard(self._save.id)
        registry.uncommitted.discard(self._save.id)
        self._line.go_on_from(self._save)
        registry.recent = self._line

    def _glance(self) -> _Glance:
        """Only the ranks that led their view in the last save list the folder."""
        line, seen_empty = registry.lines.get(place_of(self._siblings)), False
        if line is not None and line.leads_view:
            with suppress(StorageError):
                seen_empty = not listed(self._folder, [MANIFEST])
        return _Glance(self._folder.identity(), self._name, seen_empty)

    def _answer_glances(self, posts: list[Any]) -> tuple[Any, ...]:
        """On rank 0. The save is described at once if `_make_room` would find nothing to do."""
        glances = [_Glance(*post) for post in posts]
        view_of_rank = numbered([glance.identity for glance in glances])
        has_one_name = len({glance.name for glance in glances}) == 1
        empty_views = {view for view, glance in zip(view_of_rank, glances) if glance.seen_empty}
        described = None
        if has_one_name and empty_views == set(view_of_rank):
            line = registry.line_in(self._siblings)
            if not any(self._needs_survey(line.looked, line.resumed_here, bool(line.found_at_start))):
                described = asdict(self._describe([]))
        return asdict(self._target), view_of_rank, has_one_name, described

    def _needs_survey(self, looked: bool, resumed: bool, has_found: bool) -> tuple[bool, bool]:
        """Whether the folders beside the save's own need a first look, and whether they need another."""
        tagged = self._target.tag is not None
        # A run that has gone back to an earlier save must know which it leaves behind, even in a folder not ours.
        return not looked and (tagged or resumed), tagged and has_found

    def _make_room(self, comm: RankGroup) -> tuple[Folder, list[Leftover]]:
        """Returns what the save's own folder holds, and the leftovers that are still in it."""
        line, tagged = self._line, self._target.tag is not None
        looked, resumed, has_found = comm.broadcast((line.looked, line.resumed_here, bool(line.found_at_start)))
        first_look, another_look = self._needs_survey(looked, resumed, has_found)
        naming = self._naming if first_look or another_look else None
        survey = Survey(
            comm, self._siblings, self._views.is_leader, naming=naming, also=[self._name], read_all=first_look
        )
        folder = survey.folders.get(self._name) or Folder(self._name, self._folder)
        if folder.denied:  # nothing tells what the save would replace
            raise StorageError(folder.denied)
        if not survey.complete and self._views.is_leader:
            self._folder.entries()  # raises if the fault, such as a missing bucket, is not just the parent's
        if first_look:
            registry.take_stock(survey)
        last = max(survey.data_ids(), default="")
        registry.highest = max(registry.highest, last)
        # A save that was unfinished when the job started, and still is, gets no more time. If the job looks only now,
        # the last one does. The others do not, or a job that is always killed in its first save would fill the disk.
        given_up = line.found_at_start if looked else survey.data_ids() - {last}
        left = leftovers.clear(survey, leftovers.find(survey, self._name, only_own=not tagged), given_up)
        return folder, [leftover for leftover in left if leftover.folder is folder]

    def _describe(self, left: list[Leftover]) -> Save:
        save, target, before = registry.next_save(self._siblings, self._name), self._target, self._before
        # A periodic save often falls on the step of a milestone, and then has its tag too.
        was_pinned = any(other.protected and not other.aside for other in before.saves)
        save.protected = target.pinned or target.aside or was_pinned
        save.aside = target.aside
        # These will publish no manifest any more, so ours comes after theirs.
        finished = [leftover.save_id for leftover in left if leftover.state == "finished"]
        save.replaced = sorted({*finished, *(other.id for other in before.saves)})
        unseen = [other for other in before.saves if not save.knows(other) and not save.is_related(other)]
        hidden = not before.has_manifest and any(leftover.looks_published for leftover in left)
        if registry.has_started_afresh(self._folder) and (unseen or hidden):
            path = self._folder.location
            raise StorageError(
                f"{path} holds a save that this run did not find when it started afresh. Another job has made it, "
                "or this mount showed an old listing. It is not replaced. Restart the job to resume from it, or save "
                f"elsewhere. If it is dead, remove it with `unified-ckpt clean {path}`."
            )
        return save

    def _point_at(self, tag: str) -> None:
        marker = self._naming.marker(self._root)
        marker.write(replace(self._save, name=tag))
        if self._target.move_latest:
            self._root.write(LATEST, tag.encode())
        # Only once: each time may hit the same file of a job that lives beside this one.
        if registry.first_time(("pointers", place_of(self._root))):
            with deletion.best_effort():
                marker.folder.tidy(only=marker.name)
                self._root.tidy(only=LATEST)

    def _clear_up(self, comm: RankGroup, disk_leader: bool) -> None:
        policy, tagged = self._policy, self._target.tag is not None
        naming = self._naming if tagged else None
        survey = Survey(comm, self._siblings, disk_leader, naming=naming, also=[self._name], read_all=bool(policy.keep))
        if disk_leader and policy.model_folders and self._save.replaced:
            with deletion.best_effort():
                retention.remove_model_folders(self._folder)
        if disk_leader and policy.whole_folders and registry.first_time(("empty", place_of(self._siblings))):
            with deletion.best_effort():
                retention.remove_empty_folders(survey)
        left = leftovers.clear(survey, leftovers.find(survey, self._name), self._line.found_at_start)
        self._line.found_at_start = set()
        left = retention.apply(survey, policy, self._save, left)
        unsure = [leftover for leftover in left if leftover.state != "empty" and not leftover.folder.damaged]
        if paths := [leftover.data.location for leftover in unsure if registry.first_time(leftover.save_id)]:
            where = (self._siblings if tagged else self._folder).location
            comm.warn(
                f"No checkpoint is seen to use {some(paths)}. Another job may be saving there, or this mount may not "
                f"show its manifest, so it is left. Once no other job runs, see `unified-ckpt clean {where}`."
            )
