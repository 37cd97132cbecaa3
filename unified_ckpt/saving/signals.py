"""Holding signals back while a save is under way in the main thread.

Python runs a handler between any two statements of that thread. One that saves, as preemption handlers do, would
start a second collective operation inside the first, at another point on each rank.
"""

from __future__ import annotations

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_HELD = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Held:
    """Stands in for one of the program's handlers."""

    def __init__(self, handler: Callable[[int, Any], Any]) -> None:
        self.handler, self.waiting = handler, False

    def __call__(self, number: int, frame: Any) -> None:
        self.waiting = not self.waiting
        if not self.waiting:
            self.handler(number, frame)


@contextmanager
def held_back() -> Iterator[None]:
    """Run the program's handlers after the outermost such block. A signal that comes twice goes through at once."""
    held: dict[int, _Held] = {}
    number: int
    for number in _HELD if threading.current_thread() is threading.main_thread() else ():
        handler = signal.getsignal(number)
        # Python's own handler of Ctrl-C only raises, which a save survives.
        if callable(handler) and not isinstance(handler, _Held) and handler is not signal.default_int_handler:
            held[number] = _Held(handler)
    try:
        for number, stand_in in held.items():
            signal.signal(number, stand_in)
        yield
    finally:
        for number, stand_in in held.items():
            if isinstance(signal.getsignal(number), _Held):  # unless the program has set another meanwhile
                signal.signal(number, stand_in.handler)
        for number, stand_in in held.items():
            if stand_in.waiting:
                stand_in.handler(number, inspect.currentframe())
