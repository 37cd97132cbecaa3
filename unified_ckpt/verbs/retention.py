"""Deleting old saves and what dead ones left. Only files that a save wrote are touched.

All of this follows a commit, so a failure here is logged rather than raised: the checkpoint is whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from unified_ckpt.comm import Team
from unified_ckpt.errors import CheckpointError, log
from unified_ckpt.format.manifest import DATA_FOLDER, MANIFEST, MOST_BYTES, RANK_FILE, Manifest, data_folder
from unified_ckpt.storage import Store


@contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        log.warning("The checkpoint is saved, but older files could not be cleared: %s", error)


def readable_manifest(folder: Store) -> Manifest | None:
    try:
        data = folder.read(MANIFEST, MOST_BYTES)
        return None if data is None else Manifest.decode(data, folder.path(MANIFEST))
    except CheckpointError:
        return None


def derived_names(folder: Store) -> list[str]:
    manifest = readable_manifest(folder)
    return list(manifest.derived) if manifest else []


def save_ids(names: Iterable[str]) -> list[str]:
    return [match[1] for name in names if (match := DATA_FOLDER.fullmatch(name))]


def clear_replaced(folder: Store, save_id: str, stale_derived: list[str]) -> None:
    """Clear a folder of the saves that `save_id` has replaced."""
    with best_effort():
        _remove_derived(folder, stale_derived)
        _remove_data(folder, [other for other in save_ids(folder.entries()) if other != save_id])


def remove_save(folder: Store) -> None:
    """Copies go first, while the manifest still names them; data goes last, once nothing points at it."""
    _remove_derived(folder, derived_names(folder))
    folder.remove(MANIFEST)
    _remove_data(folder, save_ids(folder.entries()))


def thin_out(team: Team, root: Store, tag: str, save_id: str, keep_last: int | None, keeper: bool) -> None:
    """Apply `keep_last` and clear dead saves, in every node's folder by one shared decision."""
    seen: dict[str, dict[str, int | None]] = {}
    committed: list[tuple[str, str, bool]] = []  # tag, id ("" where it was not read), pinned
    unsure = True
    with best_effort():
        for name, size in (root.entries() if keeper else {}).items():
            if size is None and name != tag:
                seen[name] = entries = root.child(name).entries()
                if MANIFEST in entries:
                    # Manifests can be large, so they are read only where something may go.
                    needed = keep_last or len(save_ids(entries)) > 1
                    manifest = readable_manifest(root.child(name)) if needed else None
                    committed.append((name, manifest.id, manifest.pinned) if manifest else (name, "", True))
        unsure = False
    reports = team.distinct((unsure, committed))[0]
    if any(failed for failed, _ in reports):
        return
    everywhere = sorted({save for _, saves in reports for save in saves}, key=lambda save: save[1], reverse=True)
    protected = {name for name, _, pinned in everywhere if pinned}
    newest_first = list(dict.fromkeys(name for name, _, _ in everywhere if name not in protected))
    expired = newest_first[keep_last - 1 :] if keep_last else []
    for name, entries in seen.items():
        in_use = {other for other_name, other, _ in everywhere if other_name == name}
        dead = [other for other in save_ids(entries) if other not in in_use and other < save_id]
        with best_effort():
            if name in expired:
                remove_save(root.child(name))
            elif dead and "" not in in_use:
                _remove_data(root.child(name), dead)
    if keeper:
        with best_effort():
            root.tidy()


def _remove_derived(folder: Store, names: list[str]) -> None:
    for name in names:
        folder.remove(name)
    for parent in sorted({name.rpartition("/")[0] for name in names} - {""}, reverse=True):
        folder.child(parent).tidy()


def _remove_data(folder: Store, ids: list[str]) -> None:
    for save_id in ids:
        data = folder.child(data_folder(save_id))
        for name in data.entries():
            if RANK_FILE.fullmatch(name):
                data.remove(name)
        data.tidy()
    folder.tidy()
