"""Lets a resume of the newest checkpoint read it once, and still go back to an older one if that read meets damage.

Trainer fixes its batch settings and builds its scheduler before it loads. So the search verifies a checkpoint first
unless the one before it would have led to the same job. The rest, Trainer's state and the position, can be set again.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unified_ckpt.conventions import sections
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, log
from unified_ckpt.integrations.trainer import batches, subclasses
from unified_ckpt.integrations.trainer.position import Batch
from unified_ckpt.source import Source

if TYPE_CHECKING:
    from unified_ckpt.integrations.trainer.session import Session

# The fields of the Trainer section that decide how the job is built.
_SETTINGS = ("batch", "typed", "seeds", "shuffle_seed", "length_group")


class Fallback:
    """`search` finds the checkpoint to resume and its Trainer section, and passes over those in `damage`."""

    def __init__(self, session: Session, search: Callable[[Fallback], tuple[Source, dict[str, Any]]]) -> None:
        self._session, self._search = session, search
        self.damage: dict[str, CheckpointError] = {}
        # The paths of the checkpoints that the search has left to the load to verify.
        self._unverified: set[str] = set()
        self._warnings: set[str] = set()

    def first(self) -> tuple[Source, dict[str, Any]]:
        """The newest checkpoint that is not known to be damaged."""
        # Each search starts from the newest, and would warn again of all that the one before has passed over.
        log.addFilter(self._is_new)
        try:
            return self._search(self)
        finally:
            log.removeFilter(self._is_new)

    def _is_new(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._warnings
        self._warnings.add(record.getMessage())
        return is_new

    def allows(self, source: Source, before: Source) -> bool:
        """Whether the job that is built for `source` could go on from `before` in its place."""
        saved = _trainer_section(source)
        allowed = (
            self._is_plain_resume(saved)
            and _job_of(source, saved) == _job_of(before, _trainer_section(before))
            and not subclasses.sees_resumed_folder(self._session.trainer)
        )
        if allowed:
            self._unverified.add(source.path)
        return allowed

    @property
    def is_open(self) -> bool:
        """Whether the session's checkpoint has been left to the load to verify."""
        return self._session.source is not None and self._session.source.path in self._unverified

    def go_back(self, damage: CheckpointError) -> None:
        """Make the session that of the checkpoint before, or raise."""
        session = self._session
        assert session.source is not None
        if not self.is_open or session.progress is None:
            raise damage
        self.damage[session.source.path] = damage
        built_for, planned = _job_of(session.source, session.saved), session.progress.position
        with session.comm.operation("the search for a checkpoint"):
            session.source, session.saved = self.first()
        if _job_of(session.source, session.saved) == built_for:
            position = session.plan_again().position
            # They differ only if the dataset's length has changed.
            same_end = not position.rescaled or position.epochs_needed <= planned.epochs_needed
            if same_end and position.schedule_steps == planned.schedule_steps:
                return
        raise CorruptCheckpointError(
            f"{damage}\nThe newest checkpoint that may be whole is {session.source.path}, which needs other settings "
            "than this job was built with. Start again, with that path as resume_from_checkpoint."
        )

    def _is_plain_resume(self, saved: dict[str, Any]) -> bool:
        """After a rescale, the schedule's length depends on the step. TRL's samplers are moved on to the step."""
        if not saved.get("course") or saved["course"]["rescaled"] or saved.get("generation"):
            return False
        before, session = Batch(**saved["batch"]), self._session
        configured = session.configured_batch
        chosen, _ = batches.choose(configured, before, saved["typed"], session.options.global_batch, before.per_device)
        return chosen.total == before.total


def _trainer_section(source: Source) -> dict[str, Any]:
    return source.section(sections.TRAINER) or {}


def _job_of(source: Source, saved: dict[str, Any]) -> tuple[Any, ...]:
    """A load overwrites all that an earlier one has changed, if their checkpoints are equal in this."""
    weights = {
        part: {name: (info.shape, info.role) for name, info in model.catalog.weights().items()}
        for part, model in source.models().items()
    }
    optimizers = [model.has_section(sections.OPTIMIZER) for model in source.models().values()]
    course = saved.get("course") or {}
    schedule = [course.get(name) for name in ("rescaled", "dataset_length")]
    return weights, optimizers, schedule, [saved.get(name) for name in _SETTINGS]
