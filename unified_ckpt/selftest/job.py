"""What a supervisor and its worker tell each other."""

from __future__ import annotations

from dataclasses import dataclass

from unified_ckpt.selftest.launch import Launch


@dataclass(frozen=True)
class Expected:
    """What a job must have after it resumes a checkpoint."""

    # The checkpoint's tag.
    tag: str
    # The digest of every whole tensor at the save, and the step counts.
    state: dict[str, str]
    # The unbroken run's losses in the steps after the save.
    losses: list[float]


@dataclass(frozen=True)
class Job:
    """One start of training, as one rank sees it."""

    launch: Launch
    # The launched ranks that take part, in order.
    ranks: list[int]
    # Keeps this job's keys apart from all others in the launcher's store.
    prefix: str
    folder: str
    # About how large a checkpoint should be.
    checkpoint_bytes: int
    timeout: float
    # None for the first job. The second resumes what the first one left.
    resumes: Expected | None = None

    @property
    def rank(self) -> int:
        return self.ranks.index(self.launch.rank)

    @property
    def size(self) -> int:
        return len(self.ranks)
