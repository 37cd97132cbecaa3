"""Where a command writes: nothing shows until it is whole, and nothing is replaced unless asked."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from unified_ckpt.errors import CorruptCheckpointError, FormatVersionError, OptionError, StorageError, some
from unified_ckpt.format.manifest import DATA_FOLDER, MANIFEST, Summary
from unified_ckpt.source import Source
from unified_ckpt.storage import LocalStore, Store, open_store
from unified_ckpt.storage.local import sync_folder


@dataclass(frozen=True)
class OutputKind:
    """Patterns for the names that one kind of output has in its folder. Other files there are the user's."""

    # The files by which a reader finds the output.
    entry_points: str
    # The files and folders that those lead to.
    data: str

    def is_entry_point(self, name: str) -> bool:
        return re.fullmatch(self.entry_points, name) is not None

    def owns(self, name: str) -> bool:
        return self.is_entry_point(name) or re.fullmatch(self.data, name) is not None


UNIFIED = OutputKind(re.escape(MANIFEST), DATA_FOLDER.pattern)
UNIVERSAL = OutputKind(r".*_model_states\.pt", "zero")
MODEL_FOLDER = OutputKind(
    r"(pytorch_|adapter_)?model\.(safetensors|bin)(\.index\.json)?", r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)"
)


def refuse_existing(store: Store, names: Collection[str], source: Source, force: bool) -> None:
    """`names` are those in the way."""
    if not names:
        return
    if not force:
        raise OptionError(f"{store.location} already has {some(sorted(names))}. Pass --force to replace what is there.")
    if any(store.identity() == open_store(model.path).identity() for model in (source, *source.parts.values())):
        raise OptionError(f"{store.location} is the checkpoint being read, which is never changed. Write elsewhere.")


def derived_files(store: Store) -> set[str]:
    """The files that a unified checkpoint in this folder wrote beside itself, such as model.safetensors."""
    try:
        summary = Summary.read(store)
    except (CorruptCheckpointError, FormatVersionError):
        return set()
    return set(summary.derived) if summary else set()


@contextmanager
def folder_for(store: Store, source: Source, force: bool, kind: OutputKind) -> Iterator[Store]:
    """A folder to fill. If the block succeeds, its files take the place of an earlier output of this kind."""
    existing = store.entries()
    refuse_existing(store, existing, source, force)
    if not isinstance(store, LocalStore):
        # Objects cannot be renamed. Each output writes the file that makes it readable last.
        if any(map(kind.owns, existing)):
            raise OptionError(f"{store.location} holds an earlier output, which --force replaces on disks only.")
        yield store
        return
    target = Path(store.location).resolve()
    if target.is_file():
        raise OptionError(f"Expected a folder to write, and {store.location} is a file.")
    store.check_writable()
    # A folder that exists may be a mount point, or lie in one that cannot be written.
    staging = (target if target.exists() else target.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        yield LocalStore(str(staging))
        with _signals_deferred():
            if target.exists():
                _swap(staging, target, kind)
            else:
                staging.rename(target)
                sync_folder(str(target.parent))
    except OSError as error:
        if error.errno is None:
            raise
        raise StorageError(f"Cannot write {store.location}: {error.strerror}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, target: Path, kind: OutputKind) -> None:
    """Move the new files in. The old ones are deleted only after the last, and return if a rename fails."""
    old, new = set(os.listdir(target)), sorted(os.listdir(staging))
    entry_points = [name for name in new if kind.is_entry_point(name)]
    rest = [name for name in new if name not in entry_points]
    # One rename of the entry point turns the old output into the new, unless the two have data under one name.
    # Then the old entry points go first, so that even a kill leaves no mix that could be read as a whole.
    overlaps = len(entry_points) > 1 or any(name in old and kind.owns(name) for name in rest)
    in_the_way = [name for name in sorted(old) if overlaps and kind.is_entry_point(name)]

    replaced = staging.with_suffix(".replaced")
    moves = [(target / name, replaced / name) for name in in_the_way]
    for name in rest:
        if name in old:
            moves.append((target / name, replaced / name))
        moves.append((staging / name, target / name))
    moves += [(staging / name, target / name) for name in entry_points]

    replaced.mkdir()
    done: list[tuple[Path, Path]] = []
    try:
        for origin, destination in moves:
            origin.rename(destination)
            done.append((origin, destination))
    except OSError as error:
        _undo(done, replaced, error)
        raise
    sync_folder(str(target))
    # Entry points first, for the same reason.
    for name in sorted(old - {*new, *in_the_way}, key=kind.is_entry_point, reverse=True):
        if kind.owns(name):
            (target / name).rename(replaced / name)
    shutil.rmtree(replaced, ignore_errors=True)


def _undo(moves: list[tuple[Path, Path]], replaced: Path, cause: OSError) -> None:
    try:
        for origin, destination in reversed(moves):
            destination.rename(origin)
    except OSError:
        raise StorageError(
            f"Cannot write {replaced.parent}: {cause.strerror}. Files of the earlier output could not be put back, "
            f"and are in {replaced}."
        ) from cause
    replaced.rmdir()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """A request to stop takes effect after the block."""
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
