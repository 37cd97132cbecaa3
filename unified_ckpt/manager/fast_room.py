"""Whether a job's fast saves fit on its nodes.

A full /dev/shm kills NCCL and the loader's workers, and its files count against the job's memory limit. So a save that
would take the last of either is never begun.
"""

from __future__ import annotations

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import StorageError
from unified_ckpt.manager.naming import TRAINER
from unified_ckpt.saving.host_memory import host_memory
from unified_ckpt.storage import LocalStore
from unified_ckpt.storage.local import explained

# The last save stays until the next is committed.
SAVES_HELD = 2
# The share of a memory that is left to others.
HEADROOM = 0.1


class FastRoom:
    """All ranks make one together. The checks send nothing, and raise a StorageError on the ranks that lack room.

    Args:
        save_bytes: The size of one whole save. The ranks write about equal parts of it.
        copies: How many other nodes keep each rank's file.
        snapshots: How many copies of its part a rank may hold in its own memory at once.
    """

    def __init__(self, comm: RankGroup, root: LocalStore, save_bytes: int, copies: int, snapshots: int) -> None:
        self._root = root
        hosts, views = zip(*comm.all_gather((socket.gethostname(), root.identity())))
        view, rank_bytes = views[comm.rank], -(-save_bytes // comm.size)
        self._looks = views.index(view) == comm.rank
        fullest = max(map(views.count, set(views)))
        self._files = min(views.count(view) + copies * fullest, comm.size) * rank_bytes
        self._snapshots = snapshots * hosts.count(hosts[comm.rank]) * rank_bytes
        self._in_memory = self._looks and root.in_memory()

    def check(self) -> None:
        """Before the first save. The folder may hold the save that was resumed, which stays until that is committed."""
        if not self._looks:
            return
        with explained("read", self._root.location):
            files = SAVES_HELD * self._files - min(_bytes_under(self._root.location), self._files)
            self._check_mount(SAVES_HELD, files)
        self._check_memory(files if self._in_memory else 0, self._snapshots)

    def check_again(self) -> None:
        """Before each save, since others write to the mount too."""
        if not self._looks:
            return
        # A run that has diverged also keeps its last good save.
        saves = max(SAVES_HELD, len(TRAINER.folders(self._root.entries())) + 1)
        with explained("read", self._root.location):
            files = max(saves * self._files - _bytes_under(self._root.location), 0)
            self._check_mount(saves, files)
        # `check` has not counted that one. By now, the snapshot has its memory.
        if saves > SAVES_HELD and files and self._in_memory:
            self._check_memory(files, 0)

    def _check_memory(self, files: int, snapshots: int) -> None:
        """The bytes that the job does not hold yet."""
        room = host_memory()
        headroom = int(room.total * HEADROOM)
        if files + snapshots + headroom > room.free:
            raise StorageError(
                f"Fast saves need {_size(files + snapshots + headroom)} of this node's memory: {_size(files)} "
                f"for files, {_size(snapshots)} for the snapshot and {_size(headroom)} to spare. The job has "
                f"{_size(room.free)} left of its {_size(room.total)}. Give it more memory, lower peer_copies, or put "
                "local_dir on a local disk."
            )

    def _check_mount(self, saves: int, new: int) -> None:
        """`new` is how much of these saves' bytes the folder does not hold yet."""
        path = Path(self._root.location)
        mount = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists()))
        need = saves * self._files
        headroom = int((mount.total if self._in_memory else need) * HEADROOM)
        if new + headroom > mount.free:
            raise StorageError(
                f"Fast saves need {_size(need + headroom)} in {path.parent}: {saves} saves of "
                f"{_size(self._files)} and {_size(headroom)} to spare. They can have {_size(mount.free + need - new)}. "
                "Delete what other runs have left there, enlarge the mount (Docker's --shm-size), or lower peer_copies."
            )


def _bytes_under(folder: str) -> int:
    """A file with several names counts once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _size(count: int) -> str:
    return ByteSize(max(count, 0)).human_readable(separator=" ")
