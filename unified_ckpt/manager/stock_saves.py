"""A folder that holds both a save of ours and a stock one: which of the two was made later.

Neither program deletes the other's files, and file times do not survive a copy. So each save of ours records
fingerprints of the stock files that it found in its folder. If the folder has any other now, that came later.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import xxhash

from unified_ckpt.conventions import folder_names
from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.format.manifest import Manifest, Summary
from unified_ckpt.format.reader import derived_fault
from unified_ckpt.format.tensor_table import RUN_PREFIX
from unified_ckpt.storage import Store

# The key of the manifest's `job`.
FINGERPRINTS = RUN_PREFIX + "stock"
_DEEPSPEED_FILE = re.compile(r"(zero_pp_rank_0_)?mp_rank_00_model_states\.pt")
_ACCELERATE_SIGN = "random_states_0.pkl"
_TRAINER_SIGNS = ("rng_state.pth", "rng_state_0.pth")
_STATE_FILES = ("optimizer.bin", "optimizer.pt", "scheduler.bin", "scheduler.pt", "model.safetensors")
# An archive of torch's ends with the checksums of all its records.
_TAIL_BYTES = 256 << 10


def may_hold_one(names: Collection[str]) -> bool:
    return bool(_signs(names) or folder_names.inner(names))


def fingerprints(folder: Store, ours: Collection[str]) -> list[str]:
    """Of the first rank's files of a stock save, if there is one. `ours` are names that we write."""
    names = folder.entries()
    files = _signs(names)
    if files:
        files += [name for name in _STATE_FILES if name in names]
    for inner in folder_names.inner(names):
        files += [f"{inner}/{name}" for name in _signs(folder.child(inner).entries())]
    return [_fingerprint(folder, name) for name in files if name not in ours]


def is_later(folder: Store, manifest: Summary | Manifest) -> bool:
    """Whether a stock save was made in the folder after this one. One that does not record its line cannot tell."""
    if RUN_PREFIX + "launch" not in manifest.job:
        return False
    if set(fingerprints(folder, manifest.derived)) <= set(manifest.job.get(FINGERPRINTS, "").split()):
        return False
    # A callback may add stock files to a Trainer's checkpoint. Only another run of Trainer rewrites its state.
    state = manifest.derived.get(TRAINER_STATE)
    return state is None or derived_fault(folder, TRAINER_STATE, state) is not None


def _fingerprint(folder: Store, name: str) -> str:
    size = folder.size(name) or 0
    tail = bytearray(min(size, _TAIL_BYTES))
    folder.read_into(name, size - len(tail), memoryview(tail))
    return xxhash.xxh3_64_hexdigest(f"{name} {size} ".encode() + tail)


def _signs(names: Collection[str]) -> list[str]:
    """The files that only a stock save writes."""
    signs = [name for name in names if _DEEPSPEED_FILE.fullmatch(name) or name == _ACCELERATE_SIGN]
    if TRAINER_STATE in names and "scheduler.pt" in names:
        signs += [name for name in _TRAINER_SIGNS if name in names]
    return sorted(signs)
