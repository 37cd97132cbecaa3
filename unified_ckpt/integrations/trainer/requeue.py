"""The same command can always be run again, whatever a kill has left of its last save."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointNotFoundError
from unified_ckpt.integrations.patching import Original
from unified_ckpt.integrations.trainer import folders, local_copy
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.naming import TRAINER
from unified_ckpt.storage import open_store


def get_last_checkpoint(original: Original, folder: Any) -> str | None:
    """Transformers' own takes the highest number, even of a save that never finished. Any one rank may call this."""
    highest = original(folder)
    locator = folders.run_manager(RankGroup(alone=True), open_store(folder)).locator
    if not locator.holds_any_unified():
        return highest
    try:
        return os.path.join(folder, locator.newest_name())
    except CheckpointNotFoundError:
        return None


def is_last_save(run: CheckpointManager, path: Any) -> bool:
    parent, name = open_store(path).parent()
    if not run.comm.broadcast(parent.identity() == run.root.identity()):
        return False
    with suppress(CheckpointNotFoundError):
        return name == run.locator.newest_name()
    return False


def is_interrupted_save(run: CheckpointManager, path: Any) -> bool:
    """Whether the path is what a script finds in this run's folder after a kill in mid-save."""
    parent, name = open_store(path).parent()
    if not TRAINER.fits(name) or not run.comm.broadcast(parent.identity() == run.root.identity()):
        return False
    numbers = [int(other.partition("-")[2]) for other in TRAINER.folders(run.locator.entries(run.root))]
    if int(name.partition("-")[2]) != max(numbers, default=None):
        return False
    return run.comm.broadcast(local_copy.is_left_over(path)) or name in run.locator.search(None).unfinished
