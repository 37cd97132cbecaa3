"""With `remote_dir`, the folder in `output_dir` that subclasses and callbacks work in. It lasts for one save."""

from __future__ import annotations

import os
from contextlib import suppress

from unified_ckpt.comm import RankGroup
from unified_ckpt.exporters.stock_guard import GUARD_FILES
from unified_ckpt.format.manifest import save_ids
from unified_ckpt.saving import adopted
from unified_ckpt.storage import Location, Store, open_store

# If a kill leaves the folder behind, this file shows that it is no checkpoint.
_NOTE = "_unified_local_copy"
_NOTE_TEXT = b"The checkpoint is in remote_dir. These are copies of some of its files.\n"


def is_left_over(folder: Location) -> bool:
    return open_store(folder).size(_NOTE) is not None


class LocalCopy:
    """All ranks make one once the save is committed, and call its methods together.

    Args:
        comm: The job's ranks.
        local: The folder in `output_dir`.
        remote: The checkpoint.
        since_start: On rank 0, a watch on the local folder from before the save.
    """

    def __init__(self, comm: RankGroup, local: str, remote: Store, since_start: adopted.Watch | None) -> None:
        self._comm, self._local, self._remote, self._since_start = comm, open_store(local), remote, since_start
        self._since_ready: adopted.Watch | None = None

    def prepare(self, download: bool) -> None:
        """With `download`, callbacks also get the model's files and Trainer's state."""
        with self._comm.operation("the download of the model's files"):
            if self._since_start is not None:
                if download:
                    self._download(set(self._since_start.written()))
                self._since_ready = adopted.Watch(self._local.location)

    def finish(self) -> None:
        """Upload what has changed, and delete what the checkpoint has. Retention does not reach this folder."""
        with self._comm.operation("the upload of the model's files"):
            self._comm.barrier()
            if self._since_start is not None and self._since_ready is not None:
                self._upload(self._since_ready)
                if not self._holds_a_checkpoint():
                    self._delete(set(self._since_start.written()) & adopted.listed(self._remote).keys())
            self._comm.barrier()
            # On another node, a script would take the empty folder for a checkpoint.
            self._local.tidy()

    def _holds_a_checkpoint(self) -> bool:
        """It may be the checkpoint itself, under another path or through a mount."""
        return bool(save_ids(self._local.entries()))

    def _download(self, present: set[str]) -> None:
        if not self._holds_a_checkpoint():
            self._local.write(_NOTE, _NOTE_TEXT)
        listed = adopted.listed(self._remote)
        # The guards come first, so that stock Trainer never takes the folder for a checkpoint of its own.
        for name in sorted(listed.keys() - present, key=lambda name: name not in GUARD_FILES):
            if not name.startswith("optimizer"):
                adopted.download(self._remote, self._local, name, listed[name])

    def _upload(self, watch: adopted.Watch) -> None:
        deleted = watch.deleted() - {_NOTE}
        adopted.relist(self._remote, watch.upload(watch.written(), self._remote), deleted)
        for name in deleted:
            self._remote.remove(name)

    def _delete(self, names: set[str]) -> None:
        for name in [*sorted(names, key=lambda name: name in GUARD_FILES), _NOTE]:
            self._local.remove(name)
        for folder, _, _ in os.walk(self._local.location, topdown=False):
            with suppress(OSError):  # it holds something else
                os.rmdir(folder)
