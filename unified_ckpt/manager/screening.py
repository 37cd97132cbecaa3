"""What a resume asks of a checkpoint that has opened, before it uses it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

from unified_ckpt.errors import CheckpointError, DivergedError
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.source import Source

if TYPE_CHECKING:
    from unified_ckpt.manager.search import Attempt


@dataclass(frozen=True)
class Screening:
    # As the option. With "warn", the load goes on and says so.
    on_divergence: Literal["warn", "stop", "go_back"] = "warn"
    # Set by a caller that loads only after the search has ended. It is given a checkpoint and the one before it, and
    # says whether it could still change to that one if the load met damage. If not, the data is verified now.
    can_fall_back: Callable[[Source, Source], bool] | None = None
    # What such loads have met, by the checkpoint's path.
    damage: Mapping[str, CheckpointError] = field(default_factory=dict)

    def check(self, source: Source, attempt: Attempt, later: Sequence[Attempt]) -> None:
        """Raise if `source`, which `attempt` has opened, is not to be used. All ranks call."""
        if source.path in self.damage:
            raise self.damage[source.path]
        if self.on_divergence != "warn" and (found := source.divergence()):
            raise DivergedError(f"{source.path} has diverged: {found}.{self._advice(later)}")
        if self.can_fall_back is None or not (later or attempt.optional):
            return
        if not isinstance(source, UnifiedSource):
            source.verify()
            return
        # If the job can do without all the others, it may have to start afresh, which it cannot once a load has begun.
        if all(other.optional for other in later) or not _could_take(later[0], partial(self.can_fall_back, source)):
            source.verify_data()

    def passes_over(self, later: Sequence[Attempt]) -> bool:
        """Whether to go on to these from a checkpoint that has diverged."""
        return self.on_divergence == "go_back" and _last_good(later) is not None

    def _advice(self, later: Sequence[Attempt]) -> str:
        good = _last_good(later)
        if good is None:
            return " No earlier checkpoint is good. To load it all the same, give its path alone, without auto_resume."
        if self.on_divergence == "go_back":
            return ""
        return (
            f" The last good one is {good}. Change what made the run diverge. To go on from there, set the option "
            'on_divergence to "go_back".'
        )


def _could_take(attempt: Attempt, suits: Callable[[Source], bool]) -> bool:
    """A fault in that checkpoint must not count against the one that is being screened."""
    with suppress(CheckpointError), attempt.locator.comm.attempt():
        source = attempt.locator.open_if_ours(attempt.candidate)
        return source is not None and suits(source)
    return False


def _last_good(attempts: Sequence[Attempt]) -> str | None:
    for attempt in attempts:
        save, ranking = attempt.save(), attempt.search.ranking
        # Only a manifest can say that a save has diverged.
        if not save.diverged and not (ranking and ranking.is_unreadable(save)):
            return attempt.candidate.store.location
    return None
