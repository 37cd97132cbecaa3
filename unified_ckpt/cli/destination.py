"""Where a command writes: nothing shows until it is whole, and nothing is replaced unless asked."""

from __future__ import annotations

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from unified_ckpt.conventions.model_config import HOME_FILES, TRAINER_STATE
from unified_ckpt.errors import OptionError, StorageError, some
from unified_ckpt.exporters.outputs import WRITERS, Output, stored_slabs, windows
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import LocalStore, Store, open_store

_SIDE_FILE = re.compile(
    r"(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab|merges|chat_template)\.\w+|.*\.(model|tiktoken)"
    r"|(configuration|modeling|tokenization|processing)_\w+\.py|trainer_state\.json"
)


def refuse_existing(store: Store, names: Sequence[str], source: Source, force: bool) -> None:
    """`names` are those in the way."""
    if not force and names:
        raise OptionError(f"{store.location} already has {some(sorted(names))}. Pass --force to replace what is there.")
    if store.identity() == open_store(source.path).identity() and names:
        raise OptionError(f"{store.location} is the checkpoint being read, which is never changed. Write elsewhere.")


@contextmanager
def folder_for(store: Store, source: Source, force: bool, stale: str) -> Iterator[Store]:
    """A folder to fill. Afterwards, what an earlier output left under the names that match `stale` is gone."""
    before = store.entries()
    refuse_existing(store, list(before), source, force)
    if not isinstance(store, LocalStore):
        # Objects cannot be renamed. Each output writes the file that makes it readable last.
        if any(re.fullmatch(stale, name) for name in before):
            raise OptionError(f"{store.location} holds an earlier output, which --force replaces on disks only.")
        yield store
        return
    target = Path(store.location).resolve()
    if target.is_file():
        raise OptionError(f"Expected a folder to write, and {store.location} is a file.")
    # A folder that exists may be a mount point, or lie in one that cannot be written.
    staging = (target if target.exists() else target.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        yield LocalStore(str(staging))
        if not target.exists():
            staging.rename(target)
            return
        written = sorted(os.listdir(staging), key=lambda name: name.endswith(".json"))
        for name in (name for name in before if name in written or re.fullmatch(stale, name)):
            (target / name).rename(staging / f".old-{name}")
        for name in written:
            (staging / name).rename(target / name)
    except OSError as error:
        if error.errno is None:
            raise
        raise StorageError(f"Cannot write {store.location}: {error.strerror}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_all(source: Source, store: Store, outputs: Sequence[Output], progress: Progress | None = None) -> None:
    """The last output is written after all the others."""

    def write(share: Sequence[Output]) -> None:
        # One stream for many small files reads them together, into one buffer.
        stream = stored_slabs(source, [wanted for output in share for wanted in output.wanted], progress)
        for output in share:
            count = sum(len(window) for window in windows(source.catalog, output.wanted))
            with store.writing(output.name, output.most_bytes) as sink:
                output.render(sink.write, itertools.islice(stream, count))

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(write, [outputs[:-1][first::WRITERS] for first in range(WRITERS)]))
    write(outputs[-1:])


def side_files(homes: Sequence[Store], trainer: bool) -> dict[str, bytes]:
    """The config and tokenizer files of the folders that hold a config, and Trainer's own if wanted."""
    files: dict[str, bytes] = {}
    for home in homes:
        entries = home.entries()
        if entries.keys() & HOME_FILES:
            for name, size in entries.items():
                wanted = _SIDE_FILE.fullmatch(name) and name not in files and (trainer or name != TRAINER_STATE)
                if wanted and size is not None and size < 64 << 20:
                    files[name] = home.read(name, size) or b""
    return files
