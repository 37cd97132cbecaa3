"""How much memory a call takes."""

import ctypes
import re
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_memory(call, *args):
    """The peak of resident memory above what the process held before, in MiB."""
    # Freed memory that the allocator has kept would hide what the call takes.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    call(*args)
    return _status("VmHWM") - before
