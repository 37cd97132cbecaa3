"""Files that stop stock Trainer from resuming one of our checkpoints.

It would find no optimizer file, and train on with zero moments and a new schedule, in silence. None of our code runs
in such a job. But Trainer hands the first rank's generator file to `random.setstate`, which raises an error that
quotes a version that it does not know. So these files hold our message as that version. They are plain data.
"""

from __future__ import annotations

import io

import torch

from unified_ckpt.exporters.outputs import Output
from unified_ckpt.options import VARIABLE

# For a job of one process, and for the first rank of several.
GUARD_FILES = ("rng_state.pth", "rng_state_0.pth")
_MESSAGE = (
    "\n\n  This is a unified checkpoint. Stock Trainer would resume it without its optimizer and its schedule."
    f"\n  Install unified_ckpt, and set {VARIABLE}=1 in the job's environment.\n\n"
)


def guard_outputs() -> list[Output]:
    torch.save({"python": (_MESSAGE,)}, buffer := io.BytesIO())
    return [Output.of_bytes(name, buffer.getvalue()) for name in GUARD_FILES]


def is_guards_error(error: Exception) -> bool:
    return _MESSAGE in str(error)
