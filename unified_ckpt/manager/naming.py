"""How the saves in a run's folder are named."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from unified_ckpt.manager.marker import Marker
from unified_ckpt.storage import Store


@dataclass(frozen=True)
class Naming:
    # The names that are saves. None if any may be, and a file such as `latest` may say which is the newest.
    pattern: str | None = None
    # Whether the program that shares the folder fails on any other entry in it.
    exclusive: bool = False

    def fits(self, name: str) -> bool:
        return name != "lost+found" if self.pattern is None else re.fullmatch(self.pattern, name) is not None

    def folders(self, entries: Mapping[str, int | None]) -> list[str]:
        return [name for name, size in entries.items() if size is None and self.fits(name)]

    def marker(self, root: Store) -> Marker:
        return Marker.beside(root) if self.exclusive else Marker(root)


TAGS = Naming()
TRAINER = Naming(r"checkpoint-\d+")
ACCELERATE = Naming(r"checkpoint_\d+", exclusive=True)
