"""A run's `checkpoint-N` folders: finding the one to resume from, and deleting old ones."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MismatchError
from unified_ckpt.format.manifest import MANIFEST
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.manager import retention
from unified_ckpt.manager.search import Locator
from unified_ckpt.source import Source
from unified_ckpt.storage import LocalStore, Location, Store

TRAINER_STATE = "trainer_state.json"


def numbered(names: Iterable[str]) -> list[str]:
    """The `checkpoint-N` among the names, highest first."""
    return sorted((name for name in names if re.fullmatch(r"checkpoint-\d+", name)), key=_step, reverse=True)


def _step(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))


def holds_unified(comm: RankGroup, location: Location) -> bool:
    """Whether a checkpoint's folder, or the last one in a run's folder, is in our format, whole or not."""
    locator = Locator(comm, location)
    names = locator.entries(locator.root)
    if last := numbered(names)[:1]:
        names = locator.entries(locator.root.child(last[0]))
    return MANIFEST in names or bool(retention.save_ids(names))


def find_resume(comm: RankGroup, location: Location) -> tuple[Source, dict[str, Any]]:
    """A checkpoint and its Trainer state. Given a run's folder, the newest whole one in it."""
    locator = Locator(comm, location)
    names = locator.entries(locator.root)
    if MANIFEST in names or not (folders := numbered(names)):
        return _opened(locator.newest())
    first = None
    for name in folders:
        path = locator.root.path(name)
        try:
            with comm.attempt():
                source, record = _opened(Locator(comm, path).newest())
                # The position and the batch settings are fixed before the engine is built, and so before the load
                # could find damage. While there is another checkpoint to take, look for it now.
                if name != folders[-1]:
                    source.verify_data() if isinstance(source, UnifiedSource) else source.verify()
            return source, record
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            first = first or error
            if name != folders[-1]:
                comm.warn(f"Passing over {path}, which is not whole. {error}")
    assert first is not None
    raise first


def _opened(source: Source) -> tuple[Source, dict[str, Any]]:
    states = source.states()
    if "origin" in states:
        raise MismatchError(
            f"{source.path} has the names of {source.catalog.layout['backend']}'s model. For Trainer, convert it with "
            "`unified-ckpt convert SOURCE DESTINATION --names transformers`."
        )
    if "trainer" not in states:
        error = MismatchError if isinstance(source, UnifiedSource) else CorruptCheckpointError
        raise error(f"{source.path} has no {TRAINER_STATE}, so there is no step or data position to resume from.")
    # State that is saved by number gets its names from the job, at the load.
    if "optimizer" not in states and not source.lacks_optimizer:
        raise MismatchError(
            f"{source.path} holds no optimizer state, as with save_only_model, so the run cannot be resumed. "
            "To train on from its weights, open it with from_pretrained."
        )
    return source, states["trainer"]


def rotate(comm: RankGroup, disk_leader: bool, root: Store, limit: int | None, protected: set[str]) -> None:
    """Keep the protected folders and the newest whole ones, up to `limit`. Unfinished saves do not count."""
    mine: dict[str, dict[str, int | None]] = {}
    with retention.best_effort():
        mine = {name: root.child(name).entries() for name in numbered(root.entries())} if disk_leader else {}
    whole = [(name, max(retention.save_ids(names), default="")) for name, names in mine.items() if _is_whole(names)]
    ages = {name: (save_id, _step(name)) for name, save_id in sorted(comm.union(whole))}
    others = sorted(ages.keys() - protected, key=lambda name: ages[name], reverse=True)
    expired = others[max(limit - len(protected & ages.keys()), 0) :] if limit and limit > 0 else []
    for name, names in mine.items():
        folder = root.child(name)
        ids = retention.save_ids(names)
        dead = name not in ages and (not names or ids) and retention.abandoned(ids)
        # A link is somebody's way of resuming from another run's checkpoint.
        if (name in expired or dead) and not os.path.islink(folder.location):
            with retention.best_effort():
                retention.remove_save(folder)
            # As in stock Trainer, what callbacks and subclasses put into an expired folder goes with it.
            if name in expired and isinstance(folder, LocalStore):
                shutil.rmtree(folder.location, ignore_errors=True)


def _is_whole(names: dict[str, int | None]) -> bool:
    return MANIFEST in names or (TRAINER_STATE in names and not retention.save_ids(names))
