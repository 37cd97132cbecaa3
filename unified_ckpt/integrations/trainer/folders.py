"""A run's `checkpoint-N` folders: their manager, and what a checkpoint needs to be resumed by Trainer."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.errors import CorruptCheckpointError, MismatchError
from unified_ckpt.format.manifest import MANIFEST
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.manager.manager import CheckpointManager, ResumeTerms
from unified_ckpt.manager.naming import TRAINER
from unified_ckpt.manager.places import Places
from unified_ckpt.manager.retention import RetentionPolicy
from unified_ckpt.manager.screening import Screening
from unified_ckpt.options import CONFIG
from unified_ckpt.source import Source
from unified_ckpt.storage import LocalStore, Location, Store, open_store


def run_manager(
    comm: RankGroup, root: Store, limit: int | None = None, spared: Collection[str] = ()
) -> CheckpointManager:
    """As in stock Trainer, `limit` counts every checkpoint-N, and what callbacks put into one goes with it."""
    policy = RetentionPolicy(limit if limit and limit > 0 else None, spared, whole_folders=True, counts_all=True)
    return CheckpointManager(comm, root, TRAINER, policy)


def manager_at(comm: RankGroup, location: Location) -> CheckpointManager:
    """For a path that the user gives: one checkpoint's, or that of a run's folder."""
    manager = CheckpointManager(comm, open_store(location))
    names = manager.locator.entries(manager.root)
    return run_manager(comm, manager.root) if MANIFEST not in names and TRAINER.folders(names) else manager


def find_resume(
    manager: CheckpointManager | Places, needs_optimizer: bool, screening: Screening
) -> tuple[Source, dict[str, Any]]:
    """A checkpoint and its Trainer state. Given a run's folder, the newest in it that passes the screening."""
    return manager.resume(None, partial(_opened, needs_optimizer=needs_optimizer), ResumeTerms(screening))


def edited_copies(source: UnifiedSource) -> list[str]:
    """The paths of the files that stock Trainer would resume from, where they are no longer as they were saved."""
    store = source.store

    def is_suspect(name: str) -> bool:
        # To read the weights at each resume would cost too much.
        if name.endswith((".safetensors", ".bin")) and isinstance(store, LocalStore):
            with suppress(OSError):
                return os.path.getmtime(store.path(name)) > os.path.getmtime(store.path(MANIFEST))
        return name == TRAINER_STATE and bool(store.size(name))

    return [store.path(name) for name in source.manifest.derived if is_suspect(name) and source.derived_fault(name)]


def _opened(source: Source, needs_optimizer: bool) -> tuple[Source, dict[str, Any]]:
    saved = source.section(sections.TRAINER)
    if source.has_section("origin"):
        raise MismatchError(
            f"{source.path} has the names of {source.catalog.layout['backend']}'s model. For Trainer, convert it with "
            "`unified-ckpt convert SOURCE DESTINATION --names transformers`."
        )
    if saved is None:
        error = MismatchError if isinstance(source, UnifiedSource) else CorruptCheckpointError
        raise error(f"{source.path} has no {TRAINER_STATE}, so there is no step or data position to resume from.")
    # State that is saved by number gets its names from the job, at the load.
    if needs_optimizer and not source.has_section(sections.OPTIMIZER) and not source.lacks_optimizer:
        raise MismatchError(
            f"{source.path} holds no optimizer state, as with save_only_model, so the run cannot be resumed. "
            "To start a new run from its weights, open it with from_pretrained. To go on from its step with a new "
            f'optimizer, set "load_optimizer_states" to false in {CONFIG}.'
        )
    return source, saved
