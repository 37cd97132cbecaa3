"""The selftest's own folder inside the user's. Nothing outside it is written or removed."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from unified_ckpt.storage import LocalStore, Store, open_store

# A network file system may take a moment to show another node's file.
_VISIBLE_WITHIN_SECONDS = 10.0


class ScratchFolder:
    def __init__(self, location: str, name: str) -> None:
        self._parent = open_store(location)
        self.store = self._parent.child(name)
        # Folders above ours that the first write will make, innermost first.
        self._made: list[Path] = []

    def note_missing_parents(self) -> None:
        if isinstance(self._parent, LocalStore):
            path = Path(self._parent.location).absolute()
            self._made = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]

    def write_probe(self, rank: int) -> None:
        self.store.write(_probe(rank), b"probe")

    def unseen_probes(self, ranks: list[int], timeout: float) -> list[int]:
        """Those of the ranks whose probe this rank cannot read."""
        until = time.monotonic() + min(_VISIBLE_WITHIN_SECONDS, timeout / 2)
        while (ranks := [rank for rank in ranks if not self.store.read(_probe(rank), 64)]) and time.monotonic() < until:
            time.sleep(0.5)
        return ranks

    def remove(self) -> None:
        _remove_tree(self.store)
        for folder in self._made:
            with suppress(OSError):  # someone else has put a file there
                folder.rmdir()


def _probe(rank: int) -> str:
    return f"probe-{rank}"


def _remove_tree(store: Store) -> None:
    # An unfinished upload must be aborted while the note of it is still there.
    store.tidy()
    for name, size in store.entries().items():
        if size is None:
            _remove_tree(store.child(name))
        else:
            store.remove(name)
    store.tidy()
