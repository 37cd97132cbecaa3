"""How much memory this process can still get: the machine's, within the limits of its container or Slurm job."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Room(NamedTuple):
    """Of a memory or a mount, in bytes."""

    free: int
    total: int


class _Files(NamedTuple):
    """What a version of cgroups calls things."""

    limit: str
    used: str
    # The counter of the cached files that the kernel drops first. Files in /dev/shm are not among them.
    droppable: str


_VERSION_1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_VERSION_2 = _Files("memory.max", "memory.current", "inactive_file")


def host_memory(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> Room:
    """That of the limit which is nearest to being reached."""
    machine = psutil.virtual_memory()
    rooms = [Room(machine.available, machine.total)]
    for group, files in _groups(Path(membership), Path(mount)):
        with suppress(OSError, ValueError):  # the group is out of sight, or its limit is "max"
            limit = int((group / files.limit).read_text())
            counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            used = int((group / files.used).read_text()) - int(counters.get(files.droppable, 0))
            rooms.append(Room(limit - used, limit))
    return min(rooms)


def _groups(membership: Path, mount: Path) -> Iterator[tuple[Path, _Files]]:
    """The process's own cgroups and all above them. Slurm sets its limit on one of those above."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, files = (mount / "memory", _VERSION_1) if controllers else (mount, _VERSION_2)
            own = Path(path.lstrip("/"))
            yield from ((root / group, files) for group in (own, *own.parents))
