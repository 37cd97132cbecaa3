"""The file that a commit leaves in its run's folder. It is opened by name, so a stale listing cannot hide it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from unified_ckpt.errors import CorruptCheckpointError
from unified_ckpt.manager.descent import Save
from unified_ckpt.storage import Store, check_name

# Trainer does not push names that begin with an underscore to the Hub. A dot would hide it from `rm run/*`.
MARKER = "_unified_run.json"
_MOST_BYTES = 16 << 20
_Save = TypeAdapter(Save)


@dataclass
class Marker:
    """Where a run's marker is. It holds the run's last save, as a `Save` in JSON."""

    folder: Store
    name: str = MARKER

    @classmethod
    def beside(cls, root: Store) -> Marker:
        """For a folder in which another program takes every name for a checkpoint's."""
        parent, name = root.parent()
        return cls(parent, f"_unified_run-{name}.json")

    @property
    def path(self) -> str:
        return self.folder.path(self.name)

    def read(self) -> bytes | None:
        try:
            return self.folder.read(self.name, _MOST_BYTES)
        except CorruptCheckpointError:
            return b""

    def write(self, save: Save) -> None:
        if not save.aside or self.folder.size(self.name) is None:
            self.folder.write(self.name, _Save.dump_json(save))


def marked_save(content: bytes) -> Save | None:
    """None if the marker is damaged. It still shows that the run has committed a save."""
    with suppress(ValueError):
        save = _Save.validate_json(content)
        check_name(save.name, "tag")
        return save
    return None
