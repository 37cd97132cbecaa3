"""What surrounds every command: progress bars, warnings, exit codes and signals."""

import atexit
import gc
import importlib
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress
from rich.console import Console

from unified_ckpt import errors
from unified_ckpt.errors import log

# Starts a progress bar, given its label and its total in bytes. What it returns advances the bar.
Bars = Callable[[str, int], Callable[[int], None]]

OTHER_ERROR = 5
EXIT_CODES = {
    errors.OptionError: 2,
    errors.CheckpointNotFoundError: 3,
    errors.CorruptCheckpointError: 4,
    errors.StorageError: 6,
}
_interrupted = threading.Event()


def stop_on_signals() -> None:
    def stop(number: int, frame: Any) -> None:
        _interrupted.set()
        sys.exit(128 + number)  # unwinds, which removes what was half written

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@contextmanager
def quick_exit() -> Iterator[None]:
    """After a command has succeeded and the libraries' exit hooks have run, skip taking torch's modules apart."""

    def leave() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    atexit.register(leave)  # before the libraries' hooks, so that it runs after them
    try:
        yield
    except BaseException as ending:
        if not isinstance(ending, SystemExit) or ending.code:
            atexit.unregister(leave)
        raise


class _WarningPrinter(logging.Handler):
    """Prints above the progress bars."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(f"warning: {record.getMessage()}")


@contextmanager
def running(as_json: bool, warnings: bool = True) -> Iterator[Bars]:
    """The body of a command. Warnings and progress go to stderr, and errors become exit codes."""
    # Collecting garbage among torch's imports, and again at exit, takes a fifth of a short command.
    gc.disable()
    importlib.import_module("unified_ckpt.cli.commands")
    gc.freeze()
    gc.enable()

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    display = progress.Progress(
        "{task.description}", *columns, console=console, transient=True, disable=not console.is_terminal
    )
    handler = _WarningPrinter(console) if warnings else logging.NullHandler()

    def bars(label: str, total: int) -> Callable[[int], None]:
        task = display.add_task(label, total=total)

        def advance(count: int) -> None:
            if _interrupted.is_set():
                raise KeyboardInterrupt  # stops the threads that are still reading and writing
            display.advance(task, count)

        return advance

    log.addHandler(handler)
    try:
        with display:
            yield bars
    except errors.CheckpointError as error:
        code = next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), OTHER_ERROR)
        if as_json:
            print(json.dumps({"error": type(error).__name__, "message": str(error), "exit_code": code}))
        else:
            console.print(f"{type(error).__name__}: {error}")
        raise typer.Exit(code) from None
    finally:
        log.removeHandler(handler)
