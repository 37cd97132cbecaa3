"""Folders on a disk or in an object store, behind one small interface."""

import os
import re

from unified_ckpt.errors import OptionError
from unified_ckpt.storage.base import SharedFile, Sink, Store, Unpublished, check_name
from unified_ckpt.storage.local import LocalStore
from unified_ckpt.storage.remote import RemoteStore, open_remote

__all__ = [
    "LocalStore",
    "Location",
    "RemoteStore",
    "SharedFile",
    "Sink",
    "Store",
    "Unpublished",
    "check_name",
    "open_store",
    "split_file",
]

Location = str | os.PathLike[str]


def open_store(location: Location) -> Store:
    """The folder at a path or URL. It need not exist yet."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not text or "\0" in text:
        raise OptionError(f"Expected a folder or a URL, got {location!r}.")
    # pathlib folds the two slashes of a URL into one.
    url = re.fullmatch(r"\s*([A-Za-z][A-Za-z0-9+]+):/{1,2}(.*)", text, re.DOTALL)
    if url is None:
        return LocalStore(os.path.expanduser(text))
    if url[1].lower() == "file":
        return LocalStore("/" + url[2].lstrip("/"))
    return open_remote(url[1].lower(), url[2].rstrip())


def split_file(location: Location) -> tuple[Store, str]:
    """The folder and the name of a file."""
    folder, name = os.path.split(os.fspath(location))
    if not name:
        raise OptionError(f"Expected the path of a file, got the folder {os.fspath(location)!r}.")
    return open_store(folder or "."), name
