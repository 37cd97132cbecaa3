"""Holding signals back while a save is under way in the main thread.

Python runs a handler between any two statements of that thread. One that saves, as preemption handlers do, would
start a second collective operation inside the first, at another point on each rank.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELD = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def held_back() -> Iterator[None]:
    """Run the program's handlers after the block. A signal that comes a second time goes through at once.

    Python's own handler of Ctrl-C only raises, which a save survives, so that one is not held back.
    """
    handlers: dict[int, Any] = {}
    arrived: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: handler for number in _HELD if callable(handler := signal.getsignal(number))}
    if handlers.get(signal.SIGINT) is signal.default_int_handler:
        del handlers[signal.SIGINT]

    def note(number: int, frame: Any) -> None:
        if number in arrived:
            handlers[number](number, arrived.pop(number))
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:
                signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
