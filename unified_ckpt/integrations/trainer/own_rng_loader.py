"""A subclass whose `_load_rng_state` reads stock's files itself and never calls Trainer's, as Axolotl's does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer

from unified_ckpt.exporters.stock_guard import is_guards_error
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.integrations.trainer.session import Session


@contextmanager
def served(session: Session) -> Iterator[None]:
    """The override still runs. It finds only the guard against a forgotten switch, so we set the generators for it."""

    def load(override: Original, *args: Any, **kwargs: Any) -> None:
        session.rng_restored = False
        try:
            override(*args, **kwargs)
        except ValueError as error:
            if not is_guards_error(error):
                raise
        if not session.rng_restored:
            session.restore_rng()

    trainer, patches = session.trainer, Patches()
    if type(trainer)._load_rng_state is not Trainer._load_rng_state:
        override = trainer._load_rng_state
        patches.set(trainer, "_load_rng_state", lambda *args, **kwargs: load(override, *args, **kwargs))
    try:
        yield
    finally:
        patches.undo()
