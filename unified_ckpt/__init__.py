"""Checkpoints for DeepSpeed and the Transformers Trainer that resume on any number of GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from unified_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DivergedError,
    FormatVersionError,
    JobStateError,
    MismatchError,
    OptionError,
    RankError,
    ShapeMismatchError,
    StorageError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from unified_ckpt.api import (
        Checkpoint,
        Saved,
        Split,
        declare_splits,
        gather_optimizer,
        load,
        open,
        save,
    )
    from unified_ckpt.integrations.activation import disable, enable

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "DivergedError",
    "FormatVersionError",
    "JobStateError",
    "MismatchError",
    "OptionError",
    "RankError",
    "Saved",
    "ShapeMismatchError",
    "Split",
    "StorageError",
    "UnsupportedError",
    "declare_splits",
    "disable",
    "enable",
    "gather_optimizer",
    "load",
    "open",
    "save",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which a command's --help should not. Python's start-up imports no other package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "integrations.activation" if name in ("enable", "disable") else "api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
