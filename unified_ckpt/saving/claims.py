"""The notes in a data folder that say how far its save has come. They are what proves that a save is dead.

Before any data, one rank on each machine writes `writing-<rank>.json`. To commit, it must rename that note to
`committing-<rank>.json`. Another job that wants the space must rename the same note to `dead`. Only one of the two
renames can succeed, so a save that was declared dead never commits, however stale the listing that showed it.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from unified_ckpt.errors import CorruptCheckpointError, StorageError
from unified_ckpt.storage import LocalStore, Store

NOTE = re.compile(r"(writing|committing)-\d+\.json")
# In a data folder that nothing needs any more. It is deleted last, so that a killed deletion can be finished.
DEAD = "dead"
Liveness = Literal["this process", "alive", "ended", "unknown"]


class Owner(BaseModel):
    """A note's content: the process that wrote it."""

    # The running kernel and its set of process ids. Where both are the reader's own, `pid` can be looked up.
    machine: str
    pid: int
    # In clock ticks since boot. It tells the process from a later one with the same id.
    started: str
    # The mount that the save went through. Another mount of the same folder may lag behind it.
    mount: str
    # How many ranks wrote a note for this save.
    notes: int

    @classmethod
    def read(cls, data: Store, note: str) -> Owner | None:
        """None if the note is gone, whatever a listing has shown."""
        with suppress(CorruptCheckpointError, ValidationError):
            return cls.model_validate_json(data.read(note, 4096) or b"")
        return None

    def liveness(self) -> Liveness:
        if not self.machine or self.machine != _machine():
            return "unknown"
        if _start_of(self.pid) != self.started:
            # With hidepid, /proc does not show another user's process.
            hidden = psutil.pid_exists(self.pid) and not os.path.exists(f"/proc/{self.pid}")
            return "unknown" if hidden else "ended"
        return "this process" if self.pid == os.getpid() else "alive"


def writing_note(rank: int) -> str:
    return f"writing-{rank}.json"


def committing_note(rank: int) -> str:
    return f"committing-{rank}.json"


def announce(data: Store, rank: int, notes: int) -> None:
    pid = os.getpid()
    owner = Owner(machine=_machine(), pid=pid, started=_start_of(pid), mount=mount_of(data), notes=notes)
    data.write(writing_note(rank), owner.model_dump_json().encode())


def claim_commit(data: Store, rank: int) -> None:
    """After this, no other job can declare the save dead."""
    # An object store has no atomic rename, so each side looks for the other's file after it has written its own.
    if not data.move(writing_note(rank), committing_note(rank)) or data.size(DEAD) is not None:
        raise StorageError(
            f"Another job, or `unified-ckpt clean`, took the save in {data.location} for dead and has stopped it. "
            "Nothing was committed. Give each job a folder of its own."
        )


def declare_dead(data: Store, note: str) -> bool:
    """Keep a save that is still writing from ever committing. False if it may have begun to."""
    if not data.move(note, DEAD):
        return False
    if isinstance(data, LocalStore) or data.size(note.replace("writing", "committing")) is None:
        return True
    data.remove(DEAD)
    return False


def mount_of(store: Store) -> str:
    """Equal for two folders on one machine whose caches are the same. An object store has no caches."""
    if not isinstance(store, LocalStore):
        return ""
    path = Path(store.location).absolute()
    return str(next(folder for folder in (path, *path.parents) if os.path.exists(folder)).stat().st_dev)


def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _start_of(pid: int) -> str:
    """Empty if the process has ended. psutil's start time would move with the wall clock."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    return ""
