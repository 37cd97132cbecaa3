"""What this process knows of its own saves: those that are pending, and its line in each folder.

This is the package's only state that belongs to the process. A forked child starts with none of it.
"""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (registers its exit hook before ours)
import multiprocessing
import os
import secrets
import sys
import threading
from collections.abc import Hashable, Sequence

from unified_ckpt.format.manifest import new_save_id
from unified_ckpt.manager.descent import Line, Save
from unified_ckpt.manager.naming import Naming
from unified_ckpt.manager.survey import Survey
from unified_ckpt.saving.background import DURABLE, MEMORY, Pending
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.storage import Store


class Registry:
    def __init__(self) -> None:
        # It looks after a fork by itself.
        self.pool = StagingPool()
        self.reset()

    def reset(self) -> None:
        # Names this launch of the job in its manifests. Rank 0's counts.
        self.launch = secrets.token_hex(8)
        # The last background save in each lane, and the place of the run that it belongs to.
        self._pending: dict[str, tuple[Pending, str]] = {}
        # The threads that are inside a call to save.
        self.saving: set[int] = set()
        # The ids of the saves that the process has begun and not committed, and of those still being written.
        self.uncommitted: set[str] = set()
        self.writing: set[str] = set()
        # The highest id that it has made or seen. Its next one sorts after it, whatever the clock says.
        self.highest = ""
        # By the absolute location of a run's folder.
        self.lines: dict[str, Line] = {}
        # The line that last saved or resumed. One that starts in another folder goes on from it.
        self.recent = Line()
        # The places where the process has started afresh, and the names that it looked for in each.
        # A save that turns up later under such a name was out of its sight.
        self.started_afresh: dict[str, Naming] = {}
        self.done_once: set[Hashable] = set()
        self.failed_at_exit = False

    def track(self, pending: Pending, root: Store | None = None) -> None:
        self._pending[pending.lane] = pending, place_of(root) if root else ""

    def unsettled(self, lane: str) -> Pending | None:
        """The lane's last save, unless somebody has waited for it."""
        pending, _ = self._pending.get(lane, (None, ""))
        return None if pending is None or pending.settled else pending

    def make_way(self, lane: str, root: Store | None = None) -> None:
        """Wait for the save that is pending in the lane, or in the run's folder. Raises its failure, if nothing has."""
        for pending, place in list(self._pending.values()):
            if not pending.settled and (pending.lane == lane or (root and place == place_of(root))):
                pending.wait()

    def line_in(self, root: Store) -> Line:
        return self.lines.setdefault(place_of(root), self.recent.continued_elsewhere())

    def has_started_afresh(self, folder: Store) -> bool:
        """In the folder, or in one above it where the search would have taken this one."""
        for place, naming in self.started_afresh.items():
            name_there = place_of(folder).removeprefix(place).lstrip("/").partition("/")[0]
            if _is_within(folder, place) and naming.fits(name_there):
                return True
        return False

    def next_save(self, root: Store, name: str) -> Save:
        self.highest = new_save_id(after=self.highest)
        return self.line_in(root).next_save(name, self.highest, self.launch)

    def take_stock(self, survey: Survey) -> None:
        self.line_in(survey.root).take_stock(survey.saves(), survey.data_ids())
        self.highest = max([self.highest, *survey.data_ids()])

    def note_resume(self, folder: Store, save: Save) -> None:
        self.recent = self.line_in(folder.parent()[0])
        self.recent.resume_from(save)
        self.highest = max(self.highest, save.id if save.has_id else "")
        self.started_afresh = {
            place: naming for place, naming in self.started_afresh.items() if not _is_within(folder, place)
        }

    def note_resume_beside(self, save: Save, surveys: Sequence[Survey]) -> None:
        """The search that took `save` has also looked into these folders, and the run goes on in all of them."""
        for survey in surveys:
            self.line_in(survey.root).resume_from(save)
            self.take_stock(survey)
            self.started_afresh.pop(place_of(survey.root), None)
        self.join_lines([survey.root for survey in surveys])

    def join_lines(self, roots: Sequence[Store]) -> None:
        """Make the next saves in these folders one run's. Each comes after what the run has left in any of them."""
        lines = [self.line_in(root) for root in roots]
        for line in lines:
            line.run = line.run or lines[0].run or new_save_id(after=self.highest)
            line.learn_from(lines)

    def first_time(self, what: Hashable) -> bool:
        first = what not in self.done_once
        self.done_once.add(what)
        return first


registry = Registry()
os.register_at_fork(after_in_child=registry.reset)


def place_of(store: Store) -> str:
    """One text for the ways to spell a folder."""
    return store.location if "://" in store.location else os.path.realpath(store.location)


def _is_within(folder: Store, place: str) -> bool:
    return f"{place_of(folder)}/".startswith(f"{place}/")


def settle() -> None:
    """Wait for the pending saves that the job cannot do without. Raises a failure, unless a `wait` already has."""
    try:
        registry.make_way(MEMORY)
    finally:
        registry.make_way(DURABLE)


def _at_exit() -> None:
    try:
        settle()
    except Exception:
        registry.failed_at_exit = True
        if multiprocessing.parent_process() is not None:  # a forked child ends without the hooks of `atexit`
            _exit_with_failure()
    registry.pool.spares.release()


# These hooks run last first, and the one of concurrent.futures stops all thread pools from taking work.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]


@atexit.register
def _exit_with_failure() -> None:
    # An exception in an exit hook leaves the status at 0, and a scheduler would take the job as saved.
    if registry.failed_at_exit:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
