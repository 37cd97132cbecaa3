"""Which committed saves expire, and deleting them. A run expires only saves that its own line knows of."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from dataclasses import dataclass

from unified_ckpt.conventions import folder_names
from unified_ckpt.errors import some
from unified_ckpt.format.manifest import Summary, save_ids
from unified_ckpt.manager.descent import Save, newest_first
from unified_ckpt.manager.leftovers import Leftover
from unified_ckpt.manager.registry import registry
from unified_ckpt.manager.survey import Folder, Survey
from unified_ckpt.saving import deletion
from unified_ckpt.storage import LocalStore, Store


@dataclass(frozen=True)
class RetentionPolicy:
    # How many saves to keep, or None for all.
    keep: int | None = None
    # Names that count towards `keep` and never expire, such as Trainer's best checkpoint.
    spared: Collection[str] = ()
    # Whether what others put into an expired folder goes with it, as under Trainer and Accelerate.
    whole_folders: bool = False
    # Whether stock and damaged checkpoints count and expire too, as under Trainer.
    counts_all: bool = False
    # Whether a save may have Accelerate's further models in folders of its own. Format 1 has no other place for them.
    model_folders: bool = False


def apply(survey: Survey, policy: RetentionPolicy, newest: Save, left: list[Leftover]) -> list[Leftover]:
    """Delete the saves that expire. Returns those of `left` that have not gone with them. All ranks call."""
    expired, unknown = _select(survey, policy, newest)
    if policy.keep and not survey.complete and registry.first_time(("unlisted", survey.root.location)):
        survey.comm.warn(f"No old save is deleted, since {survey.root.location} cannot be listed.")
    going = [leftover for leftover in left if leftover.folder in expired and leftover.state == "finished"]

    def delete() -> None:
        for folder in expired:
            with deletion.best_effort():
                _remove(folder, [leftover.save_id for leftover in going if leftover.folder is folder], policy)

    if expired and survey.comm.size > 1:
        # A disk that missed the commit has no manifest to make a tombstone of, and the others will soon have none.
        for folder in expired if survey.looks else ():
            with deletion.best_effort():
                deletion.leave_tombstones_beside_notes(folder.store, [save.id for save in folder.saves])
        survey.comm.barrier()
    if expired:
        survey.on_each_disk(delete)
    if paths := [folder.store.location for folder in unknown if registry.first_time(folder.store.location)]:
        survey.comm.warn(
            f"Retention leaves {some(paths)} alone: another job has saved there, or it was out of sight when this "
            "run started. Give each run a folder of its own."
        )
    return [leftover for leftover in left if leftover not in going]


def remove_empty_folders(survey: Survey) -> None:
    """Trainer and Accelerate make a save's folder before they fill it, and would take an empty one for a checkpoint."""
    for folder in survey.folders.values():
        if not folder.has_files:
            folder.store.tidy()


def _select(survey: Survey, policy: RetentionPolicy, newest: Save) -> tuple[list[Folder], list[Folder]]:
    """The folders that expire, and those that stay because the run of `newest` does not know of them."""
    if policy.keep is None or not survey.complete:
        return [], []
    counted = [save for folder in survey.folders.values() if (save := _counted(folder, policy))]
    spared = {newest.name, *(save.name for save in counted if save.name in policy.spared)}
    others = [save for save in counted if save.name != newest.name]
    # Pinned saves do not count, but the line goes through them.
    pinned = [save for folder in survey.folders.values() if (save := folder.save) and save.protected]
    line = newest_first([newest, *(s for s in others + pinned if s.name != newest.name and newest.comes_after(s))])
    own = [save for save in line if not save.protected]
    inherited = newest_first(save for save in others if newest.knows(save) and not newest.comes_after(save))
    ranked = [save.name for save in own + inherited if save.name not in spared]
    expired = ranked[max(policy.keep - len(spared), 0) :]
    # Saving goes on after a run has diverged, and must not push out the last save from before.
    whole = [survey.folders[save.name] for save in own + inherited if save.name in survey.folders]
    good = next((folder.name for folder in whole if folder.save and not (folder.save.diverged or folder.damaged)), None)
    expired = [name for name in expired if name != good]
    unknown = [save.name for save in others if not newest.knows(save) and save.name not in spared]
    return [survey.folders[name] for name in expired], [survey.folders[name] for name in unknown]


def _remove(folder: Folder, finished: Collection[str], policy: RetentionPolicy) -> None:
    """Delete an expired checkpoint from this rank's disk. `finished` are ids of data that will publish nothing more."""
    store = folder.store
    if policy.model_folders:
        remove_model_folders(store)
    if folder.damaged and not deletion.remove_damaged_manifest(store, {save.id for save in folder.saves}):
        return
    removed = deletion.remove_committed(store, {*finished, *(save.id for save in folder.saves)})
    # Data that is still there is another job's.
    if removed and policy.whole_folders and isinstance(store, LocalStore) and not deletion.is_in_use(store):
        shutil.rmtree(store.location, ignore_errors=True)


def remove_model_folders(folder: Store) -> None:
    for model in map(folder.child, filter(folder_names.is_further_model, folder.entries())):
        summary = None if model.is_link() else Summary.read(model)
        # One that records its run is a save of its own, which the user has put there.
        if summary and not Save.of("", summary).run:
            deletion.remove_committed(model, {summary.id, *save_ids(model.entries())})


def _counted(folder: Folder, policy: RetentionPolicy) -> Save | None:
    save = folder.save
    if save is None or save.protected or folder.linked or folder.denied:
        return None
    if save.has_id:
        return save
    whole = folder.has_manifest or (folder.has_trainer_state and not folder.data_ids)
    return save if policy.counts_all and whole else None
