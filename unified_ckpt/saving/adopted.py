"""Files that another program writes into a checkpoint's folder. The manifest lists them, for `verify` to cover."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from unified_ckpt.errors import CorruptCheckpointError, OptionError
from unified_ckpt.exporters.outputs import Output, Slabs, render
from unified_ckpt.format.manifest import DATA_FOLDER, MANIFEST, MOST_BYTES, DerivedFile, Manifest
from unified_ckpt.format.reader import derived_fault
from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.format.torch_file import Write
from unified_ckpt.storage import Store, check_name
from unified_ckpt.storage.base import is_unpublished


class Watch:
    """Tells which files of a local folder have been written or deleted since it was made."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        self._before = self._stamps()

    def written(self) -> list[str]:
        return [name for name, stamp in self._stamps().items() if self._before.get(name) != stamp]

    def deleted(self) -> set[str]:
        return self._before.keys() - self._stamps().keys()

    def digests(self, names: Iterable[str]) -> dict[str, DerivedFile]:
        found = {}
        for name in names:
            digest, size = xxhash.xxh3_64(), 0
            for chunk in _chunks(self.folder / name):
                digest.update(chunk)
                size += len(chunk)
            found[name] = DerivedFile(size=size, digest=digest.hexdigest())
        return found

    def output(self, name: str) -> Output:
        """For a checkpoint that is somewhere else."""

        def copy(write: Write, slabs: Slabs) -> None:
            for chunk in _chunks(self.folder / name):
                write(chunk)

        return Output(name, (self.folder / name).stat().st_size, [], copy)

    def upload(self, names: Iterable[str], store: Store) -> dict[str, DerivedFile]:
        found = {}
        for output in map(self.output, names):
            with store.writing(output.name, output.most_bytes) as sink:
                found[output.name] = render(output, sink, iter(()))
        return found

    def _stamps(self) -> dict[str, tuple[int, int, int]]:
        stamps = {}
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not DATA_FOLDER.fullmatch(name)]
            for path in (Path(parent, name) for name in files if name != MANIFEST and not is_unpublished(name)):
                # A name that a manifest cannot hold is left out, and so is a link.
                with suppress(OptionError, FileNotFoundError):
                    name, status = check_name(path.relative_to(self.folder).as_posix(), "file name"), path.lstat()
                    if not path.is_symlink():
                        stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
        return stamps


def relist(folder: Store, written: Mapping[str, DerivedFile], deleted: Iterable[str]) -> None:
    """Replace a committed manifest by one that differs only in these files."""
    data = folder.read(MANIFEST, MOST_BYTES)
    if data is not None:  # a callback may have moved the whole checkpoint away
        manifest, gone = Manifest.decode(data, folder.path(MANIFEST)), set(deleted)
        derived = {name: file for name, file in manifest.derived.items() if name not in gone} | dict(written)
        folder.write(MANIFEST, manifest.model_copy(update={"derived": derived}).encode())


def listed(checkpoint: Store) -> Mapping[str, DerivedFile]:
    """The files with fixed names that a checkpoint's manifest lists."""
    data = checkpoint.read(MANIFEST, MOST_BYTES)
    return {} if data is None else Manifest.decode(data, checkpoint.path(MANIFEST)).derived


def download(checkpoint: Store, folder: Store, name: str, file: DerivedFile) -> None:
    buffer = memoryview(bytearray(min(file.size, CHUNK_BYTES)))
    with folder.writing(name, file.size) as sink:
        for start in range(0, file.size, CHUNK_BYTES):
            checkpoint.read_into(name, start, chunk := buffer[: file.size - start])
            sink.write(chunk)
    if fault := derived_fault(folder, name, file):
        raise CorruptCheckpointError(f"The copy from {checkpoint.location} is damaged: {fault}.")


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
