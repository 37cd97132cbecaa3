"""What `inspect` reports."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from unified_ckpt.conventions import sections
from unified_ckpt.errors import some
from unified_ckpt.exporters import omissions
from unified_ckpt.fragment import ANY_FROZEN, MOMENT, OPAQUE, OptimizerInfo
from unified_ckpt.source import Source


def inspect(source: Source) -> dict[str, Any]:
    """Each part has a report of the same form, under "parts"."""
    catalog, states = source.catalog, source.states()
    elements: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for key, info in catalog.tensors.items():
        kind = "optimizer" if key.slot.startswith((MOMENT, OPAQUE)) else info.role
        if kind != "state":
            elements[kind] += math.prod(info.shape)
            sizes[kind] += source.stored_bytes(key)
    return {
        "path": source.path,
        "part": source.part,
        "format": source.format,
        "lossy": catalog.lossy.options() or None,
        **finiteness(source),
        "step": catalog.step,
        "world_size": sections.ranks_of_job(source),
        "layout": catalog.layout,
        "optimizer": source.optimizer and _optimizer(source, source.optimizer),
        "weights": len(catalog.weights()),
        "ties": catalog.aliases,
        "elements": dict(elements),
        "bytes": dict(sizes),
        "sections": sorted(name for name, value in states.items() if not isinstance(value, dict) or value),
        "special": omissions.of_weights(states) + omissions.of_optimizer(states),
        "absent": _absent(source, states),
        "notes": list(dict.fromkeys([*source.notes, *states.get(sections.NOTES, ())])),
        "parts": {name: inspect(part) for name, part in source.parts.items()},
    }


def finiteness(source: Source) -> dict[str, Any]:
    """As the save recorded it. "diverged" covers the parts too, and is None if the save did not look."""
    found = source.finiteness
    moments = found.describe() if found and found.moments else None
    return {"diverged": found and source.divergence() is not None, "not_finite": source.divergence() or moments}


def _optimizer(source: Source, optimizer: OptimizerInfo) -> dict[str, Any]:
    states = [*optimizer.scalars.values(), *optimizer.opaque_values.values()]
    steps = {int(state["step"]) for state in states if "step" in state}
    slots = {key.slot.partition(".")[2] for key in source.catalog.tensors if key.slot.startswith((MOMENT, OPAQUE))}
    return {
        "class": optimizer.kind or None,
        "state": sorted(slots),
        "steps": sorted(steps or {group["step"] for group in optimizer.groups if "step" in group}),
        "groups": [{**group, "params": len(group["params"])} for group in optimizer.groups],
    }


def _absent(source: Source, states: dict[str, Any]) -> list[str]:
    absent, omitted = [], source.catalog.omitted
    if source.optimizer is None:
        absent.append(f"optimizer state: {source.lacks_optimizer}" if source.lacks_optimizer else "optimizer state")
    if omitted:
        absent.append("frozen weights" if ANY_FROZEN in omitted else f"frozen weights: {some(sorted(omitted))}")
    if sections.SCHEDULER not in states:
        absent.append("scheduler state")
    if source.part is None and f"{sections.RNG}cpu" not in states:  # they go with the main model
        absent.append("random generators")
    return absent
