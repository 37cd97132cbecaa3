"""Reversible patches of other libraries' classes and modules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from unified_ckpt.errors import UnsupportedError

Original = Callable[..., Any]
_ABSENT = object()


class Patches:
    """Changes to other code, which `undo` takes back in reverse order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        # An inherited attribute is not in `vars`, and comes back when ours is deleted.
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.on_undo(lambda: delattr(owner, name))
        else:
            self.on_undo(lambda: setattr(owner, name, before))

    def set_item(self, table: dict[str, Any], key: str, value: Any) -> None:
        table[key] = value
        self.on_undo(lambda: table.pop(key, None))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls through `wrapper`, which gets the stock function first."""
        original = getattr(owner, name, None)
        if original is None:
            raise UnsupportedError(f"{owner.__name__} has no {name} in the installed release, which is not supported.")

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, patched)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


Installer = Callable[[Patches], None]
