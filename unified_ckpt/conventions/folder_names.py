"""How Trainer, Accelerate and DeepSpeed name the folders of a run."""

from __future__ import annotations

import re
from collections.abc import Iterable

from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.format.manifest import LATEST

LATEST_UNIVERSAL = "latest_universal"
# The files that name the newest tag, in the order of preference.
POINTERS = (LATEST, LATEST_UNIVERSAL)


def numbered(names: Iterable[str]) -> list[str]:
    """Trainer's `checkpoint-N` and Accelerate's `checkpoint_N`, highest first."""
    return _highest_first(r"checkpoint[-_]\d+", names)


def inner(names: Iterable[str]) -> list[str]:
    """Where those two have DeepSpeed save, inside their own checkpoint's folder. Highest first."""
    return _highest_first(r"global_step\d+|pytorch_model", names)


def inner_step(name: str) -> int | None:
    match = re.fullmatch(r"global_step(\d+)", name)
    return int(match[1]) if match else None


def outlives_inner(names: Iterable[str]) -> bool:
    """People delete the engine's folder from a Trainer checkpoint to save space, and keep the weights."""
    return TRAINER_STATE in names


def numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _highest_first(pattern: str, names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if re.fullmatch(pattern, name)), key=numbers, reverse=True)
