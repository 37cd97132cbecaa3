"""Other programs' checkpoints, each as a `Source`."""

from collections.abc import Callable, Collection

from unified_ckpt.source import Source
from unified_ckpt.storage import Store

Importer = Callable[[Store], Source]


def importer_for(names: Collection[str]) -> Importer | None:
    """The importer that reads a folder with these entries."""
    return None
