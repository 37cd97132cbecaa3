"""A run that saves in several places, such as the nodes' memory and a bucket. A resume looks in all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    OptionError,
    listing,
    some,
)
from unified_ckpt.manager.descent import Save, newest_first
from unified_ckpt.manager.manager import CheckpointManager, ResumeTerms
from unified_ckpt.manager.registry import registry
from unified_ckpt.manager.search import Attempt, use_first_of
from unified_ckpt.source import Source
from unified_ckpt.storage import Location, open_store

T = TypeVar("T")
Locations = Location | Sequence[Location]


@dataclass(eq=False)
class Found:
    """A checkpoint in one of the places, and where it stands in its run."""

    manager: CheckpointManager
    attempt: Attempt
    save: Save

    @property
    def path(self) -> str:
        return self.attempt.candidate.store.location

    @property
    def label(self) -> str:
        return self.path if self.save.step is None else f"{self.path} (step {self.save.step})"


class Places:
    """All ranks call each method together. Of two copies of one save, that in the earlier place is taken."""

    def __init__(self, managers: Sequence[CheckpointManager]) -> None:
        self.comm, self.managers = managers[0].comm, managers

    def resume(self, tag: str | None, use: Callable[[Source], T], terms: ResumeTerms) -> T:
        """As `CheckpointManager.resume`, with the newest save that is whole in any place."""
        order = _in_order(self._found(tag))
        if not order:
            raise self._nothing_whole(tag, order)
        try:
            attempt, source, result = use_first_of([found.attempt for found in order], use, terms.screening)
        except CheckpointError:
            if not all(found.attempt.error for found in order):
                raise
            raise self._nothing_whole(tag, order) from None
        number = [found.attempt for found in order].index(attempt)
        self.comm.warn(self._report(order[number], order[:number], order[number + 1 :]))
        if terms.goes_on_from(source):
            self._go_on_from(order[number], source, tag)
        return result

    def _found(self, tag: str | None) -> list[list[Found]]:
        """Each place's saves, in the order that a resume from that place alone would try them."""
        return [found_in(manager, tag) for manager in self.managers]

    def _nothing_whole(self, tag: str | None, tried: list[Found]) -> Exception:
        damage = [str(found.attempt.error) for found in tried]
        advice = [manager.locator.why_not_afresh(tag) for manager in self.managers]
        if damage or any(advice):
            reasons = listing(reason.replace("\n", "\n  ") for reason in damage + advice if reason)
            return CorruptCheckpointError(f"No checkpoint is whole in any of {self._names()}.{reasons}")
        return self._start_afresh(tag, self.managers)

    def _start_afresh(self, tag: str | None, managers: Sequence[CheckpointManager]) -> Exception:
        for manager in managers:
            manager.note_nothing_found(tag)
        registry.join_lines([manager.root for manager in managers])
        return CheckpointNotFoundError(f"There is no checkpoint in any of {self._names()}.")

    def _go_on_from(self, taken: Found, source: Source, tag: str | None) -> None:
        """The run's next save, in whichever place, comes after all that this search has passed over."""
        save = taken.manager.note_resume(source, taken.attempt.search)
        rankings = [manager.locator.search(tag).ranking for manager in self.managers]
        registry.note_resume_beside(save, [ranking.survey for ranking in rankings if ranking])

    def _report(self, taken: Found, failed: list[Found], untried: list[Found]) -> str:
        lines = []
        for manager in self.managers:
            if manager is taken.manager:
                continue
            if other := next((found for found in untried if found.manager is manager), None):
                lines.append(f"{other.label} {_why_not(taken.save, other.save)}")
            elif any(found.manager is manager for found in failed):
                lines.append(f"{manager.root.location} has no whole save")
            else:
                lines.append(f"{manager.root.location} has no save of this run")
        return f"Resuming from {taken.label}.{listing(lines)}"

    def _names(self) -> str:
        return some(manager.root.location for manager in self.managers)


def resumer_of(comm: RankGroup, locations: Locations) -> CheckpointManager | Places:
    """What resumes from one folder, or from a list of them."""
    listed = list(locations) if isinstance(locations, list | tuple) else [locations]
    counts, count_of_rank = comm.distinct(len(listed))
    if counts[1:]:
        raise OptionError(
            f"All ranks must give the same places: rank 0 has {counts[0]}, "
            f"rank {count_of_rank.index(1)} has {counts[1]}."
        )
    if not listed:
        raise OptionError("The list of places to load from is empty.")
    managers = [CheckpointManager(comm, open_store(location)) for location in listed]  # type: ignore[arg-type]
    return Places(managers) if managers[1:] else managers[0]


def found_in(manager: CheckpointManager, tag: str | None) -> list[Found]:
    return [Found(manager, attempt, attempt.save()) for attempt in manager.locator.attempts(tag)]


def _in_order(places: list[list[Found]]) -> list[Found]:
    """Merge the places' lists. Each keeps its own order, which a file such as `latest` may have set."""
    everything = [found for place in places for found in place]
    # A node that was away when the run went back to an earlier save may return with the branch that was left.
    abandoned = [found for found in everything if any(other.save.has_left(found.save) for other in everything)]
    last_resort = abandoned + [found for found in everything if found.save.aside and found not in abandoned]
    queues = [[found for found in place if found not in last_resort] for place in places]
    order = []
    while queues := [queue for queue in queues if queue]:
        order.append(queues[_newest([queue[0].save for queue in queues])].pop(0))
    return order + last_resort


def _newest(saves: list[Save]) -> int:
    """Its number in the list. A run that started afresh beside another is the newer, whatever their steps."""
    # Among equals, the highest name is taken.
    named = [
        replace(save, name=str(len(saves) - number), after=save.saw | save.after, protected=False)
        for number, save in enumerate(saves)
    ]
    return named.index(newest_first(named)[0])


def _why_not(taken: Save, other: Save) -> str:
    if taken.has_id and taken.id == other.id:
        return "is the same save"
    if other.aside:
        return "was not saved as the latest"
    if taken.has_left(other) or (taken.comes_after(other) and other.has_higher_step(taken)):
        return "is on a branch that the run has left"
    if taken.comes_after(other):
        return "is older"
    if taken.knows(other):
        return "is of a run that was there before this one started"
    unrelated = "" if taken.is_related(other) else "is not known to be of the same run, and "
    return unrelated + ("has a lower step" if taken.has_higher_step(other) else "was saved earlier by the clock")
