"""Trainer's uploads of checkpoints to the Hub."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import transformers.trainer

from unified_ckpt.format.manifest import data_folder
from unified_ckpt.integrations.patching import Original, Patches


def push_checkpoint(trainer: Any, folder: str) -> None:
    """Stock's files replace those of the last upload by name. Each of our saves has a data folder of its own."""
    patches = Patches()
    # Transformers 4 calls the function, and later releases a client's method.
    if hasattr(transformers.trainer, "hf_api"):
        patches.wrap(transformers.trainer, "hf_api", _client)
    if hasattr(transformers.trainer, "upload_folder"):
        patches.wrap(transformers.trainer, "upload_folder", _upload)
    try:
        trainer._push_from_checkpoint(folder)
    finally:
        patches.undo()


def _client(original: Original) -> Any:
    shared = original()
    client = copy.copy(shared)
    # Still the shared client's method, whose one thread keeps the uploads in order.
    client.upload_folder = partial(_upload, shared.upload_folder)
    return client


def _upload(original: Original, **arguments: Any) -> Any:
    # The pattern is relative to `path_in_repo`, and spares the files that the same commit adds.
    if arguments.get("path_in_repo"):
        arguments.setdefault("delete_patterns", [data_folder("?" * 24) + "/*"])
    return original(**arguments)
