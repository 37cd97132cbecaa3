"""Finding NaN and infinite values as a save writes them, while their bytes are in the processor's cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from unified_ckpt.errors import warn_once
from unified_ckpt.format.rank_file import own_entry_name, part_prefix
from unified_ckpt.fragment import FIRST_MOMENT, MOMENT, WEIGHT, WORKING, Finiteness, Key
from unified_ckpt.planning.save_plan import SavePlan

# The bits of infinity. Without its sign, a value that is not finite has at least these.
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F80 << 16, torch.float64: 0x7FF0 << 48}
# What one rank found: the part, a field of `Finiteness`, and the names. It is empty in a healthy run.
Report = list[tuple[str | None, str, list[str]]]


class _Watched(NamedTuple):
    part: str | None
    # The field of `Finiteness` that the tensor's name goes into if a value is not finite.
    finding: str
    name: str


class DivergenceCheck:
    """One rank's part. `plans` are by part name, in the order of the save."""

    def __init__(self, plans: Mapping[str | None, SavePlan]) -> None:
        self._watched: dict[str, _Watched] = {}
        self._found: dict[_Watched, None] = {}
        for number, (part, plan) in enumerate(plans.items()):
            for key in (*plan.held, *(fragment.key for fragment in plan.own)):
                if finding := _finding_for(key, plan):
                    for entry in (str(key), own_entry_name(key)):
                        self._watched[part_prefix(number) + entry] = _Watched(part, finding, key.name)

    def watch(self, entry: str, dtype: torch.dtype, piece: memoryview) -> None:
        """Check some bytes of an entry of the rank's file."""
        watched = self._watched.get(entry) or self._watched.get(entry.rpartition("[")[0])
        if watched and dtype in _INFINITY and watched not in self._found and not is_finite(piece, dtype):
            self._found[watched] = None

    def report(self) -> Report:
        return [(*where, names) for where, names in _grouped((*w[:2], [w.name]) for w in self._found).items()]


def is_finite(data: memoryview, dtype: torch.dtype) -> bool:
    """The largest of the values as integers tells, which takes no memory and one thread."""
    infinity, sign = _INFINITY[dtype], 1 << (8 * dtype.itemsize - 1)
    largest = int(np.frombuffer(data, f"u{dtype.itemsize}").max(initial=0))
    if largest < sign or largest >= sign | infinity:
        return largest < infinity
    # The negative values are finite, and have hidden the others.
    return int(np.frombuffer(data, f"i{dtype.itemsize}").max()) < infinity


def merged(parts: Iterable[str | None], reports: Sequence[Any]) -> dict[str | None, Finiteness]:
    """All ranks' findings, by part name."""
    found = _grouped(finding for report in reports for finding in report)
    return {
        part: Finiteness(**{finding: tuple(names) for (where, finding), names in found.items() if where == part})
        for part in parts
    }


def warn_of(models: Mapping[str | None, Finiteness]) -> None:
    """Once for the same tensors, since a run may save at every step."""
    for part, found in models.items():
        model = "" if part is None else f" in the part {part!r}"
        if found.diverged:
            warn_once(
                f"The run has diverged{model}: {found.describe()}. Its saves are marked so, and retention also keeps "
                "the newest one from before, unless a later save has the same tag or path."
            )
        elif found.moments:
            warn_once(f"In this save{model}, {found.describe()}. Those elements may have stopped learning.")


def _finding_for(key: Key, plan: SavePlan) -> str | None:
    if key.slot.startswith(MOMENT):
        # A first moment that is not finite has passed into its weight in the same step.
        return None if key.slot == FIRST_MOMENT else "moments"
    weight = plan.catalog.tensors.get(Key(key.name))
    if key.slot not in (WEIGHT, WORKING) or weight is None or weight.role != "parameter":
        return None
    return "from_start" if key.name in plan.began_not_finite else "diverged"


def _grouped(findings: Iterable[Any]) -> dict[tuple[str | None, str], list[str]]:
    """A diverged model has thousands of such tensors on each rank, and a message names a few."""
    groups: dict[tuple[str | None, str], dict[str, None]] = {}
    for part, finding, names in findings:
        groups.setdefault((part, finding), {}).update(dict.fromkeys(names))
    return {
        where: list(names)[: None if where[1] == "from_start" else Finiteness.MOST_NAMES + 1]
        for where, names in groups.items()
    }
