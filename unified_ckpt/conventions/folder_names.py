"""How Trainer, Accelerate and DeepSpeed name the folders of a run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import quote

import xxhash

from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.format.manifest import LATEST

LATEST_UNIVERSAL = "latest_universal"
# The files that name the newest tag, in the order of preference.
POINTERS = (LATEST, LATEST_UNIVERSAL)
_NUMBERED = r"checkpoint[-_](\d+)"


def trainer_folder(step: int) -> str:
    return f"checkpoint-{step}"


def further_model(number: int) -> str:
    """The part that holds one of Accelerate's prepared models. The first has the number 0, and is no part."""
    return f"model_{number}"


def is_further_model(name: str) -> bool:
    return re.fullmatch(r"model_[1-9]\d*", name) is not None


def for_part(file: str, part: str | None) -> str:
    """A part's own `file`, such as `optimizer-critic.pt`. Any text gives a plain name of its own."""
    if part is None:
        return file
    label = quote(part, safe="")
    if len(label) > 100:
        label = label[:80] + "-" + xxhash.xxh3_64_hexdigest(label.encode())
    stem, dot, suffix = file.partition(".")
    return f"{stem}-{label}{dot}{suffix}"


def step_of(name: str, recorded: int | None = None) -> int | None:
    """The step by which a folder is ordered. Numbered folders go by their number, as the stock tools take them."""
    if match := re.fullmatch(_NUMBERED, name):
        return int(match[1])
    match = re.fullmatch(r"(?:global_step|step|iter)[-_]?(\d+)", name)
    return int(match[1]) if match and recorded is None else recorded


def numbered(names: Iterable[str]) -> list[str]:
    """Trainer's `checkpoint-N` and Accelerate's `checkpoint_N`, highest first."""
    return _highest_first(_NUMBERED, names)


def inner(names: Iterable[str]) -> list[str]:
    """Where those two have DeepSpeed save, inside their own checkpoint's folder. Highest first."""
    return _highest_first(r"global_step\d+|pytorch_model", names)


def main_tag(tag: str, names: Iterable[str]) -> str:
    """Accelerate has each of several engines save under a tag of its own, and `latest` names the last of them."""
    return "pytorch_model" if re.fullmatch(r"pytorch_model_\d+", tag) and "pytorch_model" in names else tag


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
