"""The exception family, and the logger that the whole package shares."""

import functools
import logging
import os
from collections.abc import Iterable

log = logging.getLogger("unified_ckpt")


class CheckpointError(Exception):
    """Base class. In a distributed job every rank raises the same one."""


class OptionError(CheckpointError, ValueError):
    """An option, tag or argument is misspelt or has a bad value."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The path holds no checkpoint that can be read."""


class CorruptCheckpointError(CheckpointError):
    """A file of the checkpoint is missing, truncated or changed."""

    def __init__(self, *args: object, offset: int = 0) -> None:
        super().__init__(*args)
        # Of a read that failed: nothing is wrong with its bytes before this one of the file.
        self.offset = offset


class DivergedError(CheckpointError):
    """The checkpoint that a resume would choose has trained weights that are NaN or infinite."""


class FormatVersionError(CheckpointError):
    """A newer release wrote the checkpoint."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit this model, optimizer or run."""


class ShapeMismatchError(MismatchError):
    """A mismatch in which at least one tensor has another shape."""


class UnsupportedError(CheckpointError):
    """This setup or value cannot be checkpointed."""


class JobStateError(CheckpointError):
    """The job cannot do this now: gradients are half accumulated, or a load stopped half way."""


class StorageError(CheckpointError, OSError):
    """The disk or object store refused an operation."""


class RankError(CheckpointError):
    """A rank is absent, out of step, or failed with an exception from outside this family."""


@functools.cache
def warn_once(message: str) -> None:
    """Once on each node, for code that has no rank group to warn through."""
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        log.warning(message)


def listing(lines: Iterable[str], most: int = 20) -> str:
    """Indented lines for an error message, cut short where a whole model would follow."""
    items = list(lines)
    rest = [f"... and {len(items) - most} more"] if len(items) > most else []
    return "".join(f"\n  {line}" for line in items[:most] + rest)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names on one line."""
    items = [str(name) for name in names]
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
